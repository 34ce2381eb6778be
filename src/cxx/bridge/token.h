// What installTransport gives. Most callers only test it for null; its methods are the engine's own.
#ifndef WEIR_BRIDGE_TOKEN_H
#define WEIR_BRIDGE_TOKEN_H

#include "core.h"

#pragma GCC visibility push(hidden)
namespace weir::bridge {

class Token final : public mooncake::Transport {
 public:
  Token(Core &core, std::string name, std::shared_ptr<mooncake::TransferMetadata> metadata)
      : core_(core), name_(std::move(name)) {
    metadata_ = std::move(metadata);
  }

  BatchID allocateBatchID(size_t capacity) override { return core_.allocate(capacity); }

  Status freeBatchID(BatchID id) override { return core_.free(id); }

  Status submitTransfer(BatchID id, const std::vector<Request> &requests) override {
    return core_.submit(id, requests, nullptr);
  }

  Status getTransferStatus(BatchID id, size_t task, Progress &progress) override {
    return core_.task_status(id, task, progress);
  }

 private:
  int registerLocalMemory(void *addr, size_t length, const std::string &location, bool remote_accessible,
                          bool update_metadata) override {
    return core_.register_memory(addr, length, location, remote_accessible, update_metadata);
  }

  int unregisterLocalMemory(void *addr, bool) override { return core_.unregister_memory(addr); }

  int registerLocalMemoryBatch(const std::vector<BufferEntry> &buffers,
                               const std::string &location) override {
    return core_.register_all(buffers, location);
  }

  int unregisterLocalMemoryBatch(const std::vector<void *> &addresses) override {
    return core_.unregister_all(addresses);
  }

  const char *getName() const override { return name_.c_str(); }

  Core &core_;
  const std::string name_;
};

}  // namespace weir::bridge
#pragma GCC visibility pop

#endif
