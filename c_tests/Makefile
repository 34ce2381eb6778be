# Builds one program for each .c file here. `run` calls this, and sets OUT and LIBRARY.

# Without PIE, a function has one address in a case and in its peers.
FLAGS := -std=c11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread -fno-pie -I../include -Iharness
HEADERS := $(wildcard harness/*.h ../include/*.h) Makefile
HARNESS := $(patsubst %.c,$(OUT)/%.o,$(wildcard harness/*.c))
PROGRAMS := $(patsubst %.c,$(OUT)/%,$(wildcard *.c))

all: $(PROGRAMS)

$(PROGRAMS): %: %.o $(HARNESS)
	$(CC) -pthread -no-pie $(LDFLAGS) -o $@ $^ -L"$(LIBRARY)" -lweir

$(OUT)/%.o: %.c $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(FLAGS) $(CFLAGS) -c -o $@ $<
