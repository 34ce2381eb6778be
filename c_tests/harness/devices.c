// The accelerator that buffers live on, if the command line names one. Its runtime is whichever the
// loader finds: a double, or the real one.
#include <dlfcn.h>

#include "harness.h"

const char *memory_name;

bool on_device(void) { return memory_name != NULL; }

bool on_cuda(void) { return on_device() && !strcmp(memory_name, "cuda"); }

void *device_function(const char *name) {
  void *library = dlopen(on_cuda() ? "libcuda.so.1" : "libascendcl.so", RTLD_NOW);
  if (!library) FAIL("%s", dlerror());
  return dlsym(library, name);
}

void enter_device(void) {
  static _Thread_local bool has_entered;
  if (!on_device() || has_entered) return;
  has_entered = true;
  if (!on_cuda()) {
    // Not the first, so that a wrong default shows.
    DEVICE_CALL(aclrtSetDevice, 1);
    return;
  }
  void *context;
  DEVICE_CALL(cuInit, 0);
  DEVICE_CALL(cuDevicePrimaryCtxRetain, &context, 0);
  DEVICE_CALL(cuCtxPushCurrent_v2, context);
}

char *allocate_on_device(size_t size) {
  char *start;
  enter_device();
  on_cuda() ? DEVICE_CALL(cuMemAlloc_v2, &start, size) : DEVICE_CALL(aclrtMalloc, &start, size, 0);
  return start;
}

void free_on_device(char *start) {
  enter_device();
  on_cuda() ? DEVICE_CALL(cuMemFree_v2, start) : DEVICE_CALL(aclrtFree, start);
}

void copy_with_device(char *to, const char *from, size_t size) {
  enter_device();
  if (on_cuda()) {
    DEVICE_CALL(cuMemcpy, to, from, size);
    // A copy from pageable memory returns before its last bytes are on the device.
    DEVICE_CALL(cuCtxSynchronize, 0);
  } else {
    DEVICE_CALL(aclrtMemcpy, to, size, from, size, /*inferred*/ 4);
  }
}

bool on_double(void) { return on_device() && (!on_cuda() || device_function("cudaDoubleCount")); }

long double_count(const char *name) {
  return ((long (*)(const char *))device_function(on_cuda() ? "cudaDoubleCount" : "aclDoubleCount"))(name);
}

void check_device_is_released(void) {
  if (!on_double()) return;
  CHECK_EQ(double_count(on_cuda() ? "refused" : "refused_copies"), expected_refusals);
  if (on_cuda()) {
    CHECK_EQ(double_count("streams") + double_count("events"), 0);
    // A process keeps the words for its streams, because one may come to a wait after its engine has gone.
    if (double_count("pinned_bytes")) CHECK_EQ(double_count("pinned_bytes"), 256 * KIB);
    CHECK_EQ(double_count("modules") + double_count("handles"), 0);
    CHECK_EQ(double_count("reserved_bytes"), own_reserved_bytes);
  } else {
    CHECK_EQ(double_count("aclrtMallocHost"), double_count("aclrtFreeHost"));
    CHECK_EQ(double_count("aclrtCreateStreamWithConfig"), double_count("aclrtDestroyStream"));
    CHECK_EQ(double_count("async_unpinned"), 0);
  }
}

long expected_refusals, own_reserved_bytes;
