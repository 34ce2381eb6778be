// A program written for Mooncake's C++ API. Its engines are made in one source file and used in another.
#include <transfer_engine.h>

#include <cassert>
#include <cstdio>
#include <numeric>

#include "peer.h"

using namespace mooncake;

int main() {
  std::vector<char> source(1 << 20), target(source.size());
  std::iota(source.begin(), source.end(), 0);
  auto writer = start_peer(source), reader = start_peer(target);

  TransferRequest request{};
  request.opcode = TransferRequest::WRITE;
  request.source = source.data();
  request.length = source.size();
  request.target_id = writer->openSegment(reader->getLocalIpAndPort());
  request.target_offset = writer->getMetadata()->getSegmentDescByID(request.target_id)->buffers.at(0).addr;

  BatchID batch = writer->allocateBatchID(1);
  assert(writer->submitTransfer(batch, {request}).ok());
  TransferStatus status{};
  do {
    assert(writer->getTransferStatus(batch, 0, status).ok());
  } while (status.s == TransferStatusEnum::WAITING);
  assert(status.s == TransferStatusEnum::COMPLETED && target == source);
  assert(writer->freeBatchID(batch).ok());
  printf("moved %zu bytes\n", status.transferred_bytes);
}
