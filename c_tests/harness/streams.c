#include "streams.h"

static void push_gpu(int gpu) {
  void *context;
  enter_device();
  DEVICE_CALL(cuDevicePrimaryCtxRetain, &context, gpu);
  DEVICE_CALL(cuCtxPushCurrent_v2, context);
}

static void pop_gpu(void) { DEVICE_CALL(cuCtxPopCurrent_v2, &(void *){NULL}); }

static void start_kernel_here(void *argument) {
  enum { WORDS = 1024, PORTABLE_AND_MAPPED = 3 };
  // Allocated once, because allocating may wait for the kernels.
  static uint32_t *words, used;
  kernel_t *kernel = argument;
  push_gpu(kernel->gpu);
  if (!words) DEVICE_CALL(cuMemHostAlloc, &words, WORDS * sizeof *words, PORTABLE_AND_MAPPED);
  CHECK(used < WORDS);
  *(kernel->word = &words[used++]) = 0;
  DEVICE_CALL(cuStreamWaitValue32_v2, kernel->stream, kernel->word, 1, 0);
  pop_gpu();
}

static kernel_t start(kernel_t kernel) {
  RUN_IN(kernel.owner, start_kernel_here, &kernel);
  return kernel;
}

kernel_t start_kernel(node_t *owner, void *stream) { return start((kernel_t){owner, stream, NULL, 0}); }

kernel_t start_kernel_on_second_gpu(node_t *owner) { return start((kernel_t){owner, NULL, NULL, 1}); }

static void end_kernel_here(void *kernel) { __atomic_store_n(((kernel_t *)kernel)->word, 1, __ATOMIC_SEQ_CST); }

void end_kernel(kernel_t kernel) { RUN_IN(kernel.owner, end_kernel_here, &kernel); }

static void push_second_here(void *unused) { (void)unused, push_gpu(1); }

static void pop_here(void *unused) { (void)unused, pop_gpu(); }

buffer_t new_region_on_second_gpu(node_t *owner, size_t size) {
  run_in(owner, push_second_here, NULL, 0);
  buffer_t buffer = new_region(owner, size);
  run_in(owner, pop_here, NULL, 0);
  return buffer;
}

int gpu_count(void) {
  int count;
  enter_device();
  DEVICE_CALL(cuDeviceGetCount, &count);
  return count;
}

struct order {
  void *stream;
  buffer_t to, from;
  int number;
};

static void copy_here(void *argument) {
  struct order *order = argument;
  DEVICE_CALL(cuMemcpyDtoDAsync_v2, order->to.start, order->from.start, order->to.size, order->stream);
}

void queue_copy(buffer_t *to, buffer_t from, void *stream) {
  struct order order = {stream, *to, from, 0};
  RUN_IN(to->owner, copy_here, &order);
  to->origin = from.origin;
}

static void create_here(void *argument) {
  struct order *order = argument;
  enter_device();
  DEVICE_CALL(cuStreamCreate, &order->stream, order->number);
}

void *new_stream(node_t *owner, bool is_blocking) {
  struct order order = {.number = !is_blocking};
  RUN_IN(owner, create_here, &order);
  return order.stream;
}

static void destroy_here(void *stream) { DEVICE_CALL(cuStreamDestroy_v2, *(void **)stream); }

void destroy_stream(node_t *owner, void *stream) { RUN_IN(owner, destroy_here, &stream); }

static void query_here(void *argument) {
  struct order *order = argument;
  order->number = ((int (*)(void *))device_function("cuStreamQuery"))(order->stream);
}

bool is_idle(node_t *owner, void *stream) {
  enum { NOT_READY = 600 };
  struct order order = {.stream = stream};
  RUN_IN(owner, query_here, &order);
  CHECK(order.number == 0 || order.number == NOT_READY);
  return order.number == 0;
}

static void map_segments_here(void *argument) {
  buffer_t *buffer = argument;
  int properties[8] = {/*pinned*/ 1, 0, /*on a device*/ 1, 0}, access[] = {1, 0, /*read and write*/ 3};
  DEVICE_CALL(cuMemAddressReserve, &buffer->start, buffer->size, 0L, 0L, 0L);
  for (size_t at = 0; at < buffer->size; at += 2 * MIB) {
    uint64_t handle;
    DEVICE_CALL(cuMemCreate, &handle, 2 * MIB, properties, 0L);
    DEVICE_CALL(cuMemMap, buffer->start + at, 2 * MIB, 0L, handle, 0L);
    DEVICE_CALL(cuMemRelease, handle);
  }
  DEVICE_CALL(cuMemSetAccess, buffer->start, buffer->size, access, 1L);
  own_reserved_bytes += buffer->size;
}

buffer_t new_segments(node_t *owner) {
  buffer_t buffer = {.owner = owner, .size = 6 * MIB, .is_on_device = true};
  RUN_IN(owner, map_segments_here, &buffer);
  repaint(&buffer);
  register_buffer(buffer, true);
  return buffer;
}
