# Builds one program for each .c file here. `run` calls this, and sets OUT and LIBRARY.

# Without PIE, a function has one address in a case and in its peers.
FLAGS := -std=c11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread -fno-pie -I../include -Iharness
HEADERS := $(wildcard */*.h ../include/*.h) Makefile
HARNESS := $(patsubst %.c,$(OUT)/%.o,$(wildcard harness/*.c))
PROGRAMS := $(patsubst %.c,$(OUT)/%,$(wildcard *.c))

DOUBLES := $(foreach version,12000 12080 13000,$(OUT)/cuda-$(version)/libcuda.so.1) $(OUT)/ascend/libascendcl.so
DOUBLE_FLAGS := -std=c++17 -O1 -Wall -Wextra -Werror -shared -fPIC -pthread

all: $(PROGRAMS) $(DOUBLES)

$(OUT)/cuda-%/libcuda.so.1: doubles/cuda.cpp $(wildcard doubles/cuda/*) ../src/memory/device/cuda/kernel/moves.cu
	mkdir -p $(@D)
	$(CXX) $(DOUBLE_FLAGS) -DCUDA_VERSION=$* -Wl,-soname,$(@F) -o $@ $<

$(OUT)/ascend/libascendcl.so: ../tests/ascend/acl_double.cpp
	mkdir -p $(@D)
	$(CXX) $(DOUBLE_FLAGS) -Wl,-soname,$(@F) -o $@ $<

$(PROGRAMS): %: %.o $(HARNESS)
	$(CC) -pthread -no-pie $(LDFLAGS) -o $@ $^ -L"$(LIBRARY)" -lweir -ldl

$(OUT)/cluster/cluster: $(patsubst %.c,$(OUT)/%.o,$(wildcard cluster/*.c) harness/checks.c harness/usage.c)
	$(CC) -pthread -no-pie $(LDFLAGS) -o $@ $^ -L"$(LIBRARY)" -lweir

$(OUT)/%.o: %.c $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(FLAGS) $(CFLAGS) -c -o $@ $<
