// What is special about device memory. `run` also takes the other programs' cases through it.
#include <pthread.h>

#include "harness.h"

static void read_calls_here(void *calls) {
  *(long *)calls = on_double() ? double_count("copy_calls") : (long)counter(self, "device.copy_batches");
}

static long copy_calls(node_t *node) {
  long calls = 0;
  RUN_IN(node, read_calls_here, &calls);
  return calls;
}

static buffer_t new_host_region(node_t *owner, size_t size) {
  buffer_t buffer = new_host_buffer(owner, size);
  register_buffer(buffer, true);
  return buffer;
}

// The harness's own copies are made outside the count.
static void check_calls(move_t move) {
  node_t *sides[] = {move.local.owner, move.remote.owner};
  long before[] = {copy_calls(sides[0]), copy_calls(sides[1])};
  CHECK_EQ(move_sync(move, BULK_MS), WEIR_SYNC_SUCCESS);
  int ends = sides[0] == sides[1] ? 2 : 1;
  bool is_on_device[] = {move.local.is_on_device, move.remote.is_on_device};
  // Each further lane may end on a block that is not full.
  size_t calls_max = ends * blocks_of(move) / 64 + atoi(getenv("WEIR_LANES")) - 1;
  for (int i = 0; i < 2; i++) CHECK_WITHIN(copy_calls(sides[i]) - before[i], is_on_device[i], is_on_device[i] * calls_max);
  CHECK_ARRIVED(move);
}

TEST_BOTH_WAYS(one_call_copies_64_descriptors) {
  node_t *peer = start_pair();
  size_t blocks = BY_LINK(4096, 256), sizes[] = {16 * KIB, 4160, 100};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    check_calls(new_move(self, peer, op, blocks, sizes[i]));
    check_calls(new_move(self, self, op, blocks, sizes[i]));
  }
  move_t to_host = move_between(op, new_region(self, blocks * 16 * KIB), new_host_region(peer, blocks * 16 * KIB));
  move_t from_host = move_between(op, new_host_region(self, blocks * 16 * KIB), new_region(peer, blocks * 16 * KIB));
  to_host.block = from_host.block = 16 * KIB;
  check_calls(to_host);
  check_calls(from_host);
}

TEST_BOTH_WAYS(host_and_device_in_one_call) {
  node_t *peer = start_pair();
  // On RDMA, the peer's first device region is found in mid-call.
  CHECK_MOVES(move_between(op, new_host_region(self, KIB), new_host_region(peer, KIB)));
  node_t *targets[] = {peer, self};
  for (size_t t = 0; t < COUNT(targets); t++) {
    size_t size = 300 * KIB + 1;
    move_t moves[12];
    weir_op_desc_t descs[COUNT(moves)];
    for (size_t i = 0; i < COUNT(moves); i++) {
      buffer_t (*locals[])(node_t *, size_t) = {new_host_region, new_region, new_buffer, new_host_buffer};
      buffer_t remote = (i / 4 == 1 ? new_region : new_host_region)(targets[t], size);
      moves[i] = move_between(op, locals[i % 4](self, size), remote);
      descs[i] = desc_of(moves[i], 0);
    }
    CHECK_EQ(TransferSync(engine, targets[t]->name, op, descs, COUNT(descs), BULK_MS), WEIR_SYNC_SUCCESS);
    for (size_t i = 0; i < COUNT(moves); i++) CHECK_ARRIVED(moves[i]);
  }
}

TEST_BOTH_WAYS(descriptors_may_repeat) {
  move_t move = new_move(self, start_pair(), op, 1, 5000);
  weir_op_desc_t descs[] = {desc_of(move, 0), desc_of(move, 0), desc_of(move, 0)};
  CHECK_EQ(TransferSync(engine, move.target, op, descs, COUNT(descs), BULK_MS), WEIR_SYNC_SUCCESS);
  CHECK_ARRIVED(move);
}

TEST(the_runtime_is_believed_over_the_location) {
  node_t *peer = start_pair();
  const char *locations[] = {"*", "", "cpu:0", "cuda:1", "npu:0"};
  for (size_t i = 0; i < 2 * COUNT(locations); i++) {
    buffer_t buffer = (i % 2 ? new_buffer : new_host_buffer)(self, 4 * KIB);
    CHECK_EQ(RegisterLocalMemory(engine, buffer.start, buffer.size, locations[i / 2], true, true), 0);
    uint64_t before = counter(self, "device.read_bytes");
    CHECK_MOVES(move_between(WEIR_READ, new_host_region(peer, buffer.size), buffer));
    CHECK_EQ(counter(self, "device.read_bytes") - before, i % 2 * buffer.size);
  }
  CHECK_FAILS(RegisterLocalMemory(engine, new_buffer(self, KIB).start, (size_t)1 << 40, "*", true, true),
              WEIR_ERR_INVALID, "not on one device");
  CHECK_FAILS(RegisterLocalMemory(engine, (void *)4096, KIB, "cuda:0", true, true), WEIR_ERR_UNSUPPORTED,
              "not host, CUDA or Ascend memory");
}

static void *use_with_no_context(void *argument) {
  move_t *move = argument;
  weir_op_desc_t desc = desc_of(*move, 0);
  CHECK_EQ(TransferSync(engine, move->target, move->op, &desc, 1, BULK_MS), WEIR_SYNC_SUCCESS);
  CHECK_EQ(RegisterLocalMemory(engine, move->local.start, move->local.size, "*", true, true), 0);
  CHECK_EQ(TransferSync(engine, move->target, move->op, &desc, 1, BULK_MS), WEIR_SYNC_SUCCESS);
  if (on_cuda()) {
    void *context = &context;
    DEVICE_CALL(cuCtxGetCurrent, &context);
    CHECK(context == NULL);
  }
  return NULL;
}

