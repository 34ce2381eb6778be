// Virtual memory, and sharing it between processes. Each allocation is a memfd.
//
//  - Sizes and addresses keep to a granularity of 2 MiB, and a mapping has no access until it is given some.
//  - New memory is stale, and cannot be exported until all of it has been written.
//  - Ordinals are each process's own, as CUDA_VISIBLE_DEVICES makes them.
//
// CUDA_DOUBLE_SHARING names a call here that is to fail, or is "private": what is imported is then only a copy.

#include <fcntl.h>
#include <sys/stat.h>

namespace {

constexpr size_t kGranularity = 2 << 20, kStaleStep = 256 << 10;
constexpr uint64_t kStale = 0x57a1e57a1e57a1e5;
constexpr int kOutOfMemory = 2, kPosixFd = 1, kOnDevice = 1;

struct Location {
  int type, ordinal;
};
struct Properties {
  int type, handle_types;
  Location location;
  void *win32_metadata;
  uint64_t flags;
};
struct Access {
  Location location;
  int flags;
};
struct Physical {
  int fd, gpu;
  size_t size;
  bool is_shareable, is_private;
};
struct Reservation {
  size_t size;
  // Where the CPU reaches what is mapped there.
  char *shadow;
};
auto &physicals = *new std::map<uint64_t, Physical>;
auto &reservations = *new std::map<uint64_t, Reservation>;
uint64_t last_physical = 0;

// The host's number for each GPU that this process sees.
std::vector<int> visible_gpus() {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> gpus;
  for (list = list ? list : "0,1"; *list; list++)
    if (*list != ',') gpus.push_back(*list - '0');
  return gpus;
}

bool is_visible(Location location) {
  return location.type == kOnDevice && static_cast<size_t>(location.ordinal) < visible_gpus().size();
}

bool sharing_is(const char *word) {
  const char *text = getenv("CUDA_DOUBLE_SHARING");
  return text && !strcmp(text, word);
}

#define UNLESS_FAILING \
  STARTED;             \
  OUTSIDE_A_CAPTURE;   \
  if (sharing_is(__func__)) return kOutOfMemory
// The tests' own threads capture nothing.
#define OUTSIDE_A_CAPTURE \
  if (gettid() != getpid()) OUTSIDE_CAPTURE

char *map_nothing(char *at, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return static_cast<char *>(mmap(at, size, PROT_NONE, flags, -1, 0));
}

// The mappings that fill the range exactly, or none.
std::vector<Allocation *> mappings_in(uint64_t address, size_t size) {
  std::vector<Allocation *> found;
  uint64_t at = address;
  for (; at < address + size; at += found.back()->size) {
    auto next = driver.allocations.find(at);
    if (next == driver.allocations.end() || !next->second.is_mapping || !next->second.bytes) return {};
    found.push_back(&next->second);
  }
  return at == address + size ? found : std::vector<Allocation *>{};
}

bool has_mapping(uint64_t address, size_t size) {
  auto *last = at_or_below(driver.allocations, address + size - 1);
  return last && last->first + last->second.size > address;
}

int add_physical(uint64_t *handle, Physical physical) {
  physicals[*handle = ++last_physical] = physical;
  driver.counts["handles"]++;
  return kOk;
}

}  // namespace

