// What is special about the GPU ring. `run` also takes the other programs' cases through it.
#include <pthread.h>

#include "streams.h"

#define PAGE (16 * KIB)

static uint64_t ring_bytes(node_t *node) {
  return counter(node, "gpu_ring.read_bytes") + counter(node, "gpu_ring.written_bytes");
}

// Both sides move so many of its bytes through a ring.
static void check_ring_takes(move_t move, size_t bytes) {
  node_t *sides[] = {move.local.owner, move.remote.owner};
  uint64_t before[] = {ring_bytes(sides[0]), ring_bytes(sides[1])};
  CHECK_MOVES(move);
  for (int i = 0; i < 2; i++) CHECK_EQ(ring_bytes(sides[i]) - before[i], bytes);
}

static void check_through_ring(move_t move) { check_ring_takes(move, move.local.size); }

static node_t *start_peer_with(const char *variable, const char *value) {
  const char *old = getenv(variable);
  setenv(variable, value, 1);
  node_t *peer = start_peer();
  old ? setenv(variable, old, 1) : unsetenv(variable);
  return peer;
}

TEST_BOTH_WAYS(one_copy_moves_512_pages) {
  node_t *peer = start_pair();
  check_through_ring(new_move(self, peer, op, 2048, PAGE));
  CHECK_WITHIN(counter(self, "device.copy_batches"), 1, 4);
  CHECK_WITHIN(counter(peer, "device.copy_batches"), 1, 4);
  check_through_ring(new_move(self, peer, op, 3000, 577));
}

TEST_BOTH_WAYS(expandable_segments) {
  node_t *peer = start_pair();
  move_t move = move_between(op, new_segments(self), new_segments(peer));
  // Some blocks lie in two allocations.
  move.block = 48 * KIB;
  check_through_ring(move);
}

TEST(each_process_numbers_the_gpus_its_own_way) {
  start_engine(self, "127.0.0.1");
  int gpus;
  DEVICE_CALL(cuDeviceGetCount, &gpus);
  if (gpus < 2) fprintf(stderr, "NOTE: there is one GPU, so both processes use it\n");
  const char *lists[] = {gpus < 2 ? "0" : "1,0", gpus < 2 ? "0" : "1"};
  for (size_t i = 0; i < COUNT(lists); i++) {
    node_t *peer = start_peer_with("CUDA_VISIBLE_DEVICES", lists[i]);
    check_through_ring(new_move(self, peer, WEIR_READ, 64, PAGE));
    check_through_ring(new_move(peer, self, WEIR_WRITE, 64, PAGE));
  }
}

TEST_BOTH_WAYS(host_memory_at_either_end_is_staged) {
  allow_staging();
  node_t *peer = start_pair();
  buffer_t hosts[] = {new_host_buffer(self, 9 * MIB), new_host_buffer(peer, 9 * MIB)};
  for (int i = 0; i < 2; i++) register_buffer(hosts[i], true);
  // Each block is cut again when it leaves its slot, because a staging block is smaller.
  move_t on_gpus = new_move(self, peer, op, 3, 3 * MIB);
  check_ring_takes(move_between(op, on_gpus.local, hosts[1]), 0);
  check_ring_takes(move_between(op, hosts[0], on_gpus.remote), 0);
  CHECK_EQ(counter(self, "gpu_ring.bytes"), 0);

  // Once there is a ring, only the target can tell that its end is not for it.
  for (int i = 0; i < 2; i++) repaint(i ? &on_gpus.local : &on_gpus.remote);
  check_through_ring(on_gpus);
  for (int i = 0; i < 2; i++) repaint(i ? &on_gpus.local : &hosts[1]);
  CHECK_MOVES(move_between(op, on_gpus.local, hosts[1]));
  CHECK_EQ(ring_bytes(peer), on_gpus.local.size);
}

// The thawed target fills the read's slot after the write has been put into one.
TEST(a_cancelled_read_keeps_its_slot) {
  node_t *peer = start_pair();
  move_t write = new_move(self, peer, WEIR_WRITE, 8, 64 * KIB), read = new_stuck_move(peer, WEIR_READ);
  batch_id_t batch = move_async(read);
  EVENTUALLY(counter(self, "stream.credits_in_use") > 0);
  CHECK_EQ(weir_cancel(engine, batch), 0);
  uint64_t before = ring_bytes(self);
  batch = move_async(write);
  EVENTUALLY(ring_bytes(self) > before);
  thaw(peer);
  CHECK_EQ(finish_move(write, batch), 0);
  CHECK_ARRIVED(write);
  CHECK_UNTOUCHED(read.local);
}

static void *end_kernel_soon(void *kernel) {
  sleep_ms(WHILE_MS);
  end_kernel(*(kernel_t *)kernel);
  return NULL;
}

