// Waiting stops nothing. Cancelling lets go of local memory at once, and spares all other work.
#include <pthread.h>

#include "harness.h"

TEST(wait_that_runs_out_stops_nothing) {
  node_t *peer = start_pair();
  move_t move = new_stuck_move(peer, WEIR_READ);
  batch_id_t batch = move_async(move);
  CHECK_PROMPT(CHECK_FAILS(weir_wait(engine, batch, 0), WEIR_ERR_STILL_RUNNING, "still running"));
  CHECK_TAKES(200, 200 + PROMPT_MS, CHECK_EQ(weir_wait(engine, batch, 200), WEIR_ERR_STILL_RUNNING));
  CHECK_EQ(count_status(batch, blocks_of(move), STATUS_WAITING), blocks_of(move));
  thaw(peer);
  CHECK_EQ(weir_wait(engine, batch, -1), 0);
  CHECK_ARRIVED(move);

  // Final means final.
  CHECK_EQ(weir_cancel(engine, batch), 0);
  CHECK_EQ(count_status(batch, blocks_of(move), STATUS_COMPLETED), blocks_of(move));
  CHECK_EQ(weir_wait(engine, batch, 0), 0);
}

// A thread remembers the batch that it last polled, and what is still on the link keeps that batch alive.
TEST(a_polled_batch_is_known_only_to_its_engine_and_until_it_is_freed) {
  batch_id_t batch = move_async(new_stuck_move(start_pair(), WEIR_READ));
  transfer_engine_t other = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, 0);
  transfer_status_t status;
  CHECK_EQ(status_of(batch, 0), STATUS_WAITING);
  CHECK_FAILS(getTransferStatus(other, batch, 0, &status), 1, "not a batch");
  destroyTransferEngine(other);

  CHECK_EQ(weir_cancel(engine, batch), 0);
  CHECK_EQ(status_of(batch, 0), STATUS_FAILED);
  CHECK_EQ(freeBatchID(engine, batch), 0);
  CHECK_FAILS(getTransferStatus(engine, batch, 0, &status), 1, "not a batch");
}

static void *wait_for_cancel(void *batch) {
  CHECK_EQ(weir_wait(engine, *(batch_id_t *)batch, -1), WEIR_ERR_CANCELLED);
  return NULL;
}

TEST(cancel_wakes_every_waiter) {
  batch_id_t batch = move_async(new_stuck_move(start_pair(), WEIR_WRITE));
  pthread_t threads[3];
  for (size_t i = 0; i < COUNT(threads); i++)
    CHECK_EQ(pthread_create(&threads[i], NULL, wait_for_cancel, &batch), 0);
  CHECK_EQ(weir_wait(engine, batch, 100), WEIR_ERR_STILL_RUNNING);
  CHECK_EQ(weir_cancel(engine, batch), 0);
  for (size_t i = 0; i < COUNT(threads); i++) CHECK_EQ(pthread_join(threads[i], NULL), 0);
}

// The cancel comes later in each round, until it is too late.
TEST(each_task_ends_once_when_a_cancel_races_it) {
  move_t move = new_move(self, start_pair(), WEIR_READ, BY_LINK(1024, 128), KIB);
  CHECK_MOVES(move);
  size_t tasks = blocks_of(move), completed = tasks, failed = 0;
  for (int micros = 0, too_late = 0; too_late < BY_LINK(20, 2); micros += BY_LINK(10, 2000) + micros / 16) {
    batch_id_t batch = move_async(move);
    usleep(micros);
    CHECK_EQ(weir_cancel(engine, batch), 0);
    size_t done = count_status(batch, tasks, STATUS_COMPLETED);
    CHECK_EQ(done + count_status(batch, tasks, STATUS_FAILED), tasks);
    CHECK_EQ(finish_move(move, batch), done == tasks ? 0 : WEIR_ERR_CANCELLED);
    completed += done, failed += tasks - done, too_late += done == tasks;
  }
  EVENTUALLY(counter(self, "stream.credits_in_use") + counter(self, "rdma.credits_in_use") == 0);
  CHECK_EQ(counter(self, "descriptors.completed"), completed);
  CHECK_EQ(counter(self, "descriptors.failed"), failed);
  CHECK_EQ(counter(self, "descriptors.waiting") + counter(self, "batches"), 0);
}

