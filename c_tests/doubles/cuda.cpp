// A test double of libcuda.so.1, written from NVIDIA's driver API reference.
//
// It is strict on purpose, so that code which passes here relies on little:
//  - A device address faults when the CPU or a system call touches it, and is never handed out twice.
//  - Calls need cuInit and a current context, which is a stack for each thread.
//  - A stream works only under its own context, must not block on the default stream, and moves nothing
//    until it is synchronised. Another thread is taken to be capturing a graph all the time.
//  - An asynchronous copy stays inside one live allocation, and its host end is page-locked.
//  - No two copies of a batch write the same byte.
// Each refusal prints a line. It says nothing of speed.
//
// -DCUDA_VERSION=12000, 12080 or 13000 chooses the form of the batch call: none, the first or the second.
// long cudaDoubleCount(name) reads copy_calls, refused, streams, pinned_bytes or retained.
// cudaDoubleSetBusy(1) makes the default stream look busy until cudaDoubleSetBusy(0).
//
// CUDA_DOUBLE_FAULTS makes the streams of the second GPU misbehave, for the tests of `weir selftest`. It lists any of:
//   lose   copies of 128 bytes or 4 KiB to the GPU lose their last byte
//   echo   when a cuMemcpy of 1 MiB has overwritten the last copy to the GPU, a byte of that lands again
//   leak   each stream keeps a file descriptor
//   hang   a copy to the GPU never ends

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Result {
  kOk = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kCaptureUnsupported = 900,
};
constexpr int kDevices = 2, kRelaxed = 2;
constexpr size_t kMargin = 2 << 20;

struct Allocation {
  size_t size;
  int device;
  std::shared_ptr<std::vector<char>> bytes;  // null once freed
};
struct Copy {
  uint64_t to, from;
  size_t size;
};
struct Stream {
  int device;
  std::vector<Copy> queued;
};
struct Attributes {
  unsigned source_order, hints[4], flags;
};

struct Driver {
  std::recursive_mutex lock;
  bool started = false, is_busy = false;
  int retained[kDevices] = {};
  std::map<uint64_t, Allocation> allocations;
  std::map<uint64_t, size_t> pinned;
  std::map<uintptr_t, Stream> streams;
  uintptr_t last_stream = 0x1000;
  std::map<std::string, long> counts;
  uint64_t echo_at = 0;
  char echo = 0;
};
// Never destroyed, because callers still run during exit.
Driver &driver = *new Driver;

thread_local std::vector<int> contexts;
thread_local int capture_mode = 0;

int refuse(const char *call, const char *why, int code) {
  std::lock_guard hold(driver.lock);
  if (++driver.counts["refused"] <= 20) fprintf(stderr, "cuda double: refused %s: %s\n", call, why);
  return code;
}

bool has_fault(const char *name) {
  static const char *faults = getenv("CUDA_DOUBLE_FAULTS");
  return faults && contexts.back() == 1 && strstr(faults, name);
}

#define NEED(condition, why, code) \
  if (!(condition)) return refuse(__func__, why, code)
#define STARTED                        \
  std::unique_lock hold(driver.lock); \
  if (!driver.started) return kNotInitialized
#define IN_CONTEXT \
  STARTED;         \
  NEED(!contexts.empty() && driver.retained[contexts.back()], "no live context is current", kInvalidContext)
#define OUTSIDE_CAPTURE NEED(capture_mode == kRelaxed, "it would spoil a capture", kCaptureUnsupported)
#define OWN_STREAM(handle)                     \
  auto stream = driver.streams.find(handle); \
  NEED(stream != driver.streams.end() && stream->second.device == contexts.back(), "bad stream", kInvalidHandle)

template <class Map>
auto *at_or_below(Map &map, uint64_t address) {
  auto above = map.upper_bound(address);
  return above == map.begin() ? nullptr : &*--above;
}

// One end of a copy, as the CPU can reach it.
struct End {
  char *at = nullptr;
  const Allocation *allocation = nullptr;
  std::shared_ptr<std::vector<char>> keep;
};

End resolve(uint64_t address, size_t size, bool may_be_pageable) {
  auto *hit = at_or_below(driver.allocations, address);
  if (hit && address < hit->first + hit->second.size + kMargin) {
    if (!hit->second.bytes || address + size > hit->first + hit->second.size) return {};
    return {hit->second.bytes->data() + (address - hit->first), &hit->second, hit->second.bytes};
  }
  auto *pin = at_or_below(driver.pinned, address);
  bool is_pinned = pin && address + size <= pin->first + pin->second;
  return {is_pinned || may_be_pageable ? reinterpret_cast<char *>(address) : nullptr, nullptr, nullptr};
}