// As initiator and as target, into the ring and out of it. A kernel in a shared hardware queue holds each copy up.
TEST_ON_DOUBLE(unregister_waits_for_a_copy_that_has_begun) {
  node_t *peer = start_pair();
  CHECK_WORKS(self, peer);
  CHECK_WORKS(peer, self);
  void *stream = new_stream(self, false);
  ((void (*)(int))device_function("cudaDoubleShareQueues"))(1);
  for (int way = 0; way < 4; way++) {
    bool is_initiator = way < 2;
    move_t move = new_move(is_initiator ? self : peer, is_initiator ? peer : self, way % 2, 8, PAGE);
    uint64_t before = counter(self, "device.copy_batches");
    kernel_t kernel = start_kernel(self, stream);
    batch_id_t batch = move_async(move);
    EVENTUALLY(counter(self, "device.copy_batches") > before);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, end_kernel_soon, &kernel), 0);
    unregister_buffer(is_initiator ? move.local : move.remote);
    CHECK_EQ(__atomic_load_n(kernel.word, __ATOMIC_SEQ_CST), 1);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    finish_move(move, batch);
  }
  destroy_stream(self, stream);
}

// Unpinning may wait for a stream that waits for the transfer.
TEST_ON_DOUBLE(the_trial_keeps_its_pinned_memory) {
  move_t move = new_move(self, start_pair(), WEIR_WRITE, 8, PAGE);
  long before = double_count("pinned_bytes");
  check_through_ring(move);
  CHECK(double_count("pinned_bytes") - before >= (long)MIB);
}

// The slot still holds the first transfer's bytes, at the place of the refused descriptor too.
TEST_BOTH_WAYS(a_refused_descriptor_moves_no_other) {
  node_t *peer = start_pair();
  check_through_ring(new_move(self, peer, op, 4, PAGE));
  move_t moves[] = {new_move(self, peer, op, 1, 5000), new_move(self, peer, op, 1, 7000),
                    new_move(self, peer, op, 1, 9000)};
  unregister_buffer(moves[1].remote);
  transfer_request_t requests[] = {request_of(moves[0], 0), request_of(moves[1], 0), request_of(moves[2], 0)};
  batch_id_t batch = allocateBatchID(engine, 3);
  CHECK_EQ(submitTransfer(engine, batch, requests, 3), 0);
  EVENTUALLY(count_status(batch, 3, STATUS_WAITING) == 0);
  CHECK_EQ(status_of(batch, 1), STATUS_FAILED);
  CHECK_UNTOUCHED(*destination_of(&moves[1]));
  CHECK_ARRIVED(moves[0]);
  CHECK_ARRIVED(moves[2]);
}

static void check_nothing_is_mapped_here(void *unused) {
  (void)unused;
  EVENTUALLY(counter(self, "gpu_ring.bytes") == 0);
  if (on_double()) EVENTUALLY(double_count("handles") + double_count("reserved_bytes") == 0);
}

static void check_falls_back(node_t *initiator, node_t *target) {
  for (int op = 0; op < 2; op++) check_ring_takes(new_move(initiator, target, op, 8, PAGE), 0);
  run_in(initiator, check_nothing_is_mapped_here, NULL, 0);
  run_in(target, check_nothing_is_mapped_here, NULL, 0);
}

// Such a target treats the offer as the last release does.
TEST(off_on_either_side) {
  allow_staging();
  start_engine(self, "127.0.0.1");
  node_t *peer = start_peer_with("WEIR_GPU_RING", "off");
  check_falls_back(self, peer);
  check_falls_back(peer, self);
}

TEST_ON_DOUBLE(any_step_may_fail_on_either_side) {
  allow_staging();
  start_engine(self, "127.0.0.1");
  struct {
    const char *fault;
    bool stops_initiator, stops_target;
  } steps[] = {{"cuDeviceGetAttribute", 1, 1}, {"cuMemCreate", 1, 1}, {"cuMemAddressReserve", 1, 1},
               {"cuMemMap", 1, 1}, {"cuMemSetAccess", 1, 1}, {"cuMemExportToShareableHandle", 1, 0},
               {"cuMemImportFromShareableHandle", 0, 1}, {"private", 0, 1}};
  for (size_t i = 0; i < COUNT(steps); i++) {
    node_t *peer = start_peer_with("CUDA_DOUBLE_SHARING", steps[i].fault);
    if (steps[i].stops_initiator) check_falls_back(peer, self);
    if (steps[i].stops_target) check_falls_back(self, peer);
    stop_peer(peer);
  }
}

