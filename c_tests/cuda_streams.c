// Transfers that start when a CUDA stream reaches them, and streams that wait for their end.
#include <pthread.h>

#include "streams.h"

// An engine pins its staging blocks at its first wait, even if it has a ring.
__attribute__((constructor)) static void set_up(void) { allow_staging(); }

struct call {
  move_t move;
  void *stream;
  int32_t timeout_ms;
  batch_id_t batch;
};

static int try_on_stream(move_t move, void *stream, int32_t timeout_ms, batch_id_t *batch) {
  weir_op_desc_t descs[256];
  CHECK(blocks_of(move) <= COUNT(descs));
  return weir_transfer_on_stream(engine, move.target, move.op, descs, describe(move, descs), NULL, stream, timeout_ms,
                                 batch);
}

static void start_here(void *argument) {
  struct call *call = argument;
  CHECK_EQ(try_on_stream(call->move, call->stream, call->timeout_ms, &call->batch), 0);
  CHECK_EQ(weir_stream_wait(engine, call->batch, call->stream), 0);
}

// The stream waits for its end too.
static batch_id_t move_on(move_t move, void *stream, int32_t timeout_ms) {
  struct call call = {move, stream, timeout_ms, INVALID_BATCH};
  RUN_IN(move.local.owner, start_here, &call);
  return call.batch;
}

// The first wait pins memory, for which a GPU may want its streams idle.
static move_t warmed(move_t move) {
  CHECK_MOVES(move);
  CHECK_EQ(finish_move(move, move_on(move, NULL, -1)), 0);
  repaint(destination_of(&move));
  return move;
}

TEST_BOTH_WAYS(a_transfer_takes_its_turn_on_the_stream) {
  node_t *targets[] = {start_pair(), self};
  void *streams[] = {new_stream(self, false), NULL};
  for (size_t i = 0; i < COUNT(targets) * COUNT(streams); i++) {
    void *stream = streams[i % 2];
    move_t move = warmed(new_move(self, targets[i / 2], op, BY_LINK(200, 20), 16 * KIB));
    buffer_t before = new_buffer(self, move.local.size), after = new_buffer(self, move.local.size);
    buffer_t next = new_buffer(self, move.local.size);
    kernel_t kernel = start_kernel(self, stream);
    queue_copy(&move.local, before, stream);
    batch_id_t batch = move_on(move, stream, -1);
    // The stream then saves the local bytes, and overwrites them.
    move_t seen = move;
    queue_copy(&after, move.local, stream);
    queue_copy(&move.local, next, stream);
    CHECK_EQ(weir_wait(engine, batch, WHILE_MS), WEIR_ERR_STILL_RUNNING);
    end_kernel(kernel);
    EVENTUALLY(is_idle(self, stream));
    CHECK_EQ(weir_wait(engine, batch, 0), 0);
    CHECK_EQ(finish_move(move, batch), 0);
    seen.local = after;
    CHECK_ARRIVED(seen);
  }
  destroy_stream(self, streams[0]);
}

TEST(layers_go_one_by_one) {
  enum { LAYERS = 4, PAGE = 8 << 10 };
  node_t *peer = start_pair();
  move_t cache = warmed(new_move(self, peer, WEIR_WRITE, 1, LAYERS * PAGE));
  buffer_t computed = new_buffer(self, cache.local.size);
  weir_layer_t layers[LAYERS];
  for (size_t i = 0; i < LAYERS; i++) {
    weir_pool_t local = {(uintptr_t)cache.local.start + i * PAGE, 1, PAGE, 0}, remote = local;
    remote.addr = (uintptr_t)cache.remote.start + i * PAGE;
    layers[i] = (weir_layer_t){local, remote, PAGE, 1};
  }
  weir_layout_t layout;
  CHECK_EQ(weir_create_layout(engine, peer->name, layers, LAYERS, &layout), 0);
  void *stream = new_stream(self, false);
  kernel_t kernels[LAYERS];
  batch_id_t batches[LAYERS];
  for (size_t i = 0; i < LAYERS; i++) {
    buffer_t layer = part_of(cache.local, i * PAGE, PAGE);
    kernels[i] = start_kernel(self, stream);
    queue_copy(&layer, part_of(computed, i * PAGE, PAGE), stream);
    weir_pages_t pages = {i, 1, &(int32_t){0}, &(int32_t){0}, 1, sizeof(int32_t)};
    weir_notice_t notice = {"prefill", 7, "layer", 5};
    CHECK_EQ(weir_transfer_pages_on_stream(engine, layout, WEIR_WRITE, &pages, &notice, stream, -1, &batches[i]), 0);
  }
  for (size_t i = 0; i < LAYERS; i++) {
    CHECK_EQ(weir_wait(engine, batches[i], 2), WEIR_ERR_STILL_RUNNING);
    CHECK_EQ(counter(peer, "notices.received"), i);
    end_kernel(kernels[i]);
    CHECK_EQ(finish_move(cache, batches[i]), 0);
  }
  CHECK_HOLDS(cache.remote, computed);
  destroy_stream(self, stream);
}