int enqueue(uintptr_t handle, std::vector<Copy> copies) {
  IN_CONTEXT;
  OWN_STREAM(handle);
  driver.counts["copy_calls"]++;
  std::sort(copies.begin(), copies.end(), [](const Copy &a, const Copy &b) { return a.to < b.to; });
  uint64_t written_to = 0;
  for (const Copy &copy : copies) {
    // As on a GPU, an address that the driver does not know is taken for pageable host memory.
    for (uint64_t end : {copy.to, copy.from})
      if (!resolve(end, 1, false).at) (void)*reinterpret_cast<volatile char *>(end);
    NEED(resolve(copy.to, copy.size, false).at && resolve(copy.from, copy.size, false).at,
         "an end is not inside one live allocation, or is not page-locked", kInvalidValue);
    NEED(copy.to >= written_to, "two copies of a batch depend on each other", kInvalidValue);
    written_to = copy.to + copy.size;
  }
  stream->second.queued.insert(stream->second.queued.end(), copies.begin(), copies.end());
  return kOk;
}

[[maybe_unused]] int batch(uint64_t *to, uint64_t *from, size_t *sizes, size_t count, Attributes *attributes,
                           size_t *firsts, size_t attribute_count, uintptr_t stream) {
  NEED(attribute_count >= 1 && attribute_count <= count && firsts[0] == 0, "bad attributes", kInvalidValue);
  for (size_t i = 0; i < attribute_count; i++)
    NEED(attributes[i].source_order >= 1 && attributes[i].source_order <= 3, "bad order", kInvalidValue);
  std::vector<Copy> copies;
  for (size_t i = 0; i < count; i++) copies.push_back({to[i], from[i], sizes[i]});
  return enqueue(stream, copies);
}

int copy_now(uint64_t to, uint64_t from, size_t size, bool may_be_pageable) {
  std::unique_lock hold(driver.lock);
  End target = resolve(to, size, may_be_pageable), source = resolve(from, size, may_be_pageable);
  NEED(target.at && source.at, "an end has been freed or unpinned", kInvalidValue);
  hold.unlock();
  memmove(target.at, source.at, size);
  return kOk;
}

}  // namespace

extern "C" {

long cudaDoubleCount(const char *name) {
  std::lock_guard hold(driver.lock);
  return driver.counts[name];
}

int cuInit(unsigned) {
  std::lock_guard hold(driver.lock);
  driver.started = true;
  return kOk;
}
int cuGetErrorName(int code, const char **name) {
  *name = code == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  return *name ? kOk : kInvalidValue;
}
int cuDeviceGetCount(int *count) {
  STARTED;
  *count = kDevices;
  return kOk;
}
int cuDeviceGet(int *device, int ordinal) {
  STARTED;
  NEED(ordinal >= 0 && ordinal < kDevices, "no such device", kInvalidDevice);
  *device = ordinal;
  return kOk;
}
int cuDevicePrimaryCtxRetain(int **context, int device) {
  STARTED;
  ++*(*context = &driver.retained[device]);
  driver.counts["retained"]++;
  return kOk;
}
int cuDevicePrimaryCtxRelease_v2(int device) {
  STARTED;
  NEED(driver.retained[device] > 0, "it is not retained", kInvalidContext);
  driver.retained[device]--;
  driver.counts["retained"]--;
  return kOk;
}
int cuCtxPushCurrent_v2(int *context) {
  STARTED;
  NEED(context >= driver.retained && context < driver.retained + kDevices, "not a context", kInvalidContext);
  contexts.push_back(static_cast<int>(context - driver.retained));
  return kOk;
}
int cuCtxPopCurrent_v2(int **context) {
  IN_CONTEXT;
  if (context) *context = &driver.retained[contexts.back()];
  contexts.pop_back();
  return kOk;
}
int cuCtxGetCurrent(int **context) {
  STARTED;
  *context = contexts.empty() ? nullptr : &driver.retained[contexts.back()];
  return kOk;
}
int cuCtxSynchronize() { return kOk; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
  IN_CONTEXT;
  void *hole = mmap(nullptr, size + 2 * kMargin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  NEED(size && hole != MAP_FAILED, "cannot allocate", kInvalidValue);
  // Small allocations are not on a page boundary.
  *address = reinterpret_cast<uint64_t>(hole) + kMargin / 2 + 512;
  driver.allocations[*address] = {size, contexts.back(), std::make_shared<std::vector<char>>(size)};
  return kOk;
}
int cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  auto found = driver.allocations.find(address);
  NEED(found != driver.allocations.end() && found->second.bytes, "not a live allocation", kInvalidValue);
  found->second.bytes.reset();
  return kOk;
}
int cuMemHostRegister_v2(uint64_t address, size_t size, unsigned) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  auto *below = at_or_below(driver.pinned, address + size - 1);
  NEED(!below || below->first + below->second <= address, "it is already registered", kInvalidValue);
  driver.counts["pinned_bytes"] += driver.pinned[address] = size;
  return kOk;
}
int cuMemHostUnregister(uint64_t address) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  NEED(driver.pinned.count(address), "it is not registered", kInvalidValue);
  driver.counts["pinned_bytes"] -= driver.pinned.extract(address).mapped();
  return kOk;
}
int cuPointerGetAttributes(unsigned count, int *names, void **places, uint64_t address) {
  STARTED;
  End end = resolve(address, 1, false);
  for (unsigned i = 0; i < count; i++) {
    NEED(names[i] == 2 || names[i] == 9, "the double lacks this attribute", kInvalidValue);
    int type = end.allocation ? 2 : end.at ? 1 : 0, ordinal = end.allocation ? end.allocation->device : -2;
    *static_cast<int *>(places[i]) = names[i] == 2 ? type : ordinal;
  }
  return kOk;
}
int cuPointerSetAttribute(const void *, int name, uint64_t address) {
  IN_CONTEXT;
  NEED(name == 6 && resolve(address, 1, false).allocation, "bad attribute or address", kInvalidValue);
  return kOk;
}
// The descriptor is no real dmabuf, so every NIC refuses it.
int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, int type, uint64_t flags) {
  IN_CONTEXT;
  size_t page = getpagesize();
  NEED(type == 1 && !flags && address % page == 0 && size % page == 0, "bad or unaligned", kInvalidValue);
  *fd = memfd_create("dmabuf", MFD_CLOEXEC);
  return kOk;
}

