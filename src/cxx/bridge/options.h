// Settings that ask for a part of Mooncake's engine that Weir lacks.
#ifndef WEIR_BRIDGE_OPTIONS_H
#define WEIR_BRIDGE_OPTIONS_H

#include <cstdlib>

#include "convert.h"

#pragma GCC visibility push(hidden)
namespace weir::bridge {

// Weir serves these with its GPU ring, which stays on one host.
inline bool is_nvlink(const std::string &protocol) { return protocol == "nvlink" || protocol == "nvlink_intra"; }

// Why Mooncake's auto-discovery would choose EFA, or NVLink between hosts, in this build, or null. Weir stops
// there, because it could not reach the peers that made the same choice.
inline const char *lacking_transport([[maybe_unused]] const std::string &protocol,
                                     [[maybe_unused]] bool found_nic) {
#ifdef USE_MNNVL
  if (std::getenv("MC_FORCE_MNNVL")) {
    return "MC_FORCE_MNNVL asks for NVLink between hosts, which Weir lacks; unset it, or use a build without Weir";
  }
  if (!found_nic && !is_nvlink(protocol) && !std::getenv("MC_INTRANODE_NVLINK")) {
    return "no RDMA device was found, so this USE_MNNVL build would use NVLink between hosts, which Weir lacks; "
           "set MC_FORCE_TCP=1 for TCP, or use a build without Weir";
  }
#endif
#ifdef USE_EFA
  if (protocol == "efa") return "Weir lacks the protocol \"efa\"; use \"tcp\", or a build without Weir";
#endif
  return nullptr;
}

}  // namespace weir::bridge
#pragma GCC visibility pop

#endif