// Each default stream waits for a transfer to the other, and a plain transfer waits for both, on the same connection.
TEST_BOTH_WAYS(two_ranks_exchange_on_their_default_streams) {
  node_t *peer = start_pair();
  move_t moves[] = {warmed(new_move(self, peer, op, 4, 4 * KIB)), warmed(new_move(peer, self, op, 4, 4 * KIB))};
  move_t plain = move_between(op, new_host_buffer(self, KIB), new_region(peer, KIB));
  kernel_t kernels[] = {start_kernel(self, NULL), start_kernel(peer, NULL)};
  batch_id_t batches[] = {move_on(moves[0], NULL, -1), move_on(moves[1], NULL, -1), move_async(plain)};
  EVENTUALLY(counter(peer, "device.stream_waits") > 0);
  end_kernel(kernels[0]);
  CHECK_EQ(finish_move(moves[0], batches[0]), 0);
  end_kernel(kernels[1]);
  CHECK_EQ(finish_move(moves[1], batches[1]), 0);
  CHECK_EQ(finish_move(plain, batches[2]), 0);
  for (size_t i = 0; i < COUNT(moves); i++) CHECK_ARRIVED(moves[i]);
  CHECK_ARRIVED(plain);
}

// By `how`, with the stream at the wait or not yet there.
static void check_release(node_t *peer, weir_op_t op, int how, bool has_started) {
  enum { CANCEL, CANCEL_PEER, TIMEOUT, UNREGISTER };
  int codes[] = {WEIR_ERR_CANCELLED, WEIR_ERR_CANCELLED, WEIR_ERR_TIMEOUT, WEIR_ERR_NOT_REGISTERED};
  move_t move = new_move(self, peer, op, 4, 4 * KIB);
  void *stream = new_stream(self, false);
  kernel_t kernel = start_kernel(self, stream);
  if (has_started) freeze(peer), end_kernel(kernel);
  batch_id_t batch = move_on(move, stream, how == TIMEOUT ? 5 * WHILE_MS : -1);
  if (how != TIMEOUT) {
    CHECK_EQ(weir_wait(engine, batch, WHILE_MS), WEIR_ERR_STILL_RUNNING);
    CHECK(!is_idle(self, stream));
  }
  if (how == CANCEL) CHECK_PROMPT(CHECK_EQ(weir_cancel(engine, batch), 0));
  if (how == CANCEL_PEER) CHECK_PROMPT(CHECK_EQ(weir_cancel_peer(engine, peer->name), 0));
  if (how == UNREGISTER) unregister_buffer(move.local);
  CHECK_EQ(finish_move(move, batch), codes[how]);
  has_started ? thaw(peer) : end_kernel(kernel);
  EVENTUALLY(is_idle(self, stream));
  CHECK_WORKS(self, peer);
  CHECK_UNTOUCHED(*destination_of(&move));
  destroy_stream(self, stream);
}

TEST(every_end_releases_the_stream) {
  node_t *peer = start_pair();
  warmed(new_move(self, peer, WEIR_READ, 1, KIB));
  for (int how = 0; how < 4; how++) {
    check_release(peer, WEIR_WRITE, how, false);
    check_release(peer, WEIR_READ, how, true);
  }
}

TEST(a_refusal_and_a_destroy_release_the_stream) {
  node_t *peer = start_pair();
  move_t move = warmed(new_move(self, peer, WEIR_READ, 1, KIB));
  move_t refused = move_between(WEIR_WRITE, move.local, new_buffer(peer, KIB));
  CHECK_EQ(finish_move(refused, move_on(refused, NULL, -1)), WEIR_ERR_REFUSED);
  EVENTUALLY(is_idle(self, NULL));
  freeze(peer);
  for (int i = 0; i < 3; i++) move_on(move, NULL, -1);
  sleep_ms(WHILE_MS);
  CHECK(!is_idle(self, NULL));
  destroy_engine(self);
  EVENTUALLY(is_idle(self, NULL));
  thaw(peer);
}

