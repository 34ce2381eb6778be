// Modules and launches. The only kernel is Weir's, whose source runs here on the CPU, thread by thread.
//
// An access that is misaligned, or outside what the context reaches, is refused, and so is a list whose moves
// write one byte twice. CUDA_DOUBLE_KERNEL says how the kernel behaves:
//   no_compiler  it cannot be loaded, which is the default
//   right        as it should
//   old_driver   the PTX is too new
//   wrong        it spoils the last byte of each move that has 9,000
//   stray        it writes one byte too many there
//   slow         each launch of 1,024 moves or more takes 50 ms, which is how the trial's timing begins
//   small_wins   so does the driver's batch of 1 KiB pieces, and the launch of 4 KiB pieces
//   no_memory    the trial's 8 MiB cannot be allocated
// After cudaDoubleTire() every launch fails. Between cudaDoubleHoldGpu(1) and cudaDoubleHoldGpu(0) none begins, as if
// the program's kernels had every multiprocessor.

namespace {

constexpr int kNoCompiler = 221, kPtxTooNew = 222, kIllegalAddress = 700, kOutOfResources = 701;

bool kernel_is(const char *behaviour) {
  const char *chosen = getenv("CUDA_DOUBLE_KERNEL");
  return chosen && !strcmp(chosen, behaviour);
}

// Each module's device, by its handle, which is also its function's.
std::map<uintptr_t, int> &modules = *new std::map<uintptr_t, int>;
bool is_tired = false, is_held = false;

void add_step(uintptr_t handle, std::function<bool()> step);

namespace gpu {

struct alignas(16) uint4 {
  unsigned words[4];
};
struct Dimension {
  unsigned x;
};
struct Fault {
  const char *why;
};

// The allocation or the pinned range that was last used.
struct Window {
  uint64_t start = 0, size = 0;
  End end;
};

// One launch runs at a time.
std::mutex &launch_lock = *new std::mutex;
Dimension gridDim, blockDim, blockIdx;
int device;
Window *windows;

__attribute__((noinline)) void open_window(Window &window, uint64_t address, size_t size) {
  std::lock_guard hold(driver.lock);
  uint64_t shift = address & kMappedShift;
  End end = resolve(address - shift, size, false);
  if (!end.at) throw Fault{"an access is outside all memory"};
  auto [start, bytes] = range_of(address - shift, end);
  bool is_reached = end.allocation ? !shift && reaches(*end.allocation, device) && !disowned.count(end.allocation)
                                   : shift && driver.mapped.count(start);
  if (!is_reached) throw Fault{"an access is to memory that is not mapped for this context"};
  if (end.allocation && end.allocation->device != device && gridDim.x > 8) throw Fault{"many blocks wait for a link"};
  window = {start + shift, bytes, resolve(start, bytes, false)};
}

template <class Word>
__attribute__((always_inline)) inline char *place_of(Window &window, uint64_t address) {
  if (address % sizeof(Word)) throw Fault{"an access is misaligned"};
  if (address < window.start || address + sizeof(Word) > window.start + window.size)
    open_window(window, address, sizeof(Word));
  return window.end.at + (address - window.start);
}

#define KERNEL
#define DEVICE inline
#define SHARED
#define UNROLLED _Pragma("GCC unroll 4")
#define ROLLED

template <class Word>
__attribute__((always_inline)) inline Word load(uint64_t address) {
  Word word;
  memcpy(&word, place_of<Word>(windows[0], address), sizeof word);
  return word;
}
template <class Word>
__attribute__((always_inline)) inline void store(uint64_t address, Word word) {
  memcpy(place_of<Word>(windows[1], address), &word, sizeof word);
}
bool is_too_late(uint64_t words) {
  __atomic_store_n(reinterpret_cast<unsigned *>(place_of<unsigned>(windows[1], words)), 1, __ATOMIC_SEQ_CST);
  return __atomic_load_n(reinterpret_cast<unsigned *>(place_of<unsigned>(windows[0], words + 4)), __ATOMIC_SEQ_CST);
}
// Backwards, so that nothing can rely on their order.
template <class Step>
void in_each_thread(Step step) {
  for (unsigned thread = blockDim.x; thread--;) step(thread);
}

#include "../../../src/memory/device/cuda/kernel/moves.cu"

void run(unsigned blocks, uint64_t list, unsigned count, unsigned lanes_log2, uint64_t words) {
  std::vector<Copy> moves;
  for (uint64_t at = list; moves.size() < count; at += 24)
    moves.push_back({load<u64>(at), load<u64>(at + 8), load<u64>(at + 16)});
  std::sort(moves.begin(), moves.end(), [](const Copy &a, const Copy &b) { return a.to < b.to; });
  for (size_t i = 1; i < count; i++)
    if (moves[i].to < moves[i - 1].to + moves[i - 1].size) throw Fault{"two moves write one byte"};
  for (gridDim.x = blockIdx.x = blocks; blockIdx.x--;) weir_moves(list, count, lanes_log2, words);
  for (const Copy &move : moves) {
    if (move.size == 9000 && kernel_is("wrong")) store<u8>(move.to + move.size - 1, 0xFE);
    if (move.size == 9000 && kernel_is("stray")) store<u8>(move.to + move.size, 0);
  }
  if (kernel_is("slow") ? count >= 1024 : kernel_is("small_wins") && moves[0].size == 4096) usleep(50000);
}

}  // namespace gpu
}  // namespace

