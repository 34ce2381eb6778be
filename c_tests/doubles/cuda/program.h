// The work that a program puts on its streams: waits, copies within a GPU, events and captures.
//
// It runs only when someone asks about a stream or an event, so whoever does not wait for it sees stale bytes.
// A write to a word is the exception: a thread runs the work until that has been made.

#include <deque>
#include <thread>

namespace {

constexpr int kCaptureInvalidated = 901, kCaptureImplicit = 906;

// Gives whether it has ended.
using Step = std::function<bool()>;

struct Queue {
  int device = 0;
  bool is_blocking = false;
  // 0, or 1 while it captures, or 2 once that has been spoiled.
  int capture = 0;
  std::deque<Step> steps;
  uint64_t ended = 0;
};
struct Event {
  int device;
  Step has_passed = [] { return true; };
};

struct Program {
  // By handle. The legacy stream of GPU n has n.
  std::map<uintptr_t, std::shared_ptr<Queue>> queues;
  std::map<uintptr_t, Event> events;
  long queued_writes = 0;
  bool shares_queues = false;
};
Program &program = *new Program;

bool is_legacy(uintptr_t handle) { return handle <= 1; }

std::shared_ptr<Queue> queue_of(uintptr_t handle) {
  if (!is_legacy(handle) && !driver.streams.count(handle)) return nullptr;
  auto &queue = program.queues[is_legacy(handle) ? contexts.back() : handle];
  if (!queue) queue = std::make_shared<Queue>();
  queue->device = is_legacy(handle) ? contexts.back() : driver.streams[handle].device;
  return queue;
}

void run_queues() {
  for (bool has_moved = true; std::exchange(has_moved, false);)
    for (auto &[handle, queue] : program.queues)
      for (; !queue->steps.empty() && queue->steps.front()(); has_moved = true) {
        queue->steps.pop_front();
        queue->ended++;
      }
}

// Ends when the work that the chosen queues have now has ended.
Step after(std::function<bool(uintptr_t, const Queue &)> is_chosen) {
  std::vector<std::pair<std::shared_ptr<Queue>, uint64_t>> ends;
  for (auto &[handle, queue] : program.queues)
    if (is_chosen(handle, *queue)) ends.emplace_back(queue, queue->ended + queue->steps.size());
  return [ends] {
    return std::all_of(ends.begin(), ends.end(), [](auto &end) { return end.first->ended >= end.second; });
  };
}

// The legacy stream and the blocking streams of a GPU wait for each other.
Step after_work_of(uintptr_t handle) {
  auto own = queue_of(handle);
  return after([&](uintptr_t key, const Queue &other) {
    bool is_tied = is_legacy(handle) ? other.is_blocking : own->is_blocking && key < kDevices;
    return &other == own.get() || (is_tied && other.device == own->device);
  });
}

void add_step(uintptr_t handle, Step step) {
  queue_of(handle)->steps.push_back([ready = after_work_of(handle), step] { return ready() && step(); });
}

// The capture that a use of the stream would join, or spoil.
Queue *capture_over(uintptr_t handle) {
  auto own = queue_of(handle);
  for (auto &[key, queue] : program.queues)
    if (queue->capture && (queue == own || (is_legacy(handle) && queue->is_blocking && queue->device == own->device)))
      return queue.get();
  return nullptr;
}

void await_step(std::unique_lock<std::recursive_mutex> &hold, Step step) {
  for (run_queues(); !step(); run_queues()) {
    hold.unlock();
    usleep(100);
    hold.lock();
  }
}

uint32_t *word_at(uint64_t address) {
  auto *word = reinterpret_cast<uint32_t *>(resolve(address, 4, false).at);
  // A GPU would fault.
  if (!word) abort();
  return word;
}

#define ANY_STREAM(handle) \
  IN_CONTEXT;              \
  NEED(queue_of(handle) && queue_of(handle)->device == contexts.back(), "bad stream", kInvalidHandle)
#define NOT_CAPTURING(handle)                         \
  if (Queue *capturing = capture_over(handle)) {      \
    capturing->capture = 2;                           \
    NEED(false, "it spoils a capture", kCaptureImplicit); \
  }
#define OWN_EVENT(handle)                      \
  auto event = program.events.find(handle); \
  NEED(event != program.events.end(), "bad event", kInvalidHandle)

}  // namespace

