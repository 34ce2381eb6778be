// Notices arrive once, in order and after their data, and never after a failure.
#include "harness.h"

struct inbox {
  // The texts that arrived, each followed by a space.
  char texts[900];
};

static void collect_here(void *argument) {
  struct inbox *inbox = argument;
  int count = -1;
  notify_msg_t *notices = getNotifsFromEngine(engine, &count);
  CHECK(notices ? count > 0 : count == 0);
  for (int i = 0; i < count; i++) {
    CHECK(!strcmp(notices[i].name, NOTICE("").name));
    CHECK(strlen(inbox->texts) + strlen(notices[i].msg) + 2 <= sizeof inbox->texts);
    strcat(strcat(inbox->texts, notices[i].msg), " ");
  }
  CHECK_EQ(freeNotifsMsgBuf(notices, count), 0);
}

#define CHECK_INBOX(node, want)                                                                   \
  do {                                                                                            \
    struct inbox inbox = {""};                                                                    \
    RUN_IN(node, collect_here, &inbox);                                                           \
    if (strcmp(inbox.texts, want)) FAIL("the inbox holds \"%s\", not \"%s\"", inbox.texts, want); \
  } while (0)

static void check_order(node_t *target) {
  char all[900] = "", text[16];
  CHECK_INBOX(target, "");
  for (int i = 0; i < 100; i++) {
    snprintf(text, sizeof text, "%d", i);
    CHECK_EQ(genNotifyInEngine(engine, open_peer(target), NOTICE(text)), 0);
    strcat(strcat(all, text), " ");
  }
  CHECK_INBOX(target, all);
  CHECK_INBOX(target, "");
  CHECK_EQ(counter(self, "notices.sent"), 100);
  CHECK_EQ(counter(target, "notices.received"), 100);
}

TEST(arrive_in_order) { check_order(start_pair()); }

TEST(to_oneself) {
  start_engine(self, "127.0.0.1");
  check_order(self);
}

static char *long_text(size_t length) {
  static char text[2 * MIB + 1];
  CHECK(length < sizeof text);
  text[length] = 0;
  for (size_t i = 0; i < length; i++) text[i] = (char)(1 + i % 251);
  return text;
}

static void take_long_notice_here(void *length) {
  int count;
  notify_msg_t *notices = getNotifsFromEngine(engine, &count);
  CHECK_EQ(count, 1);
  CHECK(!strcmp(notices->msg, long_text(*(size_t *)length)));
  // As callers did before there was freeNotifsMsgBuf.
  free(notices->name);
  free(notices->msg);
  free(notices);
}

TEST(half_a_mebibyte_passes_and_two_do_not) {
  node_t *peer = start_pair();
  size_t length = 512 * KIB;
  CHECK_FAILS(genNotifyInEngine(engine, open_peer(peer), NOTICE(long_text(2 * MIB))), -102, "bytes");
  CHECK_EQ(genNotifyInEngine(engine, open_peer(peer), NOTICE(long_text(length))), 0);
  RUN_IN(peer, take_long_notice_here, &length);
}

// Looks at the last block first and at once, before anything late could land.
static void await_notice_then_check_here(void *argument) {
  move_t move = *(move_t *)argument;
  move.remote.owner = self;
  while (counter(self, "notices.received") == 0) usleep(20);
  CHECK_HOLDS(part_of(move.remote, move.block - KIB, KIB), part_of(move.local, move.block - KIB, KIB));
}

TEST(follows_its_data_without_polling) {
  node_t *peer = start_pair();
  move_t move = new_large_move(self, peer, WEIR_WRITE);
  begin_in(peer, await_notice_then_check_here, &move, sizeof move);
  batch_id_t batch = submit_move(move, "done");
  finish_in(peer, NULL, 0);
  CHECK_EQ(finish_move(move, batch), 0);
  CHECK_ARRIVED(move);
  CHECK_INBOX(peer, "done ");
}

TEST(every_notice_waits_for_the_whole_batch) {
  node_t *quick = start_pair(), *slow = start_peer();
  move_t first = new_move(self, quick, WEIR_WRITE, 2, KIB), stuck = new_stuck_move(slow, WEIR_READ);
  transfer_request_t requests[] = {request_of(first, 0), request_of(stuck, 0), request_of(first, 1)};
  batch_id_t batch = allocateBatchID(engine, 3);
  CHECK_EQ(submitTransferWithNotify(engine, batch, requests, 2, NOTICE("one")), 0);
  CHECK_EQ(submitTransferWithNotify(engine, batch, requests + 2, 1, NOTICE("two")), 0);
  EVENTUALLY(count_status(batch, 3, STATUS_COMPLETED) == 2);
  CHECK_EQ(genNotifyInEngine(engine, open_peer(quick), NOTICE("early")), 0);

  thaw(slow);
  CHECK_EQ(finish_move(first, batch), 0);
  CHECK_INBOX(quick, "early one two ");
  CHECK_INBOX(slow, "");
}

// The first request chooses who gets the notice. It is empty, so it needs nothing from that peer.
static batch_id_t submit_with_notice_to(node_t *listener, move_t move) {
  transfer_request_t requests[] = {{.target_id = open_peer(listener)}, request_of(move, 0)};
  batch_id_t batch = allocateBatchID(engine, 2);
  CHECK_EQ(submitTransferWithNotify(engine, batch, requests, 2, NOTICE("done")), 0);
  return batch;
}

TEST(last_task_waits_for_the_delivery) {
  node_t *listener = start_pair();
  move_t move = new_move(self, start_peer(), WEIR_WRITE, 1, KIB);
  open_peer(listener);
  freeze(listener);
  batch_id_t batch = submit_with_notice_to(listener, move);
  EVENTUALLY(carried(self, WEIR_WRITE) == KIB);
  CHECK_EQ(weir_wait(engine, batch, 200), WEIR_ERR_STILL_RUNNING);
  CHECK_EQ(status_of(batch, 1), STATUS_WAITING);
  thaw(listener);
  CHECK_EQ(finish_move(move, batch), 0);
  CHECK_INBOX(listener, "done ");
}

TEST(failed_delivery_fails_the_last_task) {
  node_t *listener = start_pair();
  move_t move = new_move(self, start_peer(), WEIR_WRITE, 1, KIB);
  open_peer(listener);
  kill_peer(listener);
  batch_id_t batch = submit_with_notice_to(listener, move);
  EVENTUALLY(status_of(batch, 1) == STATUS_FAILED);
  CHECK_SAYS("notice");
}

TEST(never_after_a_failure_or_a_cancel) {
  node_t *peer = start_pair();
  move_t half_bad = new_move(self, peer, WEIR_WRITE, 2, KIB);
  half_bad.remote.start += 1;
  CHECK_EQ(finish_move(half_bad, submit_move(half_bad, "failed")), WEIR_ERR_REFUSED);

  move_t stuck = new_stuck_move(peer, WEIR_WRITE);
  CHECK_EQ(weir_cancel(engine, submit_move(stuck, "cancelled")), 0);
  thaw(peer);
  CHECK_EQ(finish_move(stuck, submit_move(stuck, "sound")), 0);
  CHECK_INBOX(peer, "sound ");
}