// Whichever way the timing goes, no transfer waits for it, and the change loses no byte.
TEST(by_default_work_goes_on_during_the_trial) {
  allow_staging();
  unsetenv("WEIR_GPU_RING");
  node_t *peer = start_pair();
  move_t move = new_move(self, peer, WEIR_WRITE, 64, PAGE);
  CHECK_MOVES(move);
  CHECK_EQ(counter(self, "device.read_bytes"), MIB);
  int moves = 1;
  for (int64_t end = now_ms() + 500; now_ms() < end && ring_bytes(self) < 4 * MIB; moves++) {
    repaint(&move.local);
    CHECK_MOVES(move);
  }
  CHECK_EQ(counter(peer, "device.written_bytes") + ring_bytes(peer), moves * MIB);
}

static bool has_ring(move_t move) {
  uint64_t before = ring_bytes(self);
  repaint(&move.local);
  CHECK_MOVES(move);
  CHECK_WITHIN(counter(self, "gpu_ring.bytes"), 0, 60 * MIB);
  if (on_double()) CHECK_WITHIN(double_count("reserved_bytes"), 0, 64 * MIB);
  return ring_bytes(self) > before;
}

TEST(six_peers_share_64_mib_and_give_them_back) {
  allow_staging();
  start_engine(self, "127.0.0.1");
  move_t moves[6];
  for (size_t i = 0; i < COUNT(moves); i++) moves[i] = new_move(self, start_peer(), WEIR_WRITE, 8, PAGE);
  for (size_t i = 0; i < 5; i++) CHECK_EQ(has_ring(moves[i]), i < 4);
  size_t served = 0, next = 0;
  EVENTUALLY((served = has_ring(moves[next++ % COUNT(moves)]) ? served + 1 : 0) == COUNT(moves));
  for (size_t i = 0; i < COUNT(moves); i++) (i % 2 ? kill_peer : stop_peer)(moves[i].remote.owner);
  check_nothing_is_mapped_here(NULL);
}

// The memory lives as long as the peer maps it.
TEST(a_frozen_peers_ring_counts_until_it_lets_go) {
  setenv("MC_TRANSFER_TIMEOUT", "1", 1);
  node_t *peer = start_pair();
  move_t move = new_stuck_move(peer, WEIR_READ);
  CHECK_EQ(finish_move(move, move_async(move)), WEIR_ERR_TIMEOUT);
  if (on_double()) EVENTUALLY(double_count("reserved_bytes") == 0);
  sleep_ms(20);
  CHECK_EQ(counter(self, "gpu_ring.bytes"), 32 * MIB);
  thaw(peer);
  check_nothing_is_mapped_here(NULL);
  run_in(peer, check_nothing_is_mapped_here, NULL, 0);
  check_through_ring(move);
}

TEST(a_target_lets_go_of_a_frozen_callers_ring) {
  node_t *caller = start_pair();
  CHECK_WORKS(caller, self);
  freeze(caller);
  CHECK_PROMPT(CHECK_EQ(weir_fence(engine, caller->name), 0));
  check_nothing_is_mapped_here(NULL);
}

TEST(a_peer_that_freezes_before_the_ring_holds_nothing_up) {
  node_t *frozen = start_pair(), *healthy = start_peer();
  move_t move = new_move(self, frozen, WEIR_WRITE, 8, PAGE);
  open_peer(frozen);
  freeze(frozen);
  batch_id_t batch = move_async(move);
  CHECK_WORKS(self, healthy);
  unregister_buffer(move.local);
  CHECK_EQ(finish_move(move, batch), WEIR_ERR_NOT_REGISTERED);
  destroy_engine(self);
}

TEST(large_jobs_keep_to_the_lane_that_has_the_ring) {
  setenv("WEIR_LANES", "4", 1);
  node_t *peer = start_pair();
  CHECK_WORKS(self, peer);
  move_t host = move_between(WEIR_READ, new_host_buffer(self, 16 * MIB), new_host_buffer(peer, 16 * MIB));
  register_buffer(host.remote, true);
  host.block = MIB;
  EVENTUALLY((CHECK_MOVES(host), counter(self, "stream.connections") == 4));
  check_through_ring(new_move(self, peer, WEIR_READ, 2048, PAGE));
}

TEST_BOTH_WAYS(weir_verify_checks_what_it_moved) {
  allow_staging();
  setenv("WEIR_VERIFY", "1", 1);
  check_through_ring(new_move(self, start_pair(), op, 3, 3 * MIB + 1));
  CHECK_EQ(counter(self, "descriptors.verified"), 3);
}

SOAK(an_idle_ring_is_given_back) {
  node_t *peer = start_pair();
  CHECK_WORKS(self, peer);
  sleep_ms(120000);
  check_nothing_is_mapped_here(NULL);
  run_in(peer, check_nothing_is_mapped_here, NULL, 0);
  CHECK_WORKS(self, peer);
}
