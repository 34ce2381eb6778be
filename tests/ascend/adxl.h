// adxl::AdxlEngine as a caller declares it. The compiler mangles these names, so linking checks the shim's.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "cann/graph/ascend_string.h"

struct aclrtMemFabricHandle {
  char bytes[128];
};

namespace adxl {

using ge::AscendString;
using Status = uint32_t;
using MemHandle = void *;
using TransferReq = void *;

constexpr Status SUCCESS = 0, PARAM_INVALID = 103900, TIMEOUT = 103901, NOT_CONNECTED = 103902,
                 ALREADY_CONNECTED = 103903, UNSUPPORTED = 103905, FAILED = 503900;

enum MemType { MEM_DEVICE, MEM_HOST };
enum TransferOp { READ, WRITE };
enum FeatureType : int32_t { AUTO_CONNECT, CLIENT_SERVER_COMM };
enum class TransferStatus { WAITING, COMPLETED, TIMEOUT, FAILED };

struct MemDesc {
  uintptr_t addr;
  size_t len;
  uint8_t reserved[128] = {};
};
struct TransferOpDesc {
  uintptr_t local_addr, remote_addr;
  size_t len;
};
struct TransferArgs {
  uint8_t reserved[128] = {};
};

class AdxlEngine {
 public:
  AdxlEngine();
  AdxlEngine(const AdxlEngine &) = delete;
  ~AdxlEngine();
  Status Initialize(const AscendString &name, const std::map<AscendString, AscendString> &options);
  void Finalize();
  Status RegisterMem(const MemDesc &memory, MemType type, MemHandle &handle);
  Status DeregisterMem(MemHandle handle);
  Status Connect(const AscendString &peer, int32_t ms);
  Status Disconnect(const AscendString &peer, int32_t ms);
  Status TransferSync(const AscendString &peer, TransferOp op, const std::vector<TransferOpDesc> &descs,
                      int32_t ms);
  Status TransferAsync(const AscendString &peer, TransferOp op, const std::vector<TransferOpDesc> &descs,
                       const TransferArgs &args, TransferReq &request);
  Status GetTransferStatus(const TransferReq &request, TransferStatus &state);
  static Status MallocMem(MemType type, size_t size, void **out);
  static Status FreeMem(void *memory);
  static Status ExportToShareableHandle(void *memory, aclrtMemFabricHandle &handle);
  static Status GetCapability(FeatureType feature, int32_t &value);

 private:
  struct State;
  State *state_;
};

}  // namespace adxl
