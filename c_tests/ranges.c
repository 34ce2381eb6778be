// The shapes of memory that a transfer may have.
#include "harness.h"

TEST_BOTH_WAYS(odd_sizes_change_no_neighbour) {
  node_t *peer = start_pair();
  size_t sizes[] = {1, 7, 4095, 4097, 256 * KIB + 1, 512 * KIB - 1, MIB + 1, BY_LINK(20 * MIB, 2 * MIB) + 3};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    move_t whole = new_move(self, peer, op, 1, sizes[i] + 16);
    move_t move = move_between(op, part_of(whole.local, 3, sizes[i]), part_of(whole.remote, 5, sizes[i]));
    CHECK_MOVES(move);
    buffer_t around = *destination_of(&whole);
    size_t before = destination_of(&move)->start - around.start;
    CHECK_UNTOUCHED(part_of(around, 0, before));
    CHECK_UNTOUCHED(part_of(around, before + sizes[i], 16 - before));
    CHECK_UNTOUCHED(*source_of(&whole));
  }
}

TEST(nothing_to_move_succeeds) {
  move_t move = new_move(self, start_pair(), WEIR_READ, 1, KIB);
  weir_op_desc_t empty = desc_of(move, 0);
  empty.len = 0;
  CHECK_EQ(TransferSync(engine, move.target, WEIR_READ, NULL, 0, PATIENCE_MS), WEIR_SYNC_SUCCESS);
  CHECK_EQ(TransferSync(engine, move.target, WEIR_READ, &empty, 1, PATIENCE_MS), WEIR_SYNC_SUCCESS);
  CHECK_UNTOUCHED(move.local);
}

TEST_BOTH_WAYS(unregistered_local_buffers) {
  // For the buffer on the stack.
  allow_staging();
  node_t *peer = start_pair();
  size_t size = 6 * MIB, blocks[] = {size, 3 * KIB};
  for (size_t i = 0; i < COUNT(blocks); i++) {
    move_t move = move_between(op, new_buffer(self, size), new_region(peer, size));
    move.block = blocks[i];
    CHECK_MOVES(move);
    unmap_buffer(move.local);
  }
  CHECK_EQ(counter(self, "rdma.bounced_bytes"), on_rdma() && !on_device() ? 2 * size : 0);

  char stack[100];
  buffer_t on_stack = {.owner = self, .start = stack, .size = sizeof stack};
  repaint(&on_stack);
  move_t move = move_between(op, on_stack, new_region(peer, sizeof stack));
  CHECK_EQ(finish_move(move, submit_move(move, NULL)), 0);
  CHECK_ARRIVED(move);
  CHECK_EQ(counter(self, "regions"), 0);
}

static buffer_t new_adjacent_regions(node_t *owner, size_t size, size_t piece) {
  buffer_t whole = new_buffer(owner, size);
  for (size_t at = 0; at < size; at += piece) {
    register_buffer(part_of(whole, at, size - at < piece ? size - at : piece), true);
  }
  return whole;
}

TEST_BOTH_WAYS(across_adjacent_regions) {
  node_t *peer = start_pair();
  // The seams differ between the sides, and fall inside pages.
  size_t pieces[][2] = {{MIB, 300001}, {300001, MIB}, {70001, 50003}};
  for (size_t i = 0; i < COUNT(pieces); i++) {
    buffer_t local = new_adjacent_regions(self, MIB, pieces[i][0]);
    CHECK_MOVES(move_between(op, local, new_adjacent_regions(peer, MIB, pieces[i][1])));
  }
  CHECK_EQ(carried(self, op), COUNT(pieces) * MIB);
  CHECK_EQ(counter(self, "rdma.bounced_bytes"), 0);
}

TEST_BOTH_WAYS(local_copy_by_name_and_by_segment) {
  start_engine(self, "127.0.0.1");
  move_t by_name = new_move(self, self, op, 300, 5000), by_segment = new_move(self, self, op, 1, 3 * MIB);
  CHECK_MOVES(by_name);
  CHECK_EQ(finish_move(by_segment, submit_move(by_segment, NULL)), 0);
  CHECK_ARRIVED(by_segment);
  CHECK_EQ(carried(self, op) + counter(self, "stream.connections"), 0);
}

TEST_BOTH_WAYS(overlapping_local_copy_is_a_memmove) {
  start_engine(self, "127.0.0.1");
  size_t size = 3 * MIB + 5, shifts[] = {0, 1, 4096, MIB + 1};
  buffer_t region = new_region(self, size + 2 * MIB);
  for (size_t i = 0; i < 2 * COUNT(shifts); i++) {
    repaint(&region);
    buffer_t ends[] = {part_of(region, 0, size), part_of(region, shifts[i / 2], size)};
    CHECK_MOVES(move_between(op, ends[i % 2], ends[1 - i % 2]));
  }
}

// The first and the last copy are plain ones, and the one between them overlaps itself.
TEST_ON_STREAMS(local_copies_of_host_memory_keep_their_order) {
  // A later copy changes the bytes of an earlier one, which a check would report.
  CHECK_EQ(unsetenv("WEIR_VERIFY"), 0);
  start_engine(self, "127.0.0.1");
  buffer_t region = new_host_buffer(self, 4 * KIB);
  register_buffer(region, true);
  uintptr_t start = (uintptr_t)region.start;
  weir_op_desc_t descs[] = {
      {start, start + KIB, 700}, {start + KIB, start + KIB + 9, 700}, {start + KIB + 9, start + 3 * KIB, 700}};
  CHECK_EQ(TransferSync(engine, self->name, WEIR_WRITE, descs, COUNT(descs), PATIENCE_MS), WEIR_SYNC_SUCCESS);
  CHECK_HOLDS(part_of(region, 3 * KIB, 700), part_of(region, 0, 700));
}

TEST_ON_STREAMS(local_copies_go_round_many_regions) {
  enum { PART = 700, REGIONS = 300 };
  start_engine(self, "127.0.0.1");
  buffer_t locals[] = {new_adjacent_regions(self, REGIONS * PART, PART), new_buffer(self, REGIONS * PART)};
  for (size_t i = 0; i < 2 * COUNT(locals); i++) {
    move_t move = move_between(i % 2 ? WEIR_READ : WEIR_WRITE, locals[i / 2],
                               new_adjacent_regions(self, REGIONS * PART, PART));
    // Some blocks lie in one region, and some in two.
    move.block = 300;
    CHECK_MOVES(move);
  }
}
