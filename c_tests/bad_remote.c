// A remote range that the target has not opened is accepted by submit, fails, and changes no byte.
#include "harness.h"

// Each face must refuse it, and the sound descriptors on either side of it must arrive.
static void check_is_refused(node_t *target, weir_op_t op, uintptr_t remote, size_t length) {
  move_t sound = new_move(self, target, op, 2, 4 * KIB);
  buffer_t local = new_region(self, length);

  weir_op_desc_t descs[] = {desc_of(sound, 0), {(uintptr_t)local.start, remote, length}, desc_of(sound, 1)};
  CHECK_FAILS(TransferSync(engine, target->name, op, descs, 3, BULK_MS), WEIR_SYNC_PARAM_INVALID,
              "remote range");
  CHECK_ARRIVED(sound);

  transfer_request_t request = {op, local.start, open_peer(target), remote, length};
  batch_id_t batch = allocateBatchID(engine, 1);
  CHECK_EQ(submitTransfer(engine, batch, &request, 1), 0);
  CHECK_FAILS(weir_wait(engine, batch, PATIENCE_MS), WEIR_ERR_REFUSED, "remote range");
  CHECK_FAILS(status_of(batch, 0), STATUS_FAILED, "remote range");
  CHECK_EQ(freeBatchID(engine, batch), 0);
  CHECK_UNTOUCHED(local);
}

static void check_bounds(node_t *target, weir_op_t op) {
  // Several slices long, so that a check of each slice alone would let the first ones through.
  const size_t size = MIB + 100, margin = 4 * KIB;
  // Mapped all round, so that only Weir stands in the way: margin, region, one byte, region, margin.
  buffer_t arena = new_buffer(target, 2 * margin + 2 * size + 1);
  buffer_t first = part_of(arena, margin, size), second = part_of(arena, margin + size + 1, size);
  register_buffer(first, true);
  register_buffer(second, true);
  uintptr_t start = (uintptr_t)first.start;

  check_is_refused(target, op, start - margin, margin);
  check_is_refused(target, op, start - 1, size);
  check_is_refused(target, op, start + size, 1);
  check_is_refused(target, op, start, size + 1);
  check_is_refused(target, op, start, 2 * size + 1);
  check_is_refused(target, op, (uintptr_t)second.start + 1, size);
  check_is_refused(target, op, 0, 16);
  check_is_refused(target, op, 8, 16);
  check_is_refused(target, op, UINTPTR_MAX - 16, 16);
  check_is_refused(target, op, UINTPTR_MAX - 7, 16);
  CHECK_UNTOUCHED(arena);
  CHECK_MOVES(move_between(op, new_region(self, size), first));
}

TEST_BOTH_WAYS(out_of_range) { check_bounds(start_pair(), op); }

TEST_BOTH_WAYS(out_of_range_in_own_engine) {
  start_engine(self, "127.0.0.1");
  check_bounds(self, op);
}

TEST_BOTH_WAYS(not_remote_accessible) {
  node_t *peer = start_pair();
  buffer_t arena = new_buffer(peer, 2 * MIB), open = part_of(arena, 0, MIB),
           closed = part_of(arena, MIB, MIB);
  register_buffer(open, true);
  register_buffer(closed, false);

  check_is_refused(peer, op, (uintptr_t)closed.start, 4 * KIB);
  CHECK_SAYS("remote_accessible");
  check_is_refused(peer, op, (uintptr_t)open.start, MIB + 1);
  CHECK_UNTOUCHED(arena);
  // Its owner can still use it.
  CHECK_MOVES(move_between(op, closed, new_region(self, MIB)));
}