int cuStreamCreate(uintptr_t *stream, unsigned flags) {
  IN_CONTEXT;
  NEED(flags == 1, "it would wait for the default stream's kernels", kInvalidValue);
  driver.streams[*stream = ++driver.last_stream].device = contexts.back();
  driver.counts["streams"]++;
  if (has_fault("leak")) memfd_create("leak", MFD_CLOEXEC);
  return kOk;
}
int cuStreamDestroy_v2(uintptr_t handle) {
  IN_CONTEXT;
  OWN_STREAM(handle);
  NEED(stream->second.queued.empty(), "its copies would run later", kInvalidValue);
  driver.streams.erase(stream);
  driver.counts["streams"]--;
  return kOk;
}
// The default stream is the only one that a program's own kernels run on here.
int cuStreamQuery(uintptr_t handle) {
  STARTED;
  if (handle != 0) return kInvalidHandle;
  if (contexts.empty()) return kInvalidContext;
  return driver.is_busy ? kNotReady : kOk;
}
void cudaDoubleSetBusy(int is_busy) {
  std::lock_guard hold(driver.lock);
  driver.is_busy = is_busy;
}
int cuStreamSynchronize(uintptr_t handle) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  OWN_STREAM(handle);
  std::vector<Copy> work;
  work.swap(stream->second.queued);
  for (Copy &copy : work) {
    if (has_fault("lose") && (copy.size == 128 || copy.size == 4096))
      copy.size -= resolve(copy.to, 1, false).allocation != nullptr;
    if (has_fault("echo") && copy.size > 65536 && resolve(copy.to, 1, false).allocation)
      driver.echo_at = copy.to, driver.echo = *resolve(copy.from, 1, false).at;
  }
  bool hangs = has_fault("hang") && !work.empty() && resolve(work[0].to, 1, false).allocation;
  hold.unlock();
  while (hangs) pause();
  // So that a copy is nearly always under way when a test cuts in.
  usleep(200);
  for (const Copy &copy : work)
    if (int code = copy_now(copy.to, copy.from, copy.size, false)) return code;
  return kOk;
}

int cuMemcpy(uint64_t to, uint64_t from, size_t size) {
  IN_CONTEXT;
  uint64_t echo_at = size == 1 << 20 && driver.echo_at - to < size ? std::exchange(driver.echo_at, 0) : 0;
  char echo = driver.echo;
  hold.unlock();
  int code = copy_now(to, from, size, true);
  return code || !echo_at ? code : copy_now(echo_at, reinterpret_cast<uint64_t>(&echo), 1, true);
}
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, uintptr_t stream) {
  return enqueue(stream, {{to, from, size}});
}
#if CUDA_VERSION >= 13000
int cuMemcpyBatchAsync_v2(uint64_t *to, uint64_t *from, size_t *sizes, size_t count, Attributes *attributes,
                          size_t *firsts, size_t attribute_count, uintptr_t stream) {
  return batch(to, from, sizes, count, attributes, firsts, attribute_count, stream);
}
#endif
#if CUDA_VERSION >= 12080
int cuMemcpyBatchAsync(uint64_t *to, uint64_t *from, size_t *sizes, size_t count, Attributes *attributes,
                       size_t *firsts, size_t attribute_count, size_t *failed, uintptr_t stream) {
  *failed = SIZE_MAX;
  return batch(to, from, sizes, count, attributes, firsts, attribute_count, stream);
}
#endif

}  // extern "C"
