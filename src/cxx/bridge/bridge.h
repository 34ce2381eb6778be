// mooncake::TransferEngine over weir.h. Include it after a declaration of that class, Mooncake's or Weir's.
//
// It calls only weir_* names: in a Mooncake build the plain C names are Mooncake's, and lead back here.
// It has no static state, because an engine may pass between libraries that each have a copy of it.
#ifndef WEIR_BRIDGE_BRIDGE_H
#define WEIR_BRIDGE_BRIDGE_H

#include "engine_methods.h"
#include "metadata.h"
#include "transfer_methods.h"

#ifdef WEIR_MC_HAS_SCATTER
#include "scatter.h"
#endif

#endif