extern "C" {

int cuDeviceGetAttribute(int *value, int name, int device) {
  STARTED;
  // A NIC's writes can be flushed from the host, and are not ordered otherwise.
  if (name == 117 || name == 118) return *value = name == 117, kOk;
  NEED(name == 103 && is_visible({kOnDevice, device}), "the double lacks this attribute or device", kInvalidValue);
  *value = !sharing_is(__func__);
  return kOk;
}
int cuMemGetAllocationGranularity(size_t *granularity, const Properties *properties, int option) {
  UNLESS_FAILING;
  NEED(properties->type == 1 && is_visible(properties->location) && option >> 1 == 0, "bad properties", kInvalidValue);
  *granularity = kGranularity;
  return kOk;
}
int cuMemCreate(uint64_t *handle, size_t size, const Properties *properties, uint64_t flags) {
  UNLESS_FAILING;
  NEED(properties->type == 1 && properties->handle_types >> 1 == 0 && !properties->win32_metadata && !flags,
       "bad properties", kInvalidValue);
  NEED(is_visible(properties->location), "no such device", kInvalidDevice);
  NEED(size && size % kGranularity == 0, "the size is no multiple of the granularity", kInvalidValue);
  int fd = memfd_create("gpu", MFD_CLOEXEC), gpu = visible_gpus()[properties->location.ordinal];
  // The file ends with its GPU.
  bool is_made = pwrite(fd, &gpu, sizeof gpu, size) > 0;
  for (size_t end = kStaleStep; end <= size; end += kStaleStep) is_made &= pwrite(fd, &kStale, 8, end - 8) > 0;
  NEED(is_made, "cannot allocate", kOutOfMemory);
  return add_physical(handle, {fd, gpu, size, properties->handle_types == kPosixFd, false});
}
int cuMemRelease(uint64_t handle) {
  STARTED;
  NEED(physicals.count(handle), "not a live handle", kInvalidValue);
  close(physicals.extract(handle).mapped().fd);
  driver.counts["handles"]--;
  return kOk;
}
int cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags) {
  UNLESS_FAILING;
  NEED(physicals.count(handle) && physicals[handle].is_shareable && type == kPosixFd && !flags,
       "it was not made to be shared so", kInvalidValue);
  for (uint64_t end = kStaleStep, word; end <= physicals[handle].size; end += kStaleStep)
    NEED(pread(physicals[handle].fd, &word, 8, end - 8) == 8 && word != kStale, "it has stale bytes", kInvalidValue);
  *fd = fcntl(physicals[handle].fd, F_DUPFD_CLOEXEC, 3);
  return kOk;
}
int cuMemImportFromShareableHandle(uint64_t *handle, void *shared, int type) {
  UNLESS_FAILING;
  int fd = static_cast<int>(reinterpret_cast<uintptr_t>(shared)), gpu;
  struct stat file;
  NEED(type == kPosixFd && !fstat(fd, &file) && file.st_size % kGranularity == sizeof gpu &&
           pread(fd, &gpu, sizeof gpu, file.st_size - sizeof gpu) > 0,
       "the descriptor is no GPU memory", kInvalidValue);
  size_t size = file.st_size - sizeof gpu;
  return add_physical(handle, {fcntl(fd, F_DUPFD_CLOEXEC, 3), gpu, size, false, sharing_is("private")});
}
int cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t, uint64_t flags) {
  UNLESS_FAILING;
  NEED(size && size % kGranularity == 0 && !(alignment & (alignment - 1)) && alignment <= kGranularity && !flags,
       "bad size or alignment", kInvalidValue);
  uint64_t hole = reinterpret_cast<uint64_t>(map_nothing(nullptr, size + kGranularity + 2 * kMargin));
  *address = (hole + kMargin + kGranularity - 1) / kGranularity * kGranularity;
  reservations[*address] = {size, map_nothing(nullptr, size)};
  driver.counts["reserved_bytes"] += size;
  return kOk;
}
int cuMemAddressFree(uint64_t address, size_t size) {
  STARTED;
  NEED(reservations.count(address) && reservations[address].size == size, "not a reservation", kInvalidValue);
  NEED(!has_mapping(address, size), "it is still mapped", kInvalidValue);
  reservations.erase(address);
  driver.counts["reserved_bytes"] -= size;
  return kOk;
}
int cuMemMap(uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
  UNLESS_FAILING;
  auto *within = at_or_below(reservations, address);
  NEED(within && address + size <= within->first + within->second.size && !has_mapping(address, size),
       "the range is not reserved and free", kInvalidValue);
  NEED(physicals.count(handle) && size == physicals[handle].size && address % kGranularity == 0 && !offset && !flags,
       "it is not the whole of a live allocation", kInvalidValue);
  const Physical &physical = physicals[handle];
  char *at = within->second.shadow + (address - within->first);
  mmap(at, size, PROT_READ | PROT_WRITE, MAP_FIXED | (physical.is_private ? MAP_PRIVATE : MAP_SHARED), physical.fd, 0);
  madvise(at, size, MADV_DONTFORK);
  std::vector<int> gpus = visible_gpus();
  auto ordinal = std::find(gpus.begin(), gpus.end(), physical.gpu);
  Allocation &mapping = driver.allocations[address];
  mapping.size = size;
  mapping.device = ordinal == gpus.end() ? -1 : static_cast<int>(ordinal - gpus.begin());
  mapping.bytes.reset(at, [size](char *start) { map_nothing(start, size); });
  mapping.is_mapping = true;
  return kOk;
}
int cuMemUnmap(uint64_t address, size_t size) {
  STARTED;
  std::vector<Allocation *> mappings = mappings_in(address, size);
  NEED(!mappings.empty(), "the range is not whole mappings", kInvalidValue);
  for (Allocation *mapping : mappings) NEED(mapping->bytes.use_count() == 1, "a copy still uses it", kInvalidValue);
  driver.allocations.erase(driver.allocations.find(address), driver.allocations.lower_bound(address + size));
  return kOk;
}
int cuMemSetAccess(uint64_t address, size_t size, const Access *accesses, size_t count) {
  UNLESS_FAILING;
  std::vector<Allocation *> mappings = mappings_in(address, size);
  NEED(!mappings.empty(), "the range is not whole mappings", kInvalidValue);
  for (const Access *access = accesses; access < accesses + count; access++) {
    NEED(is_visible(access->location), "no such device", kInvalidDevice);
    NEED(access->flags == 3, "the double has only full access", kInvalidValue);
    for (Allocation *mapping : mappings) mapping->admitted |= 1 << access->location.ordinal;
  }
  return kOk;
}
int cuMemsetD8Async(uint64_t address, unsigned char value, size_t size, uintptr_t handle) {
  IN_CONTEXT;
  OWN_STREAM(handle);
  End end = resolve(address, size, false);
  NEED(end.allocation && reaches(*end.allocation, contexts.back()), "this GPU does not reach it", kInvalidValue);
  stream->second.queued.push_back({0, 0, 0, [=] {
                                     memset(end.at, value, size);
                                     return kOk;
                                   }});
  return kOk;
}

}  // extern "C"
