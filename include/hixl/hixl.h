/* hixl::Hixl on Weir, for programs that are built from source. Link Weir::hixl. See docs/ascend.md.
 *
 * It is all inline, and makes no claim to match the binary interface of Huawei's library. Any method may
 * be called from any thread, but none while Initialize runs. A failure is logged, and weir_last_error()
 * has its cause.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef WEIR_HIXL_H
#define WEIR_HIXL_H

#include <cstddef>
#include <cstdint>
#include <map>
#include <new>
#include <string>
#include <vector>

#include "../weir.h"

// 1 takes AscendString from CANN's headers, and 0 does without them. By default they are used if found.
#ifndef WEIR_HIXL_USE_CANN
#if __has_include(<graph/ascend_string.h>)
#define WEIR_HIXL_USE_CANN 1
#else
#define WEIR_HIXL_USE_CANN 0
#endif
#endif

#if WEIR_HIXL_USE_CANN
#include <graph/ascend_string.h>
#endif

namespace hixl {

// The inner namespace keeps these symbols apart from the vendor's, and each kind of build from the other.
#if WEIR_HIXL_USE_CANN
inline namespace weir_with_cann {
using AscendString = ge::AscendString;
#else
inline namespace weir_without_cann {
class AscendString {
 public:
  AscendString() = default;
  AscendString(const char *text) : text_(text ? text : "") {}  // Implicit, as callers expect.
  const char *GetString() const { return text_.c_str(); }
  size_t GetLength() const { return text_.size(); }
  bool operator<(const AscendString &other) const { return text_ < other.text_; }
  bool operator==(const AscendString &other) const { return text_ == other.text_; }
  bool operator!=(const AscendString &other) const { return text_ != other.text_; }

 private:
  std::string text_;
};
#endif

using Status = uint32_t;
using MemHandle = void *;
using TransferReq = void *;

constexpr Status SUCCESS = WEIR_SYNC_SUCCESS;
constexpr Status PARAM_INVALID = WEIR_SYNC_PARAM_INVALID;
constexpr Status TIMEOUT = WEIR_SYNC_TIMEOUT;
constexpr Status NOT_CONNECTED = WEIR_SYNC_NOT_CONNECTED;
constexpr Status ALREADY_CONNECTED = 103903;  // Never given.
constexpr Status NOTIFY_FAILED = 103904;      // Never given.
constexpr Status UNSUPPORTED = WEIR_SYNC_UNSUPPORTED;
constexpr Status RESOURCE_EXHAUSTED = WEIR_SYNC_RESOURCE_EXHAUSTED;
constexpr Status FAILED = WEIR_SYNC_FAILED;

enum MemType { MEM_DEVICE = WEIR_ADXL_MEM_DEVICE, MEM_HOST = WEIR_ADXL_MEM_HOST };
enum TransferOp { READ = WEIR_READ, WRITE = WEIR_WRITE };

enum class TransferStatus {
  WAITING = WEIR_ADXL_WAITING,
  COMPLETED = WEIR_ADXL_COMPLETED,
  TIMEOUT = WEIR_ADXL_TIMEOUT,  // Never given: a request that runs out of time is FAILED.
  FAILED = WEIR_ADXL_FAILED,
};

struct MemDesc {
  uintptr_t addr;
  size_t len;
  uint8_t reserved[128] = {};
};

// local_addr, remote_addr and len.
using TransferOpDesc = weir_op_desc_t;

struct TransferArgs {
  uint8_t reserved[128] = {};
};

class Hixl {
 public:
  Hixl() = default;
  Hixl(const Hixl &) = delete;
  Hixl &operator=(const Hixl &) = delete;
  ~Hixl() { Finalize(); }

  // Listens at `local_engine`, "ip:port" or "[ipv6]:port", which is how peers name this engine.
  Status Initialize(const AscendString &local_engine, const std::map<AscendString, AscendString> &options) {
    weir_option_t *texts = new (std::nothrow) weir_option_t[options.size()];
    if (!texts) return RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (const auto &option : options) texts[count++] = {option.first.GetString(), option.second.GetString()};
    const Status status = weir_adxl_initialize(&adxl_, local_engine.GetString(), texts, count, nullptr);
    delete[] texts;
    return status;
  }

  // Ends all transfers, and fences the regions that are still registered.
  void Finalize() { weir_adxl_finalize(adxl_); }

  // The runtime is asked where the memory lies, whatever `type` says.
  Status RegisterMem(const MemDesc &mem, MemType type, MemHandle &mem_handle) {
    return weir_adxl_register_mem(adxl_, mem.addr, mem.len, type, &mem_handle);
  }

  // On return nothing touches the region again.
  Status DeregisterMem(MemHandle mem_handle) { return weir_adxl_deregister_mem(adxl_, mem_handle); }

  // Optional, since transfers connect on demand.
  Status Connect(const AscendString &remote_engine, int32_t timeout_in_millis = 1000) {
    return weir_adxl_connect(adxl_, remote_engine.GetString(), timeout_in_millis);
  }

  // On return no earlier transfer to this peer touches local memory.
  Status Disconnect(const AscendString &remote_engine, int32_t timeout_in_millis = 1000) {
    return weir_adxl_disconnect(adxl_, remote_engine.GetString(), timeout_in_millis);
  }

  // SUCCESS means that the bytes are in place, on the device too.
  Status TransferSync(const AscendString &remote_engine, TransferOp operation,
                      const std::vector<TransferOpDesc> &op_descs, int32_t timeout_in_millis = 1000) {
    return weir_adxl_transfer_sync(adxl_, remote_engine.GetString(), static_cast<weir_op_t>(operation),
                                   op_descs.data(), op_descs.size(), timeout_in_millis);
  }

  // `req` is never null after SUCCESS, and never reused.
  Status TransferAsync(const AscendString &remote_engine, TransferOp operation,
                       const std::vector<TransferOpDesc> &op_descs, const TransferArgs & /* optional_args */,
                       TransferReq &req) {
    return weir_adxl_transfer_async(adxl_, remote_engine.GetString(), static_cast<weir_op_t>(operation),
                                    op_descs.data(), op_descs.size(), &req);
  }

  // COMPLETED and FAILED are given once, and free the request.
  Status GetTransferStatus(const TransferReq &req, TransferStatus &status) {
    int state = WEIR_ADXL_FAILED;
    const Status result = weir_adxl_get_transfer_status(adxl_, req, &state);
    status = static_cast<TransferStatus>(state);
    return result;
  }

 private:
  weir_adxl_t adxl_ = nullptr;
};

}  // inline namespace
}  // namespace hixl

#endif  // WEIR_HIXL_H