extern "C" {

void cudaDoubleSetBusy(int is_busy) {
  std::lock_guard hold(driver.lock);
  driver.is_busy = is_busy;
  contexts.push_back(0);
  if (is_busy) add_step(0, [] { return !driver.is_busy; });
  contexts.pop_back();
}
void cudaDoubleShareQueues(int shares) {
  std::lock_guard hold(driver.lock);
  program.shares_queues = shares;
}
void cudaDoubleLoadKernel() {
  std::lock_guard hold(driver.lock);
  driver.is_busy = false;
  Step drained = after([](uintptr_t, const Queue &) { return true; });
  for (run_queues(); !drained(); run_queues()) usleep(100);
}

int cuStreamQuery(uintptr_t handle) {
  if (contexts.empty()) return driver.started ? kInvalidContext : kNotInitialized;
  ANY_STREAM(handle);
  NOT_CAPTURING(handle);
  driver.counts["queries"]++;
  run_queues();
  return after_work_of(handle)() ? kOk : kNotReady;
}
int cuStreamGetCtx(uintptr_t handle, int **context) {
  STARTED;
  if (is_legacy(handle) ? contexts.empty() : !driver.streams.count(handle))
    return is_legacy(handle) ? kInvalidContext : kInvalidHandle;
  *context = &driver.retained[queue_of(handle)->device];
  return kOk;
}
int cuCtxGetDevice(int *device) {
  IN_CONTEXT;
  *device = contexts.back();
  return kOk;
}
int cuStreamIsCapturing(uintptr_t handle, int *status) {
  STARTED;
  if (contexts.empty()) return kInvalidContext;
  if (!queue_of(handle)) return kInvalidHandle;
  if (is_legacy(handle) && capture_over(handle)) return kCaptureImplicit;
  *status = queue_of(handle)->capture;
  return kOk;
}
int cuStreamBeginCapture_v2(uintptr_t handle, int) {
  ANY_STREAM(handle);
  NEED(!is_legacy(handle), "the legacy stream cannot capture", kCaptureUnsupported);
  queue_of(handle)->capture = 1;
  return kOk;
}
int cuStreamEndCapture(uintptr_t handle, void **graph) {
  ANY_STREAM(handle);
  *graph = nullptr;
  return std::exchange(queue_of(handle)->capture, 0) == 1 ? kOk : kCaptureInvalidated;
}

int cuEventCreate(uintptr_t *event, unsigned) {
  IN_CONTEXT;
  program.events[*event = ++driver.last_stream].device = contexts.back();
  driver.counts["events"]++;
  return kOk;
}
int cuEventRecord(uintptr_t handle, uintptr_t stream) {
  ANY_STREAM(stream);
  OWN_EVENT(handle);
  NEED(event->second.device == contexts.back(), "the event has another context", kInvalidHandle);
  NOT_CAPTURING(stream);
  event->second.has_passed = after_work_of(stream);
  return kOk;
}
int cuEventQuery(uintptr_t handle) {
  IN_CONTEXT;
  OUTSIDE_CAPTURE;
  OWN_EVENT(handle);
  driver.counts["queries"]++;
  run_queues();
  return event->second.has_passed() ? kOk : kNotReady;
}
int cuEventDestroy_v2(uintptr_t handle) {
  IN_CONTEXT;
  OWN_EVENT(handle);
  program.events.erase(event);
  driver.counts["events"]--;
  return kOk;
}

// The memory is never freed.
int cuMemHostAlloc(void **address, size_t size, unsigned) {
  IN_CONTEXT;
  *address = calloc(1, size);
  driver.pinned[reinterpret_cast<uint64_t>(*address)] = size;
  return kOk;
}
int cuMemHostGetDevicePointer_v2(uint64_t *on_device, uint64_t address, unsigned flags) {
  IN_CONTEXT;
  if (flags || !driver.mapped.count(address)) return kInvalidValue;
  *on_device = address;
  return kOk;
}
int cuStreamWaitValue32_v2(uintptr_t handle, uint64_t address, uint32_t value, unsigned flags) {
  ANY_STREAM(handle);
  NOT_CAPTURING(handle);
  NEED(flags == 0 && address % 4 == 0 && resolve(address, 4, false).at, "bad flags or address", kInvalidValue);
  add_step(handle,
           [=] { return static_cast<int32_t>(__atomic_load_n(word_at(address), __ATOMIC_ACQUIRE) - value) >= 0; });
  return kOk;
}
int cuStreamWriteValue32_v2(uintptr_t handle, uint64_t address, uint32_t value, unsigned flags) {
  ANY_STREAM(handle);
  NOT_CAPTURING(handle);
  NEED(flags == 0 && address % 4 == 0 && resolve(address, 4, false).at, "bad flags or address", kInvalidValue);
  add_step(handle, [=] {
    __atomic_store_n(word_at(address), value, __ATOMIC_RELEASE);
    program.queued_writes--;
    return true;
  });
  if (program.queued_writes++ == 0)
    std::thread([] {
      std::unique_lock own_hold(driver.lock);
      await_step(own_hold, [] { return program.queued_writes == 0; });
    }).detach();
  return kOk;
}
int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t size, uintptr_t handle) {
  ANY_STREAM(handle);
  NOT_CAPTURING(handle);
  NEED(resolve(to, size, false).allocation && resolve(from, size, false).allocation, "bad range", kInvalidValue);
  add_step(handle, [=] { return copy_now(to, from, size, false), true; });
  return kOk;
}

}  // extern "C"
