#pragma once

#include "transfer_metadata.h"

namespace mooncake {

class Transport {
 public:
  using BatchID = uint64_t;
  // In another order than in Weir's own header, so that a mix of the two cannot pass.
  struct TransferRequest {
    enum OpCode { READ, WRITE };
    size_t length;
    uint64_t target_offset, target_id;
    void *source;
    OpCode opcode;
  };
  enum TransferStatusEnum { WAITING, PENDING, INVALID, CANCELED, COMPLETED, TIMEOUT, FAILED };
  struct TransferStatus {
    TransferStatusEnum s;
    size_t transferred_bytes;
  };
  struct BufferEntry {
    void *addr;
    size_t length;
  };
  struct NicLoadStats {
    std::string device_name;
    uint64_t inflight_bytes;
    double ewma_bandwidth_bps;
  };
  struct Slice {
    size_t length;
  };
  struct TransferTask {
    std::vector<Slice *> slice_list;
  };
  struct BatchDesc {
    BatchID id;
    size_t batch_size;
    std::vector<TransferTask> task_list;
    int64_t start_timestamp;
  };

  virtual ~Transport();
  virtual BatchID allocateBatchID(size_t) = 0;
  virtual Status freeBatchID(BatchID) = 0;
  virtual Status submitTransfer(BatchID, const std::vector<TransferRequest> &) = 0;
  virtual Status getTransferStatus(BatchID, size_t, TransferStatus &) = 0;
  virtual int registerLocalMemory(void *, size_t, const std::string &, bool, bool) = 0;
  virtual int unregisterLocalMemory(void *, bool) = 0;
  virtual int registerLocalMemoryBatch(const std::vector<BufferEntry> &, const std::string &) = 0;
  virtual int unregisterLocalMemoryBatch(const std::vector<void *> &) = 0;
  virtual const char *getName() const = 0;

 protected:
  std::shared_ptr<TransferMetadata> metadata_;
};

}  // namespace mooncake
