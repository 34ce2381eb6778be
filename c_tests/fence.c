// After weir_fence, no write that the peer submitted earlier lands, and the peer's help is not needed.
#include "harness.h"

static void check_fenced_here(void *argument) {
  CHECK_FAILS(weir_wait(engine, *(batch_id_t *)argument, PATIENCE_MS), WEIR_ERR_PEER_LOST, "fenced");
}

static void open_here(void *name) { CHECK(openSegment(engine, name) > 0); }

// The owner reuses the pages, the frozen writer wakes, and none of its bytes get there.
static void check_write_is_stopped(move_t move, batch_id_t batch) {
  repaint(&move.remote);
  thaw(move.local.owner);
  RUN_IN(move.local.owner, check_fenced_here, &batch);
  CHECK_UNTOUCHED(move.remote);
}

static void check_fence_by(node_t *writer, const char *name) {
  move_t move = new_large_move(writer, self, WEIR_WRITE);
  batch_id_t batch = start_endless(move);
  freeze(writer);
  CHECK_PROMPT(CHECK_EQ(weir_fence(engine, name), 0));
  check_write_is_stopped(move, batch);
  CHECK_MOVES(move);
}

TEST(stops_a_frozen_writer_each_time) {
  node_t *writer = start_pair();
  check_fence_by(writer, writer->name);
  // With a stream the other way, the peer's queue pairs outlast its own stream.
  open_peer(writer);
  check_fence_by(writer, writer->name);
}

// The owner has dialled, so the writer has queue pairs from before the fence, but has never sent on them.
TEST(the_first_transfer_after_it_moves) {
  node_t *writer = start_pair();
  CHECK_WORKS(self, writer);
  CHECK_EQ(weir_fence(engine, writer->name), 0);
  RUN_IN(writer, open_here, &self->name);
  CHECK_WORKS(writer, self);
}

TEST(spares_reads_other_peers_and_its_own_work) {
  node_t *fenced = start_pair(), *other = start_peer();
  move_t moves[] = {new_large_move(fenced, self, WEIR_READ), new_large_move(other, self, WEIR_WRITE),
                    new_large_move(self, fenced, WEIR_WRITE)};
  for (size_t i = 0; i < COUNT(moves); i++) start_endless(moves[i]);
  CHECK_EQ(weir_fence(engine, fenced->name), 0);
  for (size_t i = 0; i < COUNT(moves); i++) {
    node_t *initiator = moves[i].local.owner;
    uint64_t before = carried(initiator, moves[i].op);
    EVENTUALLY(carried(initiator, moves[i].op) > before + moves[i].block ||
               counter(initiator, "descriptors.waiting") == 0);
    CHECK_EQ(counter(initiator, "descriptors.failed"), 0);
  }
}

static void spell_differently(char alias[NAME_BYTES], const node_t *node) {
  // Needs no resolver.
  snprintf(alias, NAME_BYTES, "[::ffff:127.0.0.1]%s", strrchr(node->name, ':'));
}

TEST_ON_STREAMS(by_another_name_that_was_opened) {
  node_t *writer = start_pair();
  char alias[NAME_BYTES];
  spell_differently(alias, writer);
  CHECK(openSegment(engine, alias) > 0);
  check_fence_by(writer, alias);
}

TEST_ON_STREAMS(another_name_holds_only_if_the_peer_can_be_asked) {
  node_t *writer = start_pair();
  char alias[NAME_BYTES];
  spell_differently(alias, writer);
  move_t move = new_large_move(writer, self, WEIR_WRITE);
  batch_id_t batch = start_endless(move);
  freeze(writer);
  CHECK_PROMPT(CHECK_FAILS(weir_fence(engine, alias), WEIR_ERR_UNREACHABLE, "has for itself"));
  thaw(writer);
  EVENTUALLY(weir_fence(engine, alias) == 0);
  check_write_is_stopped(move, batch);
}

static void fence_here(void *name) { CHECK_EQ(weir_fence(engine, name), 0); }

// The writer has no connection that the fence could close, and no epoch to compare.
TEST_ON_STREAMS(stops_a_write_that_had_yet_to_connect) {
  node_t *writer = start_pair(), *owner = start_peer();
  RUN_IN(owner, open_here, &writer->name);
  move_t move = new_move(writer, owner, WEIR_WRITE, 8, 4 * KIB);
  freeze(owner);
  batch_id_t batch = move_async(move);
  freeze(writer);
  thaw(owner);
  RUN_IN(owner, fence_here, &writer->name);
  check_write_is_stopped(move, batch);
  CHECK_MOVES(move);
}

// A writer may take a fence to be later than it was, by as long as the welcome travels. This is far longer.
#define WELL_AFTER_MS 500

TEST_ON_STREAMS(a_dead_peer_is_fenced_and_its_next_start_writes) {
  node_t *old = start_pair(), *again = spawn_process();
  CHECK_WORKS(old, self);
  kill_peer(old);
  EVENTUALLY(counter(self, "stream.connections") == 0);
  CHECK_PROMPT(CHECK_EQ(weir_fence(engine, old->name), 0));
  sleep_ms(WELL_AFTER_MS);
  start_engine(again, old->name);
  CHECK(!strcmp(again->name, old->name));
  CHECK_MOVES(new_move(again, self, WEIR_WRITE, 8, 4 * KIB));
}

TEST_ON_STREAMS(says_when_it_does_not_hold) {
  node_t *stranger = start_pair();
  char alias[NAME_BYTES];
  spell_differently(alias, self);
  CHECK_FAILS(weir_fence(engine, self->name), WEIR_ERR_INVALID, "this engine");
  EVENTUALLY(weir_fence(engine, alias) == WEIR_ERR_INVALID);
  CHECK_FAILS(weir_fence(engine, "no name"), WEIR_ERR_INVALID, "host:port");
  CHECK_FAILS(weir_fence(engine, NULL), WEIR_ERR_INVALID, "NULL");
  CHECK_EQ(weir_fence(NULL, stranger->name), WEIR_ERR_INVALID);
  kill_peer(stranger);
  CHECK_FAILS(weir_fence(engine, stranger->name), WEIR_ERR_UNREACHABLE, stranger->name);
}
