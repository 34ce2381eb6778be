/* hixl::Hixl on Weir, for programs that are built from source. Link Weir::hixl. See docs/ascend.md.
 *
 * It is all inline, and makes no claim to match the binary interface of Huawei's library. Any method may
 * be called from any thread, but none while Initialize runs. A failure is logged, and weir.h's
 * weir_last_error() has its cause.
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

constexpr Status SUCCESS = 0;
constexpr Status PARAM_INVALID = 103900;
constexpr Status TIMEOUT = 103901;
constexpr Status NOT_CONNECTED = 103902;
constexpr Status ALREADY_CONNECTED = 103903;  // Never given.
constexpr Status NOTIFY_FAILED = 103904;      // Never given.
constexpr Status UNSUPPORTED = 103905;
constexpr Status RESOURCE_EXHAUSTED = 203900;
constexpr Status FAILED = 503900;

enum MemType { MEM_DEVICE, MEM_HOST };
enum TransferOp { READ, WRITE };
// TIMEOUT is never given: a request that runs out of time is FAILED.
enum class TransferStatus { WAITING, COMPLETED, TIMEOUT, FAILED };

struct MemDesc {
  uintptr_t addr;
  size_t len;
  uint8_t reserved[128] = {};
};

struct TransferOpDesc {
  uintptr_t local_addr;
  uintptr_t remote_addr;
  size_t len;
};

struct TransferArgs {
  uint8_t reserved[128] = {};
};

// weir.h's functions. That header is not included, because its macros clash with TENT's.
namespace weir_c {
struct Option {
  const char *key;
  const char *value;
};
Status Initialize(void **, const char *, const Option *, size_t, const void *) __asm__("weir_adxl_initialize");
void Finalize(void *) __asm__("weir_adxl_finalize");
Status RegisterMem(void *, uintptr_t, size_t, int, MemHandle *) __asm__("weir_adxl_register_mem");
Status DeregisterMem(void *, MemHandle) __asm__("weir_adxl_deregister_mem");
Status Connect(void *, const char *, int32_t) __asm__("weir_adxl_connect");
Status Disconnect(void *, const char *, int32_t) __asm__("weir_adxl_disconnect");
Status TransferSync(void *, const char *, int, const TransferOpDesc *, size_t, int32_t)
    __asm__("weir_adxl_transfer_sync");
Status TransferAsync(void *, const char *, int, const TransferOpDesc *, size_t, TransferReq *)
    __asm__("weir_adxl_transfer_async");
Status GetTransferStatus(void *, TransferReq, TransferStatus *) __asm__("weir_adxl_get_transfer_status");
}  // namespace weir_c

class Hixl {
 public:
  Hixl() = default;
  Hixl(const Hixl &) = delete;
  Hixl &operator=(const Hixl &) = delete;
  ~Hixl() { Finalize(); }

  // Listens at `local_engine`, "ip:port" or "[ipv6]:port", which is how peers name this engine.
  Status Initialize(const AscendString &local_engine, const std::map<AscendString, AscendString> &options) {
    auto *texts = new (std::nothrow) weir_c::Option[options.size()];
    if (!texts) return RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (const auto &option : options) texts[count++] = {option.first.GetString(), option.second.GetString()};
    const Status status = weir_c::Initialize(&adxl_, local_engine.GetString(), texts, count, nullptr);
    delete[] texts;
    return status;
  }

  // Ends all transfers, and fences the regions that are still registered.
  void Finalize() { weir_c::Finalize(adxl_); }

  // The runtime is asked where the memory lies, whatever `type` says.
  Status RegisterMem(const MemDesc &mem, MemType type, MemHandle &mem_handle) {
    return weir_c::RegisterMem(adxl_, mem.addr, mem.len, type, &mem_handle);
  }

  // On return nothing touches the region again.
  Status DeregisterMem(MemHandle mem_handle) { return weir_c::DeregisterMem(adxl_, mem_handle); }

  // Optional, since transfers connect on demand.
  Status Connect(const AscendString &remote_engine, int32_t timeout_in_millis = 1000) {
    return weir_c::Connect(adxl_, remote_engine.GetString(), timeout_in_millis);
  }

  // On return no earlier transfer to this peer touches local memory.
  Status Disconnect(const AscendString &remote_engine, int32_t timeout_in_millis = 1000) {
    return weir_c::Disconnect(adxl_, remote_engine.GetString(), timeout_in_millis);
  }

  // SUCCESS means that the bytes are in place, on the device too.
  Status TransferSync(const AscendString &remote_engine, TransferOp operation,
                      const std::vector<TransferOpDesc> &op_descs, int32_t timeout_in_millis = 1000) {
    return weir_c::TransferSync(adxl_, remote_engine.GetString(), operation, op_descs.data(),
                                op_descs.size(), timeout_in_millis);
  }

  // `req` is never null after SUCCESS, and never reused.
  Status TransferAsync(const AscendString &remote_engine, TransferOp operation,
                       const std::vector<TransferOpDesc> &op_descs, const TransferArgs & /* optional_args */,
                       TransferReq &req) {
    return weir_c::TransferAsync(adxl_, remote_engine.GetString(), operation, op_descs.data(),
                                 op_descs.size(), &req);
  }

  // COMPLETED and FAILED are given once, and free the request.
  Status GetTransferStatus(const TransferReq &req, TransferStatus &status) {
    return weir_c::GetTransferStatus(adxl_, req, &status);
  }

 private:
  void *adxl_ = nullptr;
};

}  // inline namespace
}  // namespace hixl

#endif  // WEIR_HIXL_H