TEST(a_stream_that_stops_fails_only_the_transfers_that_it_does_not_reach) {
  setenv("MC_TRANSFER_TIMEOUT", "1", 1);
  node_t *peer = start_pair();
  move_t move = warmed(new_move(self, peer, WEIR_READ, 1, KIB));
  // Another engine's, for which this one's transfers are no progress.
  move_t back = warmed(new_move(peer, self, WEIR_READ, 1, KIB));
  void *stream = new_stream(self, false);
  kernel_t kernels[3];
  batch_id_t batches[3];
  for (size_t i = 0; i < 2; i++) kernels[i] = start_kernel(self, stream), batches[i] = move_on(move, stream, -1);
  kernels[2] = start_kernel(peer, NULL), batches[2] = move_on(back, NULL, -1);
  sleep_ms(550);
  // The first has waited for longer than the timeout when its peer answers, and the second when it starts.
  freeze(peer);
  end_kernel(kernels[0]);
  sleep_ms(500);
  thaw(peer);
  end_kernel(kernels[1]);
  for (size_t i = 0; i < 2; i++) CHECK_EQ(finish_move(move, batches[i]), 0);
  CHECK_EQ(finish_move(back, batches[2]), WEIR_ERR_TIMEOUT);
  end_kernel(kernels[2]);
  CHECK_UNTOUCHED(back.local);
  destroy_stream(self, stream);
}

// The default stream reaches two transfers and their waits only while the driver is locked.
static void load_kernel_behind(move_t move, batch_id_t batches[2]) {
  ((void (*)(int))device_function("cudaDoubleSetBusy"))(1);
  for (size_t i = 0; i < 2; i++) batches[i] = move_on(move, NULL, -1);
  CHECK_PROMPT(((void (*)(void))device_function("cudaDoubleLoadKernel"))());
}

TEST(a_kernel_that_loads_holds_up_only_a_copy_and_that_ends_the_wait) {
  if (!on_double()) return (void)fputs("NOTE: left out, as only the double locks its driver on demand\n", stderr);
  node_t *peer = start_pair();
  move_t host = move_between(WEIR_WRITE, new_host_buffer(self, KIB), new_region(peer, KIB));
  move_t staged = warmed(new_move(self, peer, WEIR_WRITE, 1, KIB));
  CHECK_EQ(counter(self, "staging.bytes"), 64 * MIB);
  batch_id_t batches[2];
  load_kernel_behind(host, batches);
  for (size_t i = 0; i < COUNT(batches); i++) CHECK_EQ(finish_move(host, batches[i]), 0);
  CHECK_ARRIVED(host);
  load_kernel_behind(staged, batches);
  for (size_t i = 0; i < COUNT(batches); i++)
    CHECK_FAILS(finish_move(staged, batches[i]), WEIR_ERR_DEVICE, "CUDA_MODULE_LOADING");
  CHECK_WORKS(self, peer);
}

static void *start_with_no_context(void *argument) {
  start_here(argument);
  void *context = &context;
  DEVICE_CALL(cuCtxGetCurrent, &context);
  CHECK(context == NULL);
  return NULL;
}

static void *load_kernel(void *unused) {
  ((void (*)(void))device_function("cudaDoubleLoadKernel"))();
  return unused;
}

static void *move_aside(void *move) {
  CHECK_EQ(finish_move(*(move_t *)move, move_async(*(move_t *)move)), 0);
  return NULL;
}

// The driver is stuck behind the wait, and both a caller here and a peer ask for it.
TEST(a_slow_transfer_that_needs_no_driver_outlasts_a_kernel_that_loads) {
  if (!on_double()) return (void)fputs("NOTE: left out, as only the double locks its driver on demand\n", stderr);
  node_t *slow = start_pair(), *other = start_peer();
  move_t host = warmed(move_between(WEIR_WRITE, new_host_buffer(self, KIB), new_region(slow, KIB)));
  move_t own = new_move(self, other, WEIR_WRITE, 1, KIB), served = new_move(other, self, WEIR_READ, 1, KIB);
  CHECK_MOVES(own);
  CHECK_MOVES(served);
  buffer_t plain = new_host_buffer(self, KIB);
  register_buffer(plain, true);
  move_t beside = move_between(WEIR_READ, new_region(other, KIB), plain);
  freeze(slow);
  batch_id_t batch = move_on(host, NULL, -1);
  pthread_t threads[2];
  CHECK_EQ(pthread_create(&threads[0], NULL, load_kernel, NULL), 0);
  sleep_ms(WHILE_MS);
  CHECK_EQ(pthread_create(&threads[1], NULL, move_aside, &own), 0);
  batch_id_t theirs = move_async(served);
  sleep_ms(900);
  CHECK_PROMPT(CHECK_EQ(finish_move(beside, move_async(beside)), 0));
  thaw(slow);
  CHECK_PROMPT(CHECK_EQ(finish_move(host, batch), 0));
  for (size_t i = 0; i < COUNT(threads); i++) CHECK_EQ(pthread_join(threads[i], NULL), 0);
  CHECK_EQ(finish_move(served, theirs), 0);
}

