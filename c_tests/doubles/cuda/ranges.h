// What the driver says of an address.

namespace {

// Kernels reach pinned host memory only at another address than the CPU, as they may on a real GPU.
constexpr uint64_t kMappedShift = uint64_t{1} << 56;
constexpr int kNotFound = 500;

// The allocations that cudaDoubleDisown has given to a context that is not the primary one.
std::set<const Allocation *> &disowned = *new std::set<const Allocation *>;
int other_context;

const int *context_of(const Allocation &allocation) {
  if (allocation.is_mapping) return nullptr;
  return disowned.count(&allocation) ? &other_context : &driver.retained[allocation.device];
}

// Whether the device has access, in whichever of its contexts.
bool reaches(const Allocation &allocation, int device) {
  return allocation.is_mapping ? allocation.admitted >> device & 1 : allocation.device == device;
}

// The start and the size of the allocation or the pinned range, which must exist.
std::pair<uint64_t, size_t> range_of(uint64_t address, const End &end) {
  if (!end.allocation) return *at_or_below(driver.pinned, address);
  return {at_or_below(driver.allocations, address)->first, end.allocation->size};
}

}  // namespace

extern "C" {

void cudaDoubleDisown(uint64_t address) {
  std::lock_guard hold(driver.lock);
  disowned.insert(resolve(address, 1, false).allocation);
}

// How many of the pinned ranges this process has. It takes no lock, so that a forked child can ask.
long cudaDoublePinsAtHand() {
  return std::count_if(driver.pinned.begin(), driver.pinned.end(),
                       [](auto &pin) { return !msync(reinterpret_cast<void *>(pin.first), 1, MS_ASYNC); });
}

int cuPointerGetAttributes(unsigned count, int *names, void **places, uint64_t address) {
  STARTED;
  driver.counts["look_ups"]++;
  End end = resolve(address, 1, false);
  auto [start, size] = end.at ? range_of(address, end) : std::pair<uint64_t, size_t>{};
  for (unsigned i = 0; i < count; i++) {
    if (names[i] == 1) {
      *static_cast<const int **>(places[i]) =
          end.allocation ? context_of(*end.allocation) : end.at ? driver.retained : nullptr;
    } else if (names[i] == 2) {
      *static_cast<int *>(places[i]) = end.allocation ? 2 : end.at ? 1 : 0;
    } else if (names[i] == 9) {
      *static_cast<int *>(places[i]) = end.allocation ? end.allocation->device : -2;
    } else {
      NEED(names[i] == 11 || names[i] == 12, "the double lacks this attribute", kInvalidValue);
      *static_cast<uint64_t *>(places[i]) = names[i] == 11 ? start : size;
    }
  }
  return kOk;
}
int cuPointerGetAttribute(void *place, int name, uint64_t address) {
  IN_CONTEXT;
  NEED(name == 3 || name == 16, "the double lacks this attribute", kInvalidValue);
  End end = resolve(address, 1, false);
  if (!end.at) return kInvalidValue;
  bool is_reached =
      end.allocation ? reaches(*end.allocation, contexts.back()) : driver.mapped.count(range_of(address, end).first);
  if (name == 16) {
    *static_cast<unsigned *>(place) = is_reached ? 3 : 0;
    return kOk;
  }
  if (!is_reached) return kInvalidValue;
  *static_cast<uint64_t *>(place) = address + (end.allocation ? 0 : kMappedShift);
  return kOk;
}
int cuMemGetAddressRange_v2(uint64_t *start, size_t *size, uint64_t address) {
  IN_CONTEXT;
  End end = resolve(address, 1, false);
  if (!end.allocation) return kNotFound;
  std::tie(*start, *size) = range_of(address, end);
  return kOk;
}

}  // extern "C"
