// mooncake::Status: a code and a sentence.
#ifndef WEIR_MC_STATUS_H
#define WEIR_MC_STATUS_H

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

#include "../../weir_bridge/hidden.h"

// Each failure has a code kName, a factory Name and a test IsName.
#define WEIR_MC_FAILURES(EACH)   \
  EACH(InvalidArgument, 1)       \
  EACH(TooManyRequests, 2)       \
  EACH(AddressNotRegistered, 3)  \
  EACH(BatchBusy, 4)             \
  EACH(DeviceNotFound, 6)        \
  EACH(AddressOverlapped, 7)     \
  EACH(NotSupportedTransport, 8) \
  EACH(Dns, 101)                 \
  EACH(Socket, 102)              \
  EACH(MalformedJson, 103)       \
  EACH(RejectHandshake, 104)     \
  EACH(Metadata, 200)            \
  EACH(Endpoint, 201)            \
  EACH(Context, 202)             \
  EACH(Numa, 300)                \
  EACH(Clock, 301)               \
  EACH(Memory, 302)              \
  EACH(NotImplemented, 999)

namespace mooncake {

class Status final {
 public:
#define WEIR_MC_CODE(name, number) k##name = number,
  enum class Code : uint16_t { kOk = 0, WEIR_MC_FAILURES(WEIR_MC_CODE) kMaxCode };
#undef WEIR_MC_CODE

  WEIR_HIDDEN Status() = default;

  WEIR_HIDDEN Status(Code code, std::string_view message) : code_(code) {
    if (ok() || message.empty()) return;
    message_ = new char[message.size() + 1]();
    message.copy(message_, message.size());
  }

  WEIR_HIDDEN Status(const Status &other) : Status(other.code_, other.message()) {}

  WEIR_HIDDEN Status(Status &&other) noexcept
      : code_(std::exchange(other.code_, Code::kOk)), message_(std::exchange(other.message_, nullptr)) {}

  WEIR_HIDDEN Status &operator=(Status other) noexcept {
    std::swap(code_, other.code_);
    std::swap(message_, other.message_);
    return *this;
  }

  WEIR_HIDDEN ~Status() { delete[] message_; }

  WEIR_HIDDEN static Status OK() { return {}; }
  [[nodiscard]] WEIR_HIDDEN bool ok() const { return code_ == Code::kOk; }
  WEIR_HIDDEN Code code() const { return code_; }
  WEIR_HIDDEN std::string_view message() const { return message_ ? message_ : ""; }

#define WEIR_MC_METHODS(name, number)                                                           \
  WEIR_HIDDEN static Status name(std::string_view message) { return {Code::k##name, message}; } \
  [[nodiscard]] WEIR_HIDDEN bool Is##name() const { return code_ == Code::k##name; }
  WEIR_MC_FAILURES(WEIR_MC_METHODS)
#undef WEIR_MC_METHODS

  WEIR_HIDDEN static std::string_view CodeToString(Code code) {
#define WEIR_MC_NAME(name, number) \
  if (code == Code::k##name) return #name;
    WEIR_MC_FAILURES(WEIR_MC_NAME)
#undef WEIR_MC_NAME
    return code == Code::kOk ? "OK" : "UnknownCode";
  }

  WEIR_HIDDEN std::string ToString() const {
    std::string text(CodeToString(code_));
    return ok() ? text : text.append(": ").append(message());
  }

  WEIR_HIDDEN bool operator==(const Status &other) const {
    return code_ == other.code_ && message() == other.message();
  }

  WEIR_HIDDEN bool operator!=(const Status &other) const { return !(*this == other); }

 private:
  Code code_ = Code::kOk;
  char *message_ = nullptr;
};

WEIR_HIDDEN inline std::ostream &operator<<(std::ostream &out, Status::Code code) {
  return out << Status::CodeToString(code);
}

WEIR_HIDDEN inline std::ostream &operator<<(std::ostream &out, const Status &status) {
  return out << status.ToString();
}

}  // namespace mooncake

#undef WEIR_MC_FAILURES

#endif
