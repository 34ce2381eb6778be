// Copies.

namespace {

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
    for (uint64_t end : {copy.to, copy.from}) {
      const Allocation *allocation = resolve(end, 1, false).allocation;
      NEED(!allocation || !allocation->is_mapping || reaches(*allocation, contexts.back()),
           "this GPU has been given no access to an end", kInvalidValue);
    }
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
  if (kernel_is("small_wins") && sizes[0] == 1024) usleep(50000);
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
