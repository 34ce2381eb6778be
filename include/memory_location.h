// The names of places in memory.
#ifndef WEIR_MC_MEMORY_LOCATION_H
#define WEIR_MC_MEMORY_LOCATION_H

#include "common.h"

namespace mooncake {

// Leaves it to the engine to find out where memory is.
const std::string kWildcardLocation = "*";

}  // namespace mooncake

#endif
