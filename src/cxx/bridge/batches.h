// Batch ids. Each is the address of a real Transport::BatchDesc, because Mooncake's Python module reads and
// writes through it.
#ifndef WEIR_BRIDGE_BATCHES_H
#define WEIR_BRIDGE_BATCHES_H

#include <atomic>
#include <deque>
#include <mutex>

#include "convert.h"

#pragma GCC visibility push(hidden)
namespace weir::bridge {

class Batch {
 public:
  Batch() {
#ifndef WEIR_BRIDGE_NO_TASK_LIST
    // The module adds up the slices' lengths for its timeout, so one slice stands for all requests.
    desc_.task_list.resize(1);
    desc_.task_list[0].slice_list.push_back(&total_);
#endif
  }

  // Mooncake's task would hand its slices to a cache.
  ~Batch() {
    for (auto &task : desc_.task_list) task.slice_list.clear();
  }

  uint64_t id() const { return reinterpret_cast<uintptr_t>(&desc_); }

  void open(batch_id_t weirs_id, size_t capacity) {
    desc_.id = id();
    desc_.batch_size = capacity;
    desc_.start_timestamp = 0;
    total_.length = 0;
    inner.store(weirs_id, std::memory_order_release);
  }

  void add_bytes(size_t bytes) { __atomic_fetch_add(&total_.length, bytes, __ATOMIC_RELAXED); }

 private:
  mooncake::Transport::BatchDesc desc_{};
  mooncake::Transport::Slice total_{};

 public:
  // Weir's id, or INVALID_BATCH while this one is not in use.
  std::atomic<batch_id_t> inner{INVALID_BATCH};
};

// Batches stay in place until the engine object goes. So an id is checked with no lock, which matters
// to a caller that polls each task, and a stale one leads to no freed memory.
class Batches {
 public:
  // Weir's own limit on open batches comes first, so there is always room.
  Batch &open(batch_id_t inner, size_t capacity) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (spare_.size() <= kRest) grow();
    Batch &batch = *spare_.front();
    spare_.pop_front();
    batch.open(inner, capacity);
    return batch;
  }

  // Null unless `id` is an open batch.
  Batch *find(uint64_t id) const {
    for (size_t shelf = 0, count = shelf_count_.load(std::memory_order_acquire); shelf < count; ++shelf) {
      uint64_t place = (id - shelves_[shelf][0].id()) / sizeof(Batch);
      if (place >= kFirstShelf << shelf) continue;
      Batch &batch = shelves_[shelf][place];
      return batch.id() == id && batch.inner.load(std::memory_order_acquire) != INVALID_BATCH ? &batch
                                                                                              : nullptr;
    }
    return nullptr;
  }

  // Only for the one caller whose weir_free_batch_id succeeded.
  void close(Batch &batch) {
    batch.inner.store(INVALID_BATCH, std::memory_order_release);
    std::lock_guard<std::mutex> lock(mutex_);
    spare_.push_back(&batch);
  }

 private:
  // An id rests for this many allocations, so that freeing one twice is an error and not another's loss.
  static constexpr size_t kRest = 64;
  // Each shelf is twice the last. Memory runs out before the shelves do.
  static constexpr size_t kFirstShelf = 128, kShelvesMax = 40;

  void grow() {
    size_t shelf = shelf_count_.load(std::memory_order_relaxed), size = kFirstShelf << shelf;
    shelves_[shelf] = std::make_unique<Batch[]>(size);
    shelf_count_.store(shelf + 1, std::memory_order_release);
    for (size_t place = 0; place < size; ++place) spare_.push_front(&shelves_[shelf][place]);
  }

  std::unique_ptr<Batch[]> shelves_[kShelvesMax];
  std::atomic<size_t> shelf_count_{0};
  std::mutex mutex_;
  std::deque<Batch *> spare_;
};

}  // namespace weir::bridge
#pragma GCC visibility pop

#endif
