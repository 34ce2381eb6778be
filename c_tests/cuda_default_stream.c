// Staged copies wait for the default stream of their GPU, at both ends.
#include "streams.h"

static uint64_t waits(node_t *node) { return counter(node, "device.stream_waits"); }

// Has moved once, so that nothing is set up while a stream is held.
static move_t new_warm_move(node_t *target, weir_op_t op, size_t blocks, size_t block) {
  move_t move = new_move(self, target, op, blocks, block);
  CHECK_MOVES(move);
  repaint(destination_of(&move));
  return move;
}

static void check_waits(batch_id_t batch, node_t *node, uint64_t waits_before) {
  EVENTUALLY(waits(node) > waits_before);
  CHECK_EQ(weir_wait(engine, batch, WHILE_MS), WEIR_ERR_STILL_RUNNING);
}

TEST_BOTH_WAYS(a_kernel_fills_the_source_first) {
  node_t *targets[] = {start_pair(), self};
  for (size_t i = 0; i < COUNT(targets); i++) {
    move_t move = new_warm_move(targets[i], op, BY_LINK(200, 20), 16 * KIB);
    buffer_t *source = source_of(&move), fresh = new_buffer(source->owner, source->size);
    uint64_t before = waits(source->owner);
    kernel_t kernel = start_kernel(source->owner, NULL);
    queue_copy(source, fresh, NULL);
    batch_id_t batch = move_async(move);
    check_waits(batch, source->owner, before);
    end_kernel(kernel);
    CHECK_EQ(finish_move(move, batch), 0);
    CHECK_ARRIVED(move);
  }
}

TEST_BOTH_WAYS(a_kernel_reads_the_destination_first) {
  node_t *peer = start_pair();
  move_t move = new_warm_move(peer, op, 1, 300 * KIB);
  buffer_t *destination = destination_of(&move), saved = new_buffer(destination->owner, destination->size);
  uint64_t before = waits(saved.owner);
  kernel_t kernel = start_kernel(saved.owner, NULL);
  queue_copy(&saved, *destination, NULL);
  batch_id_t batch = move_async(move);
  check_waits(batch, saved.owner, before);
  end_kernel(kernel);
  CHECK_EQ(finish_move(move, batch), 0);
  CHECK_ARRIVED(move);
  CHECK_UNTOUCHED(saved);
}

// With the kernel, they would be packed if a NIC reached the target's memory.
TEST(tiny_pieces_wait_too) {
  setenv("WEIR_GPU_KERNEL", "on", 1);
  setenv("CUDA_DOUBLE_KERNEL", "right", 1);
  node_t *peer = start_pair();
  move_t move = new_warm_move(peer, WEIR_READ, 1024, 32);
  for (int i = 0; i < 3; i++) {
    sleep_ms(BY_LINK(0, 300));
    uint64_t before = waits(peer);
    kernel_t kernel = start_kernel(peer, NULL);
    batch_id_t batch = move_async(move);
    check_waits(batch, peer, before);
    end_kernel(kernel);
    CHECK_EQ(finish_move(move, batch), 0);
  }
}

TEST(a_kernel_on_a_blocking_stream_counts) {
  move_t move = new_warm_move(start_pair(), WEIR_WRITE, 1, KIB);
  void *stream = new_stream(self, true);
  kernel_t kernel = start_kernel(self, stream);
  batch_id_t batch = move_async(move);
  check_waits(batch, self, 0);
  end_kernel(kernel);
  CHECK_EQ(finish_move(move, batch), 0);
  destroy_stream(self, stream);
}

TEST(a_local_copy_waits_for_its_remote_end) {
  start_pair();
  move_t move = move_between(WEIR_READ, new_host_buffer(self, KIB), new_region(self, KIB));
  buffer_t fresh = new_buffer(self, KIB);
  kernel_t kernel = start_kernel(self, NULL);
  queue_copy(&move.remote, fresh, NULL);
  batch_id_t batch = move_async(move);
  check_waits(batch, self, 0);
  end_kernel(kernel);
  CHECK_EQ(finish_move(move, batch), 0);
  CHECK_ARRIVED(move);
}

TEST_BOTH_WAYS(a_job_waits_once) {
  node_t *peer = start_pair(), *sides[] = {self, peer};
  move_t move = new_warm_move(peer, op, BY_LINK(1536, 192), 16 * KIB);
  for (size_t i = 0; i < COUNT(sides); i++) {
    uint64_t before = waits(sides[i]);
    kernel_t first = start_kernel(sides[i], NULL);
    batch_id_t batch = move_async(move);
    check_waits(batch, sides[i], before);
    kernel_t next = start_kernel(sides[i], NULL);
    end_kernel(first);
    CHECK_EQ(finish_move(move, batch), 0);
    end_kernel(next);
    CHECK_ARRIVED(move);
  }
}

