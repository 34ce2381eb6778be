// The part of Mooncake's configuration that programs use. Weir reads its variables itself: see
// docs/settings.md.
#ifndef WEIR_MC_CONFIG_H
#define WEIR_MC_CONFIG_H

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "weir_bridge/hidden.h"

namespace weir::bridge {

WEIR_HIDDEN inline uint16_t port_or(std::string_view digits, uint16_t otherwise) {
  uint16_t port = 0;
  auto [end, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), port);
  return failure == std::errc() && end == digits.data() + digits.size() ? port : otherwise;
}

}  // namespace weir::bridge

namespace mooncake {

WEIR_HIDDEN inline uint16_t getDefaultHandshakePort() {
  const char *set = std::getenv("MC_HANDSHAKE_PORT");
  uint16_t port = weir::bridge::port_or(set ? set : "", 0);
  return port != 0 ? port : 12001;
}

}  // namespace mooncake

#endif
