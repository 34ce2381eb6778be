// What the parts of the double share.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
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
  std::shared_ptr<char> bytes;  // null once freed
  bool is_mapping = false;      // from cuMemMap
  unsigned admitted = 0;        // a bit for each device that has been given access to a mapping
};
struct Copy {
  uint64_t to, from;
  size_t size;
  // Other work that takes its turn on a stream, in place of a copy. It runs without the driver's lock.
  std::function<int()> other = nullptr;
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
  std::set<uint64_t> mapped;  // the pinned ranges that kernels reach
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
  std::shared_ptr<char> keep;
};

End resolve(uint64_t address, size_t size, bool may_be_pageable) {
  auto *hit = at_or_below(driver.allocations, address);
  if (hit && address < hit->first + hit->second.size + kMargin) {
    uint64_t end = hit->first + hit->second.size;
    if (!hit->second.bytes || address >= end) return {};
    // The mappings of one reservation can be used as one range.
    if (address + size > end && !(hit->second.is_mapping && driver.allocations.count(end) &&
                                  resolve(end, address + size - end, false).at))
      return {};
    return {hit->second.bytes.get() + (address - hit->first), &hit->second, hit->second.bytes};
  }
  auto *pin = at_or_below(driver.pinned, address);
  bool is_pinned = pin && address + size <= pin->first + pin->second;
  return {is_pinned || may_be_pageable ? reinterpret_cast<char *>(address) : nullptr, nullptr, nullptr};
}

}  // namespace
