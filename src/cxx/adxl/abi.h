// The ABI of libllm_datadist.so, as Mooncake's binaries use it.
//
// Every argument is an integer or a pointer, so each method is a plain function under the method's symbol.
// That lets one declaration serve as the shim's export and as the type of the vendor's.
#pragma once

#include <weir.h>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace weir::adxl {

// ge::AscendString. What it points at is private to CANN.
struct AscendString {
  std::shared_ptr<void> text;
};

// adxl::AdxlEngine: one word, which belongs to the library that constructed it.
struct Object {
  void *word;
};

struct MemDesc {
  uintptr_t addr;
  size_t len;
  uint8_t reserved[128];
};

struct TransferArgs {
  uint8_t reserved[128];
};

using Status = uint32_t;
using Options = std::map<AscendString, AscendString>;
using Descriptors = std::vector<weir_op_desc_t>;

static_assert(sizeof(AscendString) == 16 && sizeof(MemDesc) == 144 && sizeof(weir_op_desc_t) == 24);

#define WEIR_ADXL_STRING "ERKN2ge12AscendStringE"
#define WEIR_ADXL_TRANSFER WEIR_ADXL_STRING "NS_10TransferOpERKSt6vectorINS_14TransferOpDescESaIS7_EE"

// X(result, name, the end of its symbol, parameters...)
#define WEIR_ADXL_METHODS(X)                                                                                \
  X(void, Construct, "C1Ev", Object *)                                                                      \
  X(void, ConstructBase, "C2Ev", Object *)                                                                  \
  X(void, Destroy, "D1Ev", Object *)                                                                        \
  X(void, DestroyBase, "D2Ev", Object *)                                                                    \
  X(Status, Initialize, "10Initialize" WEIR_ADXL_STRING "RKSt3mapIS2_S2_St4lessIS2_ESaISt4pairIS3_S2_EEE",  \
    Object *, const AscendString &, const Options &)                                                        \
  X(void, Finalize, "8FinalizeEv", Object *)                                                                \
  X(Status, RegisterMem, "11RegisterMemERKNS_7MemDescENS_7MemTypeERPv", Object *, const MemDesc &, int,     \
    void **)                                                                                                \
  X(Status, DeregisterMem, "13DeregisterMemEPv", Object *, void *)                                          \
  X(Status, Connect, "7Connect" WEIR_ADXL_STRING "i", Object *, const AscendString &, int32_t)              \
  X(Status, Disconnect, "10Disconnect" WEIR_ADXL_STRING "i", Object *, const AscendString &, int32_t)       \
  X(Status, TransferSync, "12TransferSync" WEIR_ADXL_TRANSFER "i", Object *, const AscendString &,          \
    weir_op_t, const Descriptors &, int32_t)                                                                \
  X(Status, TransferAsync, "13TransferAsync" WEIR_ADXL_TRANSFER "RKNS_12TransferArgsERPv", Object *,        \
    const AscendString &, weir_op_t, const Descriptors &, const TransferArgs &, void **)                    \
  X(Status, GetTransferStatus, "17GetTransferStatusERKPvRNS_14TransferStatusE", Object *, void *const &,    \
    int *)                                                                                                  \
  X(Status, MallocMem, "9MallocMemENS_7MemTypeEmPPv", int, size_t, void **)                                 \
  X(Status, FreeMem, "7FreeMemEPv", void *)                                                                 \
  X(Status, ExportToShareableHandle, "23ExportToShareableHandleEPvR20aclrtMemFabricHandle", void *, void *) \
  X(Status, GetCapability, "13GetCapabilityENS_11FeatureTypeERi", int32_t, int32_t *)

#define WEIR_ADXL_SYMBOL(end) "_ZN4adxl10AdxlEngine" end

#define WEIR_ADXL_DECLARE(result, name, end, ...) \
  [[gnu::visibility("default")]] result name(__VA_ARGS__) __asm__(WEIR_ADXL_SYMBOL(end));
WEIR_ADXL_METHODS(WEIR_ADXL_DECLARE)

// No exception may reach a caller that was built to expect a status.
template <typename Body>
Status Contained(Body body) noexcept {
  try {
    return body();
  } catch (const std::bad_alloc &) {
    return WEIR_SYNC_RESOURCE_EXHAUSTED;
  } catch (...) {
    return WEIR_SYNC_FAILED;
  }
}

}  // namespace weir::adxl
