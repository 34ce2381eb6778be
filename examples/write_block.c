// Writes a block from one engine to another, using only Mooncake's C API.
// Both engines are in this process to keep it short; pull_kv_cache.cpp uses two processes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <transfer_engine_c.h>

static void check(int ok, const char *what) {
  if (ok) return;
  fprintf(stderr, "write_block: %s failed\n", what);
  exit(1);
}

static transfer_engine_t start_engine(void *memory, size_t size) {
  // With no port in the name, the engine picks one.
  transfer_engine_t engine = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, /* auto_discover */ 1);
  check(engine != NULL, "createTransferEngine");
  check(registerLocalMemory(engine, memory, size, "cpu:0", /* remote_accessible */ 1) == 0, "registerLocalMemory");
  return engine;
}

int main(void) {
  static char sent[4096] = "hello from the other engine", received[sizeof sent];
  transfer_engine_t sender = start_engine(sent, sizeof sent);
  transfer_engine_t receiver = start_engine(received, sizeof received);

  // The receiver's name and address travel by the application's own means.
  char name[64];
  check(getLocalIpAndPort(receiver, name, sizeof name) == 0, "getLocalIpAndPort");
  segment_id_t segment = openSegment(sender, name);
  check(segment >= 0, "openSegment");

  transfer_request_t request = {.opcode = OPCODE_WRITE,
                                .source = sent,
                                .target_id = segment,
                                .target_offset = (uintptr_t)received,
                                .length = sizeof sent};
  batch_id_t batch = allocateBatchID(sender, 1);
  check(submitTransfer(sender, batch, &request, 1) == 0, "submitTransfer");
  transfer_status_t status;
  do {
    check(getTransferStatus(sender, batch, 0, &status) == 0, "getTransferStatus");
  } while (status.status == STATUS_WAITING);
  check(status.status == STATUS_COMPLETED, "the transfer");
  check(freeBatchID(sender, batch) == 0, "freeBatchID");

  check(unregisterLocalMemory(sender, sent) == 0, "unregisterLocalMemory");
  check(unregisterLocalMemory(receiver, received) == 0, "unregisterLocalMemory");
  destroyTransferEngine(sender);
  destroyTransferEngine(receiver);

  check(memcmp(sent, received, sizeof sent) == 0, "the comparison");
  printf("received: %s\n", received);
  return 0;
}