enum scope { BATCH, PEER };
// A buffer that was never registered has no fence but the cancel. A registered one is in the NIC's hands.
enum memory { UNREGISTERED_THEN_UNMAPPED, REGISTERED_WITH_CANARY };
enum peer_state { RUNNING, FROZEN };

static void cancel_in_mid_transfer(weir_op_t op, enum scope scope, enum memory memory,
                                   enum peer_state state) {
  node_t *peer = start_pair();
  move_t move = new_large_move(self, peer, op);
  if (memory == UNREGISTERED_THEN_UNMAPPED) unregister_buffer(move.local);
  move_t innocent = new_move(self, scope == BATCH ? peer : start_peer(), op, BY_LINK(2048, 128), 16 * KIB);
  batch_id_t batch = start_endless(move);
  if (state == FROZEN) freeze_and_settle(peer);
  batch_id_t innocent_batch = move_async(innocent);

  CHECK_PROMPT(
      CHECK_EQ(scope == BATCH ? weir_cancel(engine, batch) : weir_cancel_peer(engine, peer->name), 0));
  memory == UNREGISTERED_THEN_UNMAPPED ? unmap_buffer(move.local) : repaint(&move.local);
  CHECK_EQ(count_status(batch, ENDLESS_TASKS, STATUS_WAITING), 0);
  CHECK_FAILS(finish_move(move, batch), WEIR_ERR_CANCELLED, "cancelled");

  thaw(peer);
  CHECK_EQ(finish_move(innocent, innocent_batch), 0);
  CHECK_ARRIVED(innocent);
  CHECK_WORKS(self, peer);
  if (memory == REGISTERED_WITH_CANARY) CHECK_CANARY(move, move.local);
  CHECK_STREAM_SURVIVED(self);
}

TEST_CUT(batch_then_unmap) { cancel_in_mid_transfer(op, BATCH, UNREGISTERED_THEN_UNMAPPED, RUNNING); }
TEST_CUT(batch_then_unmap_with_peer_frozen) {
  cancel_in_mid_transfer(op, BATCH, UNREGISTERED_THEN_UNMAPPED, FROZEN);
}
TEST_CUT(batch_canary) { cancel_in_mid_transfer(op, BATCH, REGISTERED_WITH_CANARY, RUNNING); }
TEST_CUT(batch_canary_with_peer_frozen) { cancel_in_mid_transfer(op, BATCH, REGISTERED_WITH_CANARY, FROZEN); }
TEST_CUT(peer_canary) { cancel_in_mid_transfer(op, PEER, REGISTERED_WITH_CANARY, RUNNING); }
TEST_CUT(peer_then_unmap_with_peer_frozen) {
  cancel_in_mid_transfer(op, PEER, UNREGISTERED_THEN_UNMAPPED, FROZEN);
}

TEST(cancel_peer_takes_its_tasks_from_every_batch) {
  node_t *cancelled = start_pair(), *spared = start_peer();
  move_t lost = new_stuck_move(cancelled, WEIR_READ), kept = new_stuck_move(spared, WEIR_READ);
  transfer_request_t requests[] = {request_of(lost, 0), request_of(kept, 0)};
  batch_id_t mixed = allocateBatchID(engine, 2), plain = move_async(lost);
  CHECK_EQ(submitTransfer(engine, mixed, requests, 2), 0);

  CHECK_EQ(weir_cancel_peer(engine, cancelled->name), 0);
  CHECK_EQ(weir_wait(engine, plain, 0), WEIR_ERR_CANCELLED);
  CHECK_EQ(status_of(mixed, 0), STATUS_FAILED);
  CHECK_EQ(status_of(mixed, 1), STATUS_WAITING);
  thaw(spared);
  EVENTUALLY(status_of(mixed, 1) == STATUS_COMPLETED);
  CHECK_HOLDS(part_of(kept.local, 0, kept.block), part_of(kept.remote, 0, kept.block));
}
