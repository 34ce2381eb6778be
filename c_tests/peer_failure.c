// A peer that is dead, restarted or frozen ends its own work in time, and hurts nobody else.
#include "harness.h"

TEST(dead_before_first_use) {
  node_t *dead = start_pair(), *healthy = start_peer();
  move_t move = new_move(self, dead, WEIR_READ, 1, KIB);
  kill_peer(dead);
  CHECK_FAILS(openSegment(engine, dead->name), -1, dead->name);
  CHECK_FAILS(openSegmentNoCache(engine, dead->name), -1, dead->name);
  CHECK_FAILS(move_sync(move, PATIENCE_MS), WEIR_SYNC_NOT_CONNECTED, dead->name);
  CHECK_FAILS(finish_move(move, move_async(move)), WEIR_ERR_UNREACHABLE, dead->name);
  CHECK_UNTOUCHED(move.local);
  CHECK_WORKS(self, healthy);
}

TEST(dead_after_use) {
  node_t *dead = start_pair(), *healthy = start_peer();
  move_t move = new_move(self, dead, WEIR_WRITE, 1, KIB);
  segment_id_t segment = open_peer(dead);
  CHECK_MOVES(move);
  kill_peer(dead);
  batch_id_t batch = submit_move(move, NULL);
  EVENTUALLY(status_of(batch, 0) == STATUS_FAILED);
  CHECK_SAYS(dead->name);
  CHECK_FAILS(genNotifyInEngine(engine, segment, NOTICE("")), -102, dead->name);
  CHECK_WORKS(self, healthy);
}

static node_t *restart(const node_t *old) {
  node_t *peer = spawn_process();
  start_engine(peer, old->name);
  CHECK(!strcmp(peer->name, old->name));
  return peer;
}

TEST_BOTH_WAYS(killed_in_mid_transfer_then_restarted) {
  node_t *old = start_pair();
  segment_id_t segment = open_peer(old);
  move_t move = new_large_move(self, old, op);
  batch_id_t batch = start_endless(move);
  kill_peer(old);
  CHECK_FAILS(finish_move(move, batch), WEIR_ERR_PEER_LOST, old->name);

  node_t *peer = restart(old);
  move = new_move(self, peer, op, 8, 4 * KIB);
  CHECK_EQ(open_peer(peer), segment);
  CHECK_EQ(finish_move(move, submit_move(move, NULL)), 0);
  CHECK_ARRIVED(move);
}

static void leave_a_child_here(void *unused) {
  (void)unused;
  pid_t child = fork();
  CHECK(child >= 0);
  // The harness ends it with the case.
  while (child == 0) pause();
}

// As a server's forked workers do, when only the server is killed.
TEST(killed_peer_that_leaves_a_forked_child) {
  node_t *old = start_pair();
  move_t move = new_large_move(self, old, WEIR_READ);
  batch_id_t batch = start_endless(move);
  run_in(old, leave_a_child_here, NULL, 0);
  kill_peer(old);
  CHECK_FAILS(finish_move(move, batch), WEIR_ERR_PEER_LOST, old->name);
  CHECK_WORKS(self, restart(old));
}

// The new engine has the old one's name and the same memory at the same address.
TEST_BOTH_WAYS(work_for_the_old_engine_never_reaches_the_new) {
  node_t *initiator = start_pair(), before = *self;
  move_t move = new_large_move(initiator, self, op);
  batch_id_t batch = start_endless(move);
  // So that the initiator never finds the port closed.
  freeze(initiator);
  destroy_engine(self);
  repaint(&move.remote);
  start_engine(self, before.name);
  CHECK(!strcmp(self->name, before.name));
  register_buffer(move.remote, true);
  thaw(initiator);

  CHECK_EQ(finish_move(move, batch), WEIR_ERR_PEER_LOST);
  CHECK_CANARY(move, move.remote);
  CHECK_MOVES(move);
}

TEST(initiator_killed_in_mid_transfer) {
  node_t *doomed = start_pair(), *healthy = start_peer();
  move_t read = new_large_move(doomed, self, WEIR_READ), write = new_large_move(doomed, self, WEIR_WRITE);
  start_endless(read);
  start_endless(write);
  kill_peer(doomed);
  unregister_buffer(read.remote);
  unregister_buffer(write.remote);
  CHECK_WORKS(healthy, self);
}

TEST_BOTH_WAYS(frozen_past_transfer_syncs_timeout) {
  node_t *peer = start_pair();
  move_t move = new_stuck_move(peer, op);
  CHECK_TAKES(300, 300 + PROMPT_MS, CHECK_FAILS(move_sync(move, 300), WEIR_SYNC_TIMEOUT, peer->name));
  CHECK_EQ(counter(self, "descriptors.waiting"), 0);
  repaint(&move.local);
  thaw(peer);
  CHECK_WORKS(self, peer);
  CHECK_CANARY(move, move.local);
  CHECK_MOVES(move);
}

// One second would be too little for the emulated guest to connect in when the machine is busy.
#define NO_PROGRESS_MS BY_LINK(1000, 2000)

