// A test double of CANN's libmetadef.so, which owns ge::AscendString.

#include <cstring>
#include <string>

#include "cann/graph/ascend_string.h"

namespace ge {

// The real layout is private, so the text is kept where nobody would guess.
struct AscendString::Text {
  char decoy[64];
  std::string chars;
};

AscendString::AscendString(const char *chars) : text_(chars ? new Text{{}, chars} : nullptr) {}

const char *AscendString::GetString() const { return text_ ? text_->chars.c_str() : ""; }

bool AscendString::operator<(const AscendString &other) const {
  return std::strcmp(GetString(), other.GetString()) < 0;
}

}  // namespace ge
