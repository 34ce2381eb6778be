#pragma once

#include <cstdint>
#include <string>
#include <utility>

#define P2PHANDSHAKE "P2PHANDSHAKE"
#define ERR_INVALID_ARGUMENT (-1)
#define ERR_METADATA (-200)

namespace mooncake {

inline std::pair<std::string, uint16_t> parseHostNameWithPort(const std::string &name) {
  size_t colon = name.rfind(':');
  return {name.substr(0, colon), std::stoi(name.substr(colon + 1))};
}

class Status {
 public:
  enum class Code { kOk, kFailed };

  Status() = default;
  Status(Code code, const std::string &) : code_(code) {}
  static Status OK() { return {}; }
  static Status Clock(const std::string &why) { return {Code::kFailed, why}; }
  static constexpr auto Context = Clock, InvalidArgument = Clock, Socket = Clock;
  bool ok() const { return code_ == Code::kOk; }

 private:
  Code code_ = Code::kOk;
};

}  // namespace mooncake
