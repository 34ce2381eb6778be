// Measures what a frozen peer costs the others, and how long a dead one keeps its work waiting.
#include "harness.h"

#define ROUNDS BY_LINK(9, 5)
#define ROUND_MS BY_LINK(150, 1000)

static int by_value(const void *one, const void *other) {
  return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static void report(const char *what, weir_op_t op, double *values, size_t count, const char *unit) {
  qsort(values, count, sizeof *values, by_value);
  fprintf(stderr, "%s, %s: median %.0f%s, from %.0f to %.0f in %zu rounds\n", what,
          op == WEIR_READ ? "read" : "write", values[count / 2], unit, values[0], values[count - 1], count);
}

static double moves_per_ms(move_t move) {
  int64_t began = now_ms(), moves = 0;
  for (; now_ms() - began < ROUND_MS; moves++) CHECK_EQ(move_sync(move, BULK_MS), WEIR_SYNC_SUCCESS);
  return (double)moves / (now_ms() - began);
}

// The frozen peer holds all the credits that it can, and has `queued` more batches waiting.
static void compare_rates(node_t *healthy, node_t *frozen, weir_op_t op, size_t queued) {
  move_t work = new_move(self, healthy, op, BY_LINK(256, 16), 16 * KIB), hog = new_large_move(self, frozen, op);
  batch_id_t *batches = calloc(queued + 1, sizeof *batches);
  CHECK(batches);
  double shares[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    double before = moves_per_ms(work);
    batches[0] = start_endless(hog);
    // A NIC serves a frozen process, but nobody gives the key of a new region.
    move_t small = new_move(self, frozen, op, 1, KIB);
    freeze_and_settle(frozen);
    if (on_rdma()) CHECK_EQ(weir_cancel(engine, batches[0]), 0);
    for (size_t i = 1; i <= queued; i++) batches[i] = move_async(small);
    double beside = moves_per_ms(work);
    CHECK_EQ(weir_wait(engine, batches[queued], 0), WEIR_ERR_STILL_RUNNING);
    CHECK_EQ(weir_cancel_peer(engine, frozen->name), 0);
    for (size_t i = 0; i <= queued; i++) CHECK_EQ(freeBatchID(engine, batches[i]), 0);
    thaw(frozen);
    CHECK_MOVES(small);
    shares[round] = 200 * beside / (before + moves_per_ms(work));
  }
  char what[80];
  snprintf(what, sizeof what, "rate beside a frozen peer with %zu batches queued", queued);
  report(what, op, shares, ROUNDS, "%");
  free(batches);
}

SOAK(rate_beside_a_frozen_peer) {
  node_t *healthy = start_pair(), *frozen = start_peer();
  for (weir_op_t op = WEIR_READ; op <= WEIR_WRITE; op++) compare_rates(healthy, frozen, op, 1);
}

SOAK(long_queue_for_a_frozen_peer) {
  setenv("MC_TRANSFER_TIMEOUT", "600", 1);
  node_t *healthy = start_pair();
  compare_rates(healthy, start_peer(), WEIR_READ, BY_LINK(30000, 1000));
}

SOAK(time_to_fail_after_a_kill) {
  start_engine(self, "127.0.0.1");
  for (weir_op_t op = WEIR_READ; op <= WEIR_WRITE; op++) {
    double waits[7];
    for (size_t round = 0; round < COUNT(waits); round++) {
      node_t *peer = start_peer();
      move_t move = new_large_move(self, peer, op);
      batch_id_t batch = start_endless(move);
      int64_t began = now_ms();
      CHECK_EQ(kill(peer->pid, SIGKILL), 0);
      CHECK_EQ(finish_move(move, batch), WEIR_ERR_PEER_LOST);
      waits[round] = now_ms() - began;
      kill_peer(peer);
    }
    report("from SIGKILL to failure", op, waits, COUNT(waits), " ms");
  }
}

SOAK(time_to_fail_after_a_freeze) {
  setenv("MC_TRANSFER_TIMEOUT", "2", 1);
  node_t *peer = start_pair();
  for (weir_op_t op = WEIR_READ; op <= WEIR_WRITE; op++) {
    double waits[3];
    for (size_t round = 0; round < COUNT(waits); round++) {
      move_t move = new_stuck_move(peer, op);
      int64_t began = now_ms();
      CHECK_EQ(finish_move(move, move_async(move)), WEIR_ERR_TIMEOUT);
      waits[round] = now_ms() - began;
      thaw(peer);
    }
    report("from submit to failure, with a deadline of 2 s", op, waits, COUNT(waits), " ms");
  }
}