TEST_BOTH_WAYS(other_work_goes_on) {
  allow_staging();
  node_t *peer = start_pair(), *sides[] = {self, peer};
  move_t host = move_between(op, new_host_buffer(self, MIB), new_host_buffer(peer, MIB));
  register_buffer(host.remote, true);
  move_t first_gpu = new_warm_move(peer, op, 1, MIB);
  bool has_two = gpu_count() > 1;
  if (!has_two) fputs("NOTE: with one GPU, only host memory is tried\n", stderr);
  move_t waiting = has_two ? move_between(op, new_region_on_second_gpu(self, MIB), new_region_on_second_gpu(peer, MIB))
                           : first_gpu;
  CHECK_MOVES(waiting);
  for (size_t i = 0; i < COUNT(sides); i++) {
    uint64_t before = waits(sides[i]);
    kernel_t kernel = has_two ? start_kernel_on_second_gpu(sides[i]) : start_kernel(sides[i], NULL);
    batch_id_t batch = move_async(waiting);
    check_waits(batch, sides[i], before);
    CHECK_EQ(finish_move(host, submit_move(host, "done")), 0);
    if (has_two) CHECK_EQ(move_sync(first_gpu, PATIENCE_MS), WEIR_SYNC_SUCCESS);
    end_kernel(kernel);
    CHECK_EQ(finish_move(waiting, batch), 0);
  }
}

TEST_BOTH_WAYS(the_wait_holds_up_no_cancel_timeout_or_unregister) {
  node_t *peer = start_pair(), *sides[] = {self, peer};
  for (size_t i = 0; i < COUNT(sides); i++) {
    move_t move = new_warm_move(peer, op, 4, 4 * KIB);
    uint64_t before = waits(sides[i]);
    kernel_t kernel = start_kernel(sides[i], NULL);
    batch_id_t batch = move_async(move);
    check_waits(batch, sides[i], before);
    CHECK_PROMPT(CHECK_EQ(weir_cancel(engine, batch), 0));
    CHECK_EQ(finish_move(move, batch), WEIR_ERR_CANCELLED);
    CHECK_PROMPT(CHECK_EQ(move_sync(move, 30), WEIR_SYNC_TIMEOUT));
    if (i == 0) CHECK_SAYS("CUDA stream");
    batch = move_async(move);
    unregister_buffer(move.local);
    CHECK_EQ(finish_move(move, batch), WEIR_ERR_NOT_REGISTERED);
    unregister_buffer(move.remote);
    end_kernel(kernel);
    CHECK_WORKS(self, peer);
    CHECK_UNTOUCHED(*destination_of(&move));
  }
}

TEST(the_wait_holds_up_no_destroy) {
  if (!on_double()) return (void)fputs("NOTE: left out, as a GPU may wait for its kernels to unpin memory\n", stderr);
  node_t *peer = start_pair(), *sides[] = {peer, self};
  move_t move = new_warm_move(peer, WEIR_WRITE, 1, KIB);
  for (size_t i = 0; i < COUNT(sides); i++) {
    start_kernel(sides[i], NULL);
    check_waits(move_async(move), sides[i], 0);
    destroy_engine(sides[i]);
  }
}

TEST(a_write_that_waits_is_fenced_off) {
  node_t *peer = start_pair();
  move_t move = new_move(peer, self, WEIR_WRITE, 1, KIB);
  CHECK_WORKS(peer, self);
  kernel_t kernel = start_kernel(peer, NULL);
  batch_id_t batch = move_async(move);
  CHECK_EQ(weir_fence(engine, peer->name), 0);
  // This has the peer connect again, and hear of the fence.
  move_t host = move_between(WEIR_READ, new_host_buffer(peer, KIB), new_host_buffer(self, KIB));
  register_buffer(host.remote, true);
  CHECK_MOVES(host);
  end_kernel(kernel);
  CHECK(finish_move(move, batch) < 0);
  CHECK_UNTOUCHED(move.remote);
}

TEST(a_capture_is_not_spoiled) {
  node_t *peer = start_pair();
  move_t moves[] = {new_warm_move(peer, WEIR_WRITE, 1, KIB), new_move(peer, self, WEIR_READ, 1, KIB)};
  for (size_t i = 0; i < 2 * COUNT(moves); i++) {
    move_t move = moves[i / 2];
    bool is_blocking = i % 2;
    void *stream = new_stream(self, is_blocking), *graph;
    uint64_t before = waits(self);
    DEVICE_CALL(cuStreamBeginCapture_v2, stream, /*global*/ 0);
    batch_id_t batch = move_async(move);
    // The default stream cannot be asked meanwhile.
    if (is_blocking) EVENTUALLY(waits(self) > before);
    else CHECK_EQ(finish_move(move, batch), 0);
    DEVICE_CALL(cuStreamEndCapture, stream, &graph);
    if (is_blocking) CHECK_EQ(finish_move(move, batch), 0);
    CHECK_ARRIVED(move);
    destroy_stream(self, stream);
  }
}

TEST(nothing_is_polled_when_nothing_waits) {
  if (!on_double()) return (void)fputs("NOTE: left out, as only the double counts queries\n", stderr);
  move_t move = new_warm_move(start_pair(), WEIR_WRITE, 1, KIB);
  start_kernel(self, NULL);
  batch_id_t batch = move_async(move);
  CHECK_EQ(weir_cancel(engine, batch), 0);
  EVENTUALLY(double_count("events") == 0);
  long queries = double_count("queries");
  sleep_ms(WHILE_MS);
  CHECK_EQ(double_count("queries"), queries);
}

TEST(the_wait_can_be_turned_off) {
  setenv("WEIR_DEFAULT_STREAM_WAIT", "off", 1);
  node_t *peer = start_pair();
  move_t move = new_warm_move(peer, WEIR_WRITE, 1, KIB);
  kernel_t kernels[] = {start_kernel(self, NULL), start_kernel(peer, NULL)};
  CHECK_EQ(move_sync(move, PATIENCE_MS), WEIR_SYNC_SUCCESS);
  for (size_t i = 0; i < COUNT(kernels); i++) end_kernel(kernels[i]);
}
