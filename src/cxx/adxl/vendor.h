// Guard mode: the vendor's library, and one of its engines in the form that weir.h takes.
#pragma once

#include "abi.h"

namespace weir::adxl {

// A method that the vendor lacks is null.
struct VendorLibrary {
#define WEIR_ADXL_POINTER(result, name, end, ...) result (*name)(__VA_ARGS__);
  WEIR_ADXL_METHODS(WEIR_ADXL_POINTER)
};

// Gives null outside guard mode.
Status OpenVendor(const VendorLibrary **library);

// The vendor's library if `object` is one of its engines, else null. The vendor's calls to its own methods
// land in the shim, which has the same symbols and comes first.
const VendorLibrary *OwnerOf(const Object *object) noexcept;

// Starts the vendor's engine behind a guard. weir_adxl_finalize ends both.
Status InitializeGuarded(weir_adxl_t *adxl, const VendorLibrary &library, const AscendString &name,
                         const Options &options, const std::vector<weir_option_t> &texts);

}  // namespace weir::adxl
