#include "harness.h"

move_t move_between(weir_op_t op, buffer_t local, buffer_t remote) {
  move_t move = {.op = op, .local = local, .remote = remote, .block = local.size};
  strcpy(move.target, remote.owner->name);
  return move;
}

move_t new_move(node_t *initiator, node_t *target, weir_op_t op, size_t blocks, size_t block) {
  move_t move = move_between(op, new_region(initiator, blocks * block), new_region(target, blocks * block));
  move.block = block;
  return move;
}

move_t new_large_move(node_t *initiator, node_t *target, weir_op_t op) {
  return new_move(initiator, target, op, 1, BY_LINK(32 * MIB, 2 * MIB));
}

buffer_t *source_of(move_t *move) { return move->op == WEIR_READ ? &move->remote : &move->local; }

buffer_t *destination_of(move_t *move) { return move->op == WEIR_READ ? &move->local : &move->remote; }

size_t blocks_of(move_t move) { return move.local.size / move.block; }

weir_op_desc_t desc_of(move_t move, size_t block) {
  return (weir_op_desc_t){
      .local_addr = (uintptr_t)move.local.start + block * move.block,
      .remote_addr = (uintptr_t)move.remote.start + scattered_place(block, blocks_of(move)) * move.block,
      .len = move.block,
  };
}

size_t describe(move_t move, weir_op_desc_t *descs) {
  for (size_t i = 0; i < blocks_of(move); i++) descs[i] = desc_of(move, i);
  return blocks_of(move);
}

transfer_request_t request_of(move_t move, size_t block) {
  weir_op_desc_t desc = desc_of(move, block);
  return (transfer_request_t){move.op, (void *)desc.local_addr, open_peer(move.remote.owner),
                              desc.remote_addr, desc.len};
}

struct call {
  move_t move;
  size_t repeats;
  // 0 to start the transfer and not wait.
  int32_t timeout_ms;
  batch_id_t batch;
  int64_t result;
};

static void transfer_here(void *argument) {
  struct call *call = argument;
  move_t move = call->move;
  weir_op_desc_t *descs = calloc(call->repeats * blocks_of(move), sizeof *descs);
  CHECK(descs);
  size_t count = 0;
  for (size_t i = 0; i < call->repeats; i++) count += describe(move, descs + count);
  if (call->timeout_ms) {
    call->result = TransferSync(engine, move.target, move.op, descs, count, call->timeout_ms);
  } else {
    CHECK_EQ(weir_transfer_async(engine, move.target, move.op, descs, count, &call->batch), 0);
  }
  free(descs);
}

static struct call transfer(move_t move, size_t repeats, int32_t timeout_ms) {
  struct call call = {.move = move, .repeats = repeats, .timeout_ms = timeout_ms};
  RUN_IN(move.local.owner, transfer_here, &call);
  return call;
}

uint32_t move_sync(move_t move, int32_t timeout_ms) { return transfer(move, 1, timeout_ms).result; }

batch_id_t move_async(move_t move) { return transfer(move, 1, 0).batch; }

batch_id_t submit_move(move_t move, const char *notice) {
  size_t count = blocks_of(move);
  transfer_request_t *requests = calloc(count, sizeof *requests);
  CHECK(requests);
  for (size_t i = 0; i < count; i++) requests[i] = request_of(move, i);
  batch_id_t batch = allocateBatchID(engine, count);
  if (notice) {
    CHECK_EQ(submitTransferWithNotify(engine, batch, requests, count, NOTICE(notice)), 0);
  } else {
    CHECK_EQ(submitTransfer(engine, batch, requests, count), 0);
  }
  // The engine must have copied them.
  explicit_bzero(requests, count * sizeof *requests);
  free(requests);
  return batch;
}

static void finish_here(void *argument) {
  struct call *call = argument;
  call->result = weir_wait(engine, call->batch, PATIENCE_MS);
  CHECK(call->result != WEIR_ERR_STILL_RUNNING);
  CHECK_EQ(freeBatchID(engine, call->batch), 0);
}

int finish_move(move_t move, batch_id_t batch) {
  struct call call = {.batch = batch};
  RUN_IN(move.local.owner, finish_here, &call);
  return call.result;
}

static uint64_t link_counter(node_t *node, const char *link, const char *what) {
  char name[48];
  snprintf(name, sizeof name, "%s.%s_bytes", link, what);
  return counter(node, name);
}

uint64_t carried(node_t *node, weir_op_t op) {
  return link_counter(node, link_name, op == WEIR_READ ? "read" : "write");
}

static uint64_t carried_for(move_t move) {
  const char *link = move.local.owner == move.remote.owner ? "local" : link_name;
  return link_counter(move.local.owner, link, move.op == WEIR_READ ? "read" : "write");
}

batch_id_t start_endless(move_t move) {
  uint64_t before = carried_for(move);
  batch_id_t batch = transfer(move, ENDLESS_TASKS, 0).batch;
  EVENTUALLY(carried_for(move) > before);
  return batch;
}

move_t new_stuck_move(node_t *peer, weir_op_t op) {
  CHECK_WORKS(self, peer);
  open_peer(peer);
  move_t move = new_move(self, peer, op, 8, 64 * KIB);
  freeze(peer);
  return move;
}

int status_of(batch_id_t batch, size_t task) {
  transfer_status_t status;
  CHECK_EQ(getTransferStatus(engine, batch, task, &status), 0);
  return status.status;
}

size_t count_status(batch_id_t batch, size_t tasks, int status) {
  size_t count = 0;
  for (size_t i = 0; i < tasks; i++) count += status_of(batch, i) == status;
  return count;
}

static void check_other_links_here(void *unused) {
  (void)unused;
  const char *links[] = {"tcp", "shm", "rdma"};
  for (size_t i = 0; i < COUNT(links); i++) {
    if (!strcmp(links[i], link_name)) continue;
    uint64_t bytes = link_counter(self, links[i], "read") + link_counter(self, links[i], "write");
    if (strcmp(links[i], "rdma")) bytes += link_counter(self, links[i], "served");
    if (bytes) FAIL("%s carried %zu bytes", links[i], (size_t)bytes);
  }
  CHECK_EQ(counter(self, "rdma.cq_errors"), 0);
}

void check_other_links_idle(node_t *node) { run_in(node, check_other_links_here, NULL, 0); }

void check_arrived(const char *file, int line, move_t move) {
  check_blocks(file, line, *destination_of(&move), *source_of(&move), move.block, move.op == WEIR_READ);
  if (carried_for(move) < move.local.size) fail_at(file, line, "the link did not carry the bytes");
  check_other_links_idle(move.local.owner);
}

void check_canary(const char *file, int line, move_t move, buffer_t ours) {
  check_holds(file, line, ours, ours);
  if (ours.owner == source_of(&move)->owner) check_holds_none_of(file, line, *destination_of(&move), ours);
}

void check_moves(const char *file, int line, move_t move) {
  check_range(file, line, "TransferSync", move_sync(move, BULK_MS), WEIR_SYNC_SUCCESS, NULL);
  check_arrived(file, line, move);
}

void check_works(const char *file, int line, node_t *initiator, node_t *target) {
  check_moves(file, line, new_move(initiator, target, WEIR_READ, 8, 5000));
  check_moves(file, line, new_move(initiator, target, WEIR_WRITE, 8, 5000));
}
