// Reads and makes ge::AscendString through whichever CANN library the process has.
#pragma once

#include "abi.h"

namespace weir::adxl {

// Each throws if no library in the process has the class.
const char *TextOf(const AscendString &string);
AscendString StringOf(const char *text);

}  // namespace weir::adxl
