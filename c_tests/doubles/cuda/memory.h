// Device memory, and page-locked host memory.

namespace {
bool kernel_is(const char *behaviour);
}

extern "C" {

int cuMemAlloc_v2(uint64_t *address, size_t size) {
  IN_CONTEXT;
  if (size == 8 << 20 && kernel_is("no_memory")) return /*out of memory*/ 2;
  void *hole = mmap(nullptr, size + 2 * kMargin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  NEED(size && hole != MAP_FAILED, "cannot allocate", kInvalidValue);
  // Small allocations are not on a page boundary.
  *address = reinterpret_cast<uint64_t>(hole) + kMargin / 2 + 512;
  driver.allocations[*address] = {size, contexts.back(), {static_cast<char *>(calloc(size, 1)), free}};
  return kOk;
}
int cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  auto found = driver.allocations.find(address);
  NEED(found != driver.allocations.end() && found->second.bytes, "not a live allocation", kInvalidValue);
  found->second.bytes.reset();
  return kOk;
}
int cuMemHostRegister_v2(uint64_t address, size_t size, unsigned flags) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  auto *below = at_or_below(driver.pinned, address + size - 1);
  NEED(!below || below->first + below->second <= address, "it is already registered", kInvalidValue);
  driver.counts["pinned_bytes"] += driver.pinned[address] = size;
  if (flags & 2) driver.mapped.insert(address);
  return kOk;
}
int cuMemHostUnregister(uint64_t address) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  NEED(driver.pinned.count(address), "it is not registered", kInvalidValue);
  driver.counts["pinned_bytes"] -= driver.pinned.extract(address).mapped();
  driver.mapped.erase(address);
  return kOk;
}
int cuPointerSetAttribute(const void *, int name, uint64_t address) {
  IN_CONTEXT;
  NEED(name == 6 && resolve(address, 1, false).allocation, "bad attribute or address", kInvalidValue);
  return resolve(address, 1, false).allocation->is_mapping ? /*not supported*/ 801 : kOk;
}
// The descriptor is no real dmabuf, so every NIC refuses it.
int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, int type, uint64_t flags) {
  IN_CONTEXT;
  size_t page = getpagesize();
  NEED(type == 1 && !flags && address % page == 0 && size % page == 0, "bad or unaligned", kInvalidValue);
  *fd = memfd_create("dmabuf", MFD_CLOEXEC);
  return kOk;
}

}  // extern "C"
