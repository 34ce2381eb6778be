#include "vendor.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <set>

#include "ascend_string.h"

namespace weir::adxl {
namespace {

std::atomic<const VendorLibrary *> opened{nullptr};

struct VendorObjects {
  std::mutex lock;
  std::set<const Object *> all;
};

// Never destroyed, because engines are finalized during exit.
VendorObjects &Objects() {
  static auto *const objects = new VendorObjects;
  return *objects;
}

template <typename... Parameters, typename... Arguments>
Status Call(Status (*method)(Parameters...), Arguments &&...arguments) {
  return method ? method(arguments...) : WEIR_SYNC_UNSUPPORTED;
}

class VendorEngine {
 public:
  explicit VendorEngine(const VendorLibrary &vendor) : library(vendor) {
    std::lock_guard hold(Objects().lock);
    Objects().all.insert(&object);
  }
  VendorEngine(const VendorEngine &) = delete;
  ~VendorEngine() {
    Contained([&] {
      if (is_constructed && library.Destroy) library.Destroy(&object);
      return WEIR_SYNC_SUCCESS;
    });
    std::lock_guard hold(Objects().lock);
    Objects().all.erase(&object);
  }

  const VendorLibrary &library;
  Object object{};
  bool is_constructed = false;
  // Borrowed during Initialize.
  const AscendString *name = nullptr;
  const Options *options = nullptr;
};

template <typename Body>
Status With(void *context, Body body) {
  auto &engine = *static_cast<VendorEngine *>(context);
  return Contained([&] { return body(engine.library, &engine.object); });
}

weir_adxl_vendor_t TableOf(VendorEngine *engine) {
  weir_adxl_vendor_t table{};
  table.size = sizeof table;
  table.context = engine;
  table.initialize = [](void *context) {
    auto &self = *static_cast<VendorEngine *>(context);
    return With(context, [&](auto &vendor, Object *object) {
      vendor.Construct(object);
      self.is_constructed = true;
      return Call(vendor.Initialize, object, *self.name, *self.options);
    });
  };
  table.finalize = [](void *context) {
    With(context, [](auto &vendor, Object *object) {
      if (vendor.Finalize) vendor.Finalize(object);
      return WEIR_SYNC_SUCCESS;
    });
    delete static_cast<VendorEngine *>(context);
  };
  table.register_mem = [](void *context, uintptr_t addr, size_t len, int type, void **handle) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.RegisterMem, object, MemDesc{addr, len, {}}, type, handle);
    });
  };
  table.deregister_mem = [](void *context, void *handle) {
    return With(context, [&](auto &vendor, Object *object) { return Call(vendor.DeregisterMem, object, handle); });
  };
  table.connect = [](void *context, const char *peer, int32_t timeout_ms) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.Connect, object, StringOf(peer), timeout_ms);
    });
  };
  table.disconnect = [](void *context, const char *peer, int32_t timeout_ms) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.Disconnect, object, StringOf(peer), timeout_ms);
    });
  };
  table.transfer_sync = [](void *context, const char *peer, weir_op_t op, const weir_op_desc_t *descs,
                           size_t count, int32_t timeout_ms) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.TransferSync, object, StringOf(peer), op, Descriptors(descs, descs + count), timeout_ms);
    });
  };
  table.transfer_async = [](void *context, const char *peer, weir_op_t op, const weir_op_desc_t *descs,
                            size_t count, void **request) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.TransferAsync, object, StringOf(peer), op, Descriptors(descs, descs + count),
                  TransferArgs{}, request);
    });
  };
  table.get_transfer_status = [](void *context, void *request, int *state) {
    return With(context, [&](auto &vendor, Object *object) {
      return Call(vendor.GetTransferStatus, object, request, state);
    });
  };
  return table;
}

}  // namespace

// Takes no lock, because the vendor may call the shim while it loads.
Status OpenVendor(const VendorLibrary **library) {
  if ((*library = opened.load())) return WEIR_SYNC_SUCCESS;
  void *handle = nullptr;
  const Status status = weir_adxl_open_vendor(&handle);
  if (!handle) return status;
  auto found = std::make_unique<VendorLibrary>();
#define WEIR_ADXL_FIND(result, name, end, ...) \
  found->name = reinterpret_cast<decltype(found->name)>(dlsym(handle, WEIR_ADXL_SYMBOL(end)));
  WEIR_ADXL_METHODS(WEIR_ADXL_FIND)
  if (opened.compare_exchange_strong(*library, found.get())) *library = found.release();
  return WEIR_SYNC_SUCCESS;
}

const VendorLibrary *OwnerOf(const Object *object) noexcept {
  const VendorLibrary *library = opened.load();
  if (!library) return nullptr;
  std::lock_guard hold(Objects().lock);
  return Objects().all.count(object) ? library : nullptr;
}

Status InitializeGuarded(weir_adxl_t *adxl, const VendorLibrary &library, const AscendString &name,
                         const Options &options, const std::vector<weir_option_t> &texts) {
  auto engine = std::make_unique<VendorEngine>(library);
  engine->name = &name;
  engine->options = &options;
  const weir_adxl_vendor_t table = TableOf(engine.get());
  const Status status = weir_adxl_initialize(adxl, TextOf(name), texts.data(), texts.size(), &table);
  if (status == WEIR_SYNC_SUCCESS) engine.release();  // `finalize` deletes it.
  return status;
}

}  // namespace weir::adxl