// Mapping may wait for the stream. Only `ring` sets one up at all.
TEST(no_ring_is_mapped_while_a_stream_waits) {
  if (!on_double()) return (void)fputs("NOTE: left out, as only the double counts these calls\n", stderr);
  node_t *slow = start_pair(), *other = start_peer();
  move_t host = warmed(move_between(WEIR_WRITE, new_host_buffer(self, KIB), new_region(slow, KIB)));
  move_t move = new_move(self, other, WEIR_WRITE, 8, 16 * KIB);
  void *streams[] = {new_stream(self, false), new_stream(self, false)};
  freeze(slow);
  batch_id_t batch = move_on(host, streams[0], -1);
  long pinned = double_count("pinned_bytes");
  CHECK_EQ(finish_move(move, move_on(move, streams[1], -1)), 0);
  sleep_ms(5 * WHILE_MS);
  CHECK(double_count("handles") == 0 && double_count("pinned_bytes") == pinned);
  thaw(slow);
  CHECK_EQ(finish_move(host, batch), 0);
  CHECK_MOVES(move);
  for (size_t i = 0; i < COUNT(streams); i++) destroy_stream(self, streams[i]);
}

TEST(a_thread_needs_no_context) {
  move_t move = warmed(new_move(self, start_pair(), WEIR_WRITE, 1, KIB));
  void *streams[] = {new_stream(self, false), NULL};
  for (size_t i = 0; i < COUNT(streams); i++) {
    kernel_t kernel = start_kernel(self, streams[i]);
    struct call call = {move, streams[i], -1, INVALID_BATCH};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, start_with_no_context, &call) | pthread_join(thread, NULL), 0);
    CHECK_EQ(weir_wait(engine, call.batch, WHILE_MS), WEIR_ERR_STILL_RUNNING);
    end_kernel(kernel);
    CHECK_EQ(finish_move(move, call.batch), 0);
  }
  destroy_stream(self, streams[0]);
}

TEST(captures_and_bad_arguments_are_refused) {
  move_t move = warmed(new_move(self, start_pair(), WEIR_WRITE, 1, KIB));
  batch_id_t ordered = move_on(move, NULL, -1), plain = move_async(move), batch = 0;
  CHECK_EQ(weir_wait(engine, ordered, PATIENCE_MS) | weir_wait(engine, plain, PATIENCE_MS), 0);
  void *stream = new_stream(self, true), *graph, *unusable[] = {stream, NULL};
  DEVICE_CALL(cuStreamBeginCapture_v2, stream, /*global*/ 0);
  for (size_t i = 0; i < COUNT(unusable); i++) {
    CHECK_FAILS(try_on_stream(move, unusable[i], -1, &batch), WEIR_ERR_UNSUPPORTED, "capture");
    CHECK_EQ(batch, INVALID_BATCH);
    CHECK_FAILS(weir_stream_wait(engine, ordered, unusable[i]), WEIR_ERR_UNSUPPORTED, "capture");
  }
  DEVICE_CALL(cuStreamEndCapture, stream, &graph);
  CHECK_FAILS(weir_stream_wait(engine, plain, stream), WEIR_ERR_INVALID, "started on a stream");
  CHECK_FAILS(weir_stream_wait(engine, 12345, stream), WEIR_ERR_INVALID, "not a batch");
  CHECK_FAILS(weir_stream_wait(NULL, ordered, stream), WEIR_ERR_INVALID, "engine");
  CHECK_FAILS(try_on_stream(move, stream, 0, &batch), WEIR_ERR_INVALID, "timeout_ms");
  CHECK_FAILS(try_on_stream(move, stream, -1, NULL), WEIR_ERR_INVALID, "batch_id");
  CHECK_EQ(counter(self, "batches"), 2);
  destroy_stream(self, stream);
}

TEST(a_nic_is_ordered_against_the_gpu) {
  if (!on_double()) return (void)fputs("NOTE: left out, as only the double counts these calls\n", stderr);
  enum { SYNC_MEMOPS = 0x80, BLOCKING_SYNC = 4 };
  node_t *peer = start_pair();
  enter_device();
  DEVICE_CALL(cuCtxSetFlags, BLOCKING_SYNC);
  move_t move = move_between(WEIR_WRITE, new_buffer(peer, KIB), new_region(self, KIB));
  CHECK_EQ(double_count("context_flags"), BLOCKING_SYNC);
  new_segments(self);
  CHECK_EQ(double_count("context_flags"), BLOCKING_SYNC | (on_rdma() ? SYNC_MEMOPS : 0));
  CHECK_MOVES(move);
  CHECK_EQ(genNotifyInEngine(engine, open_peer(self), NOTICE("done")), 0);
  int count;
  notify_msg_t *notices = getNotifsFromEngine(engine, &count);
  CHECK_EQ(count, 1);
  freeNotifsMsgBuf(notices, count);
  CHECK_EQ(double_count("flushes"), on_rdma());
}
