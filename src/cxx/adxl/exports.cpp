// adxl::AdxlEngine over weir.h. The object's one word is its weir_adxl_t.

#include "abi.h"
#include "ascend_string.h"
#include "vendor.h"

namespace weir::adxl {
namespace {

constexpr int32_t kFeatureAutoConnect = 0;

// Runs `own`, unless the object is the vendor's: then the call goes straight back to it, and so does
// any exception, which the vendor may be counting on.
template <auto method, typename Own, typename... Arguments>
Status Method(Own own, Object *self, const Arguments &...arguments) {
  const VendorLibrary *vendor = OwnerOf(self);
  if (!vendor) return Contained(own);
  return vendor->*method ? (vendor->*method)(self, arguments...) : WEIR_SYNC_UNSUPPORTED;
}

// As `Method`, for those that give nothing.
template <auto method>
bool PassedBack(Object *self) {
  const VendorLibrary *vendor = OwnerOf(self);
  if (vendor && vendor->*method) (vendor->*method)(self);
  return vendor;
}

// Runs `own`, unless the vendor has `family`. Memory is freed and exported by the library that allocated it.
template <auto method, auto family, typename Own, typename... Arguments>
Status Static(Own own, Arguments... arguments) {
  return Contained([&] {
    const VendorLibrary *vendor = nullptr;
    if (const Status status = OpenVendor(&vendor)) return status;
    if (!vendor || !(vendor->*family)) return own(vendor);
    return vendor->*method ? (vendor->*method)(arguments...) : WEIR_SYNC_UNSUPPORTED;
  });
}

}  // namespace

void Construct(Object *self) {
  if (!PassedBack<&VendorLibrary::Construct>(self)) self->word = nullptr;
}

void ConstructBase(Object *self) {
  if (!PassedBack<&VendorLibrary::ConstructBase>(self)) self->word = nullptr;
}

void Destroy(Object *self) {
  if (!PassedBack<&VendorLibrary::Destroy>(self)) weir_adxl_finalize(self->word);
}

void DestroyBase(Object *self) {
  if (!PassedBack<&VendorLibrary::DestroyBase>(self)) weir_adxl_finalize(self->word);
}

void Finalize(Object *self) {
  if (!PassedBack<&VendorLibrary::Finalize>(self)) weir_adxl_finalize(self->word);
}

Status Initialize(Object *self, const AscendString &name, const Options &options) {
  const auto own = [&] {
    std::vector<weir_option_t> texts{{"weir.FailTogether", "1"}};
    for (const auto &[key, value] : options) texts.push_back({TextOf(key), TextOf(value)});
    const VendorLibrary *vendor = nullptr;
    if (const Status status = OpenVendor(&vendor)) return status;
    if (vendor) return InitializeGuarded(&self->word, *vendor, name, options, texts);
    return weir_adxl_initialize(&self->word, TextOf(name), texts.data(), texts.size(), nullptr);
  };
  return Method<&VendorLibrary::Initialize>(own, self, name, options);
}

Status RegisterMem(Object *self, const MemDesc &memory, int type, void **handle) {
  const auto own = [&] { return weir_adxl_register_mem(self->word, memory.addr, memory.len, type, handle); };
  return Method<&VendorLibrary::RegisterMem>(own, self, memory, type, handle);
}

Status DeregisterMem(Object *self, void *handle) {
  const auto own = [&] { return weir_adxl_deregister_mem(self->word, handle); };
  return Method<&VendorLibrary::DeregisterMem>(own, self, handle);
}

Status Connect(Object *self, const AscendString &peer, int32_t timeout_ms) {
  const auto own = [&] { return weir_adxl_connect(self->word, TextOf(peer), timeout_ms); };
  return Method<&VendorLibrary::Connect>(own, self, peer, timeout_ms);
}

Status Disconnect(Object *self, const AscendString &peer, int32_t timeout_ms) {
  const auto own = [&] { return weir_adxl_disconnect(self->word, TextOf(peer), timeout_ms); };
  return Method<&VendorLibrary::Disconnect>(own, self, peer, timeout_ms);
}

Status TransferSync(Object *self, const AscendString &peer, weir_op_t op, const Descriptors &descs,
                    int32_t timeout_ms) {
  const auto own = [&] {
    return weir_adxl_transfer_sync(self->word, TextOf(peer), op, descs.data(), descs.size(), timeout_ms);
  };
  return Method<&VendorLibrary::TransferSync>(own, self, peer, op, descs, timeout_ms);
}

Status TransferAsync(Object *self, const AscendString &peer, weir_op_t op, const Descriptors &descs,
                     const TransferArgs &args, void **request) {
  const auto own = [&] {
    return weir_adxl_transfer_async(self->word, TextOf(peer), op, descs.data(), descs.size(), request);
  };
  return Method<&VendorLibrary::TransferAsync>(own, self, peer, op, descs, args, request);
}

Status GetTransferStatus(Object *self, void *const &request, int *state) {
  const auto own = [&] { return weir_adxl_get_transfer_status(self->word, request, state); };
  return Method<&VendorLibrary::GetTransferStatus>(own, self, request, state);
}

Status MallocMem(int type, size_t size, void **ptr) {
  const auto own = [&](auto) { return weir_adxl_malloc_mem(type, size, ptr); };
  return Static<&VendorLibrary::MallocMem, &VendorLibrary::MallocMem>(own, type, size, ptr);
}

Status FreeMem(void *ptr) {
  const auto own = [&](auto) { return weir_adxl_free_mem(ptr); };
  return Static<&VendorLibrary::FreeMem, &VendorLibrary::MallocMem>(own, ptr);
}

Status ExportToShareableHandle(void *ptr, void *handle) {
  const auto own = [&](auto) { return weir_adxl_export_mem(ptr, handle); };
  return Static<&VendorLibrary::ExportToShareableHandle, &VendorLibrary::MallocMem>(own, ptr, handle);
}

Status GetCapability(int32_t feature, int32_t *value) {
  const auto own = [&](const VendorLibrary *vendor) -> Status {
    if (!value) return WEIR_SYNC_PARAM_INVALID;
    // A vendor that cannot be asked has no feature.
    *value = !vendor && feature == kFeatureAutoConnect;
    return WEIR_SYNC_SUCCESS;
  };
  return Static<&VendorLibrary::GetCapability, &VendorLibrary::GetCapability>(own, feature, value);
}

}  // namespace weir::adxl