static node_t *start_impatient_pair(void) {
  setenv("MC_TRANSFER_TIMEOUT", BY_LINK("1", "2"), 1);
  return start_pair();
}

#define CHECK_TIMES_OUT(call, code) \
  CHECK_TAKES(NO_PROGRESS_MS, NO_PROGRESS_MS + 2 * PROMPT_MS, CHECK_FAILS(call, code, "MC_TRANSFER_TIMEOUT"))

TEST_BOTH_WAYS(frozen_past_mc_transfer_timeout) {
  node_t *peer = start_impatient_pair();
  move_t move = new_stuck_move(peer, op);
  CHECK_TIMES_OUT(finish_move(move, submit_move(move, NULL)), WEIR_ERR_TIMEOUT);
  repaint(&move.local);
  thaw(peer);
  CHECK_WORKS(self, peer);
  CHECK_CANARY(move, move.local);
}

TEST(open_and_notify_end_too) {
  node_t *opened = start_impatient_pair(), *unopened = start_peer();
  segment_id_t segment = open_peer(opened);
  freeze(opened);
  freeze(unopened);
  CHECK_TIMES_OUT(genNotifyInEngine(engine, segment, NOTICE("")), -102);
  CHECK_TIMES_OUT(openSegment(engine, unopened->name), -1);
  thaw(opened);
  thaw(unopened);
  CHECK_WORKS(self, opened);
  CHECK_WORKS(self, unopened);
}

TEST(transfer_sync_outlasts_mc_transfer_timeout) {
  move_t move = new_stuck_move(start_impatient_pair(), WEIR_READ);
  int32_t timeout_ms = NO_PROGRESS_MS + 700;
  CHECK_TAKES(timeout_ms, timeout_ms + PROMPT_MS, CHECK_EQ(move_sync(move, timeout_ms), WEIR_SYNC_TIMEOUT));
}

TEST(progress_keeps_a_long_batch_alive) {
  move_t move = new_large_move(self, start_impatient_pair(), WEIR_READ);
  // Batches take turns, so together they last far longer than the wait.
  batch_id_t batches[8];
  for (size_t i = 0; i < COUNT(batches); i++) batches[i] = start_endless(move);
  CHECK_EQ(weir_wait(engine, batches[0], NO_PROGRESS_MS * 3 / 2), WEIR_ERR_STILL_RUNNING);
  CHECK_EQ(counter(self, "descriptors.failed"), 0);
}

// More peers than one turn serves, so that some answers are still unread at the first look at the time.
TEST_ON_STREAMS(own_freeze_is_not_blamed_on_peers) {
  // They are also more than can have a GPU ring.
  allow_staging();
  node_t *initiator = start_impatient_pair(), *targets[20];
  move_t moves[COUNT(targets)];
  batch_id_t batches[COUNT(targets)];
  for (size_t i = 0; i < COUNT(targets); i++) {
    moves[i] = new_move(initiator, targets[i] = start_peer(), WEIR_READ, 8, 4 * KIB);
    CHECK_MOVES(moves[i]);
    repaint(&moves[i].local);
    freeze(targets[i]);
  }
  for (size_t i = 0; i < COUNT(targets); i++) batches[i] = move_async(moves[i]);
  freeze(initiator);
  for (size_t i = 0; i < COUNT(targets); i++) thaw(targets[i]);
  sleep_ms(NO_PROGRESS_MS + 200);
  thaw(initiator);
  for (size_t i = 0; i < COUNT(targets); i++) {
    CHECK_EQ(finish_move(moves[i], batches[i]), 0);
    CHECK_ARRIVED(moves[i]);
  }
}

TEST_BOTH_WAYS(healthy_peer_beside_a_frozen_one) {
  setenv("WEIR_CQ_DEPTH", "16", 1);
  node_t *frozen = start_pair(), *healthy = start_peer();
  move_t hog = new_large_move(self, frozen, op);
  batch_id_t batch = start_endless(hog);
  freeze_and_settle(frozen);
  CHECK_MOVES(new_move(self, healthy, op, 1000, KIB));
  CHECK_WORKS(healthy, self);
  CHECK_EQ(weir_wait(engine, batch, 0), WEIR_ERR_STILL_RUNNING);

  thaw(frozen);
  uint64_t before = carried(self, op);
  EVENTUALLY(carried(self, op) > before);
  CHECK_EQ(counter(self, "descriptors.failed"), 0);
}

TEST(a_killed_caller_is_counted_as_lost_and_one_that_left_is_not) {
  node_t *leaves = start_pair(), *dies = start_peer();
  CHECK_WORKS(leaves, self);
  destroy_engine(leaves);
  EVENTUALLY(counter(self, "stream.connections") == 0);
  CHECK_EQ(counter(self, "callers.lost"), 0);
  CHECK_WORKS(dies, self);
  kill_peer(dies);
  EVENTUALLY(counter(self, "stream.connections") == 0);
  CHECK_EQ(counter(self, "callers.lost"), 1);
}