TEST_BOTH_WAYS(a_thread_needs_no_context) {
  node_t *peer = start_pair();
  move_t move = move_between(op, new_buffer(self, MIB), new_host_region(peer, MIB));
  pthread_t thread;
  CHECK_EQ(pthread_create(&thread, NULL, use_with_no_context, &move), 0);
  CHECK_EQ(pthread_join(thread, NULL), 0);
  CHECK_ARRIVED(move);
}

static void expect_refusal_here(void *unused) {
  (void)unused;
  expected_refusals++;
}

TEST(a_buffer_that_is_too_short_fails_its_call) {
  node_t *peer = start_pair();
  buffer_t remote = new_host_region(peer, 64 * KIB);
  move_t move = move_between(WEIR_WRITE, part_of(new_buffer(self, 2 * MIB), 2 * MIB - KIB, remote.size), remote);
  if (!on_cuda()) expected_refusals++;
  CHECK_FAILS(move_sync(move, BULK_MS), WEIR_SYNC_FAILED, on_cuda() ? "check the length" : "Memcpy");
  CHECK_UNTOUCHED(remote);
  CHECK_WORKS(self, peer);
}

TEST_BOTH_WAYS(memory_freed_while_registered_fails_its_call_alone) {
  node_t *peer = start_pair();
  for (int side = 0; side < 2; side++) {
    move_t move = new_move(self, peer, op, 2, 4 * KIB), innocent = new_move(self, peer, op, 256, 4 * KIB);
    buffer_t freed = side ? move.remote : move.local;
    unmap_buffer(freed);
    if (!on_cuda()) run_in(freed.owner, expect_refusal_here, NULL, 0);
    batch_id_t batch = move_async(innocent);
    CHECK_FAILS(move_sync(move, BULK_MS), WEIR_SYNC_FAILED, side ? "its own memory" : "a device copy failed");
    CHECK_EQ(finish_move(innocent, batch), 0);
    CHECK_ARRIVED(innocent);
    CHECK_EQ(counter(freed.owner, "device.copy_failures"), 1);
    unregister_buffer(freed);
    CHECK_WORKS(self, peer);
  }
}

// Everyone reads and writes everyone at once, which is how engines could wait for each other's blocks.
static void check_bound(const char *mib, size_t bytes) {
  if (mib) setenv("WEIR_STAGING_MIB", mib, 1);
  node_t *nodes[] = {start_pair(), start_peer(), self};
  move_t moves[2 * COUNT(nodes) * COUNT(nodes)];
  batch_id_t batches[COUNT(moves)];
  for (size_t i = 0; i < COUNT(moves); i++)
    moves[i] = new_move(nodes[i / 2 % 3], nodes[i / 6], i % 2, BY_LINK(512, 96), 16 * KIB);
  for (size_t i = 0; i < COUNT(moves); i++) batches[i] = move_async(moves[i]);
  for (size_t i = 0; i < COUNT(moves); i++) CHECK_EQ(finish_move(moves[i], batches[i]), 0);
  for (size_t i = 0; i < COUNT(moves); i++) CHECK_ARRIVED(moves[i]);
  for (size_t i = 0; i < COUNT(nodes); i++) {
    CHECK_WITHIN(counter(nodes[i], "staging.bytes"), 2 * MIB, bytes);
    EVENTUALLY(counter(nodes[i], "staging.credits_in_use") == 0);
  }
  // The rest is the kernel's lists.
  if (on_double() && on_cuda())
    CHECK_WITHIN(double_count("pinned_bytes") - counter(self, "staging.bytes"), 0, 1152 * KIB);
}

TEST(staging_stays_within_64_mib) { check_bound(NULL, 64 * MIB); }
TEST(the_least_staging_is_enough) { check_bound("2", 2 * MIB); }

TEST(a_frozen_peer_gives_its_blocks_up) {
  setenv("WEIR_STAGING_MIB", "2", 1);
  node_t *frozen = start_pair(), *healthy = start_peer();
  move_t stuck = new_move(self, frozen, WEIR_WRITE, 1, BY_LINK(32 * MIB, 4 * MIB));
  CHECK_WORKS(self, frozen);
  freeze(frozen);
  batch_id_t batch = move_async(stuck);
  // A write that runs before the frozen peer's pipe is full shows nothing.
  while (counter(self, "staging.evictions") == 0) CHECK_WORKS(self, healthy);
  thaw(frozen);
  CHECK_EQ(finish_move(stuck, batch), 0);
  CHECK_ARRIVED(stuck);
}

// On RDMA the first makes the stream connect again, and the others only move work over to it.
TEST(new_regions_lose_no_notice_and_repeat_no_work) {
  node_t *peer = start_pair();
  move_t host = move_between(WEIR_WRITE, new_host_region(self, KIB), new_host_region(peer, KIB));
  for (int round = 0; round < 4; round++) {
    move_t move = new_move(self, peer, WEIR_WRITE, 1, KIB);
    batch_id_t batches[40];
    for (size_t i = 0; i < COUNT(batches); i++) batches[i] = submit_move(i == 20 ? move : host, "done");
    for (size_t i = 0; i < COUNT(batches); i++) CHECK_EQ(finish_move(move, batches[i]), 0);
    CHECK_ARRIVED(move);
  }
  CHECK_EQ(counter(peer, "notices.received"), 160);
  CHECK_EQ(counter(peer, "device.written_bytes"), 4 * KIB);
}