extern "C" {

void cudaDoubleTire() {
  std::lock_guard hold(driver.lock);
  is_tired = true;
}

void cudaDoubleHoldGpu(int holds) {
  std::lock_guard hold(driver.lock);
  is_held = holds;
}

int cuStreamCreate(uintptr_t *stream, unsigned flags);
int cuStreamCreateWithPriority(uintptr_t *stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

int cuModuleLoadData(uintptr_t *module, const char *image) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  NEED(strstr(image, ".visible .entry weir_moves("), "it is not Weir's PTX", kInvalidValue);
  if (!getenv("CUDA_DOUBLE_KERNEL") || kernel_is("no_compiler")) return kNoCompiler;
  if (kernel_is("old_driver")) return kPtxTooNew;
  modules[*module = ++driver.last_stream] = contexts.back();
  driver.counts["modules"]++;
  return kOk;
}
#define OWN_MODULE(handle) \
  NEED(modules.count(handle) && modules[handle] == contexts.back(), "it is not this context's", kInvalidHandle)
int cuModuleGetFunction(uintptr_t *function, uintptr_t module, const char *name) {
  IN_CONTEXT;
  OWN_MODULE(module);
  NEED(!strcmp(name, "weir_moves"), "no such kernel", kNotFound);
  *function = module;
  return kOk;
}
int cuModuleUnload(uintptr_t module) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  OWN_MODULE(module);
  NEED(!driver.counts["held_launches"], "a launch has yet to run", kInvalidValue);
  driver.counts["modules"] -= modules.erase(module);
  return kOk;
}
int cuLaunchKernel(uintptr_t function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, uintptr_t handle, void **arguments,
                   void **extra) {
  IN_CONTEXT;
  OWN_MODULE(function);
  OWN_STREAM(handle);
  NEED(blocks && threads == gpu::kThreads && grid_y * grid_z * block_y * block_z == 1 && !shared_bytes && !extra,
       "bad dimensions", kInvalidValue);
  if (is_tired) return kOutOfResources;
  driver.counts["copy_calls"]++;
  driver.counts["last_blocks"] = blocks;
  // The arguments are read now, and the list when its turn comes.
  uint64_t list = *static_cast<uint64_t *>(arguments[0]), words = *static_cast<uint64_t *>(arguments[3]);
  unsigned count = *static_cast<unsigned *>(arguments[1]), lanes = *static_cast<unsigned *>(arguments[2]);
  auto run = [=, device = contexts.back()]() -> int {
    gpu::Window windows[2];
    gpu::windows = windows, gpu::device = device, gpu::blockDim.x = threads;
    try {
      gpu::run(blocks, list, count, lanes, words);
      return kOk;
    } catch (gpu::Fault fault) {
      return refuse("a kernel", fault.why, kIllegalAddress);
    }
  };
  if (is_held) {
    driver.counts["held_launches"]++;
    // A step has the driver's lock, which a running launch may be waiting for.
    add_step(handle, [=] {
      std::unique_lock only(gpu::launch_lock, std::try_to_lock);
      if (!only || is_held) return false;
      driver.counts["held_launches"]--;
      run();
      return true;
    });
    return kOk;
  }
  // It shows as begun at once, though it copies nothing until it is waited for.
  char *begun = resolve(words - kMappedShift, 8, false).at;
  NEED(begun, "its words are not pinned", kIllegalAddress);
  __atomic_store_n(reinterpret_cast<unsigned *>(begun), 1, __ATOMIC_SEQ_CST);
  auto alone = [=] {
    std::lock_guard only(gpu::launch_lock);
    return run();
  };
  stream->second.queued.push_back({0, 0, 0, alone});
  return kOk;
}

}  // extern "C"
