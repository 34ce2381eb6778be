// Stands in for CANN's header of this name. metadef_double.cpp is its library.
#pragma once

#include <memory>

namespace ge {

// Callers inline the destructor and the copies, and treat the object as one std::shared_ptr.
class AscendString {
 public:
  AscendString() = default;
  AscendString(const char *chars);
  const char *GetString() const;
  bool operator<(const AscendString &other) const;

 private:
  struct Text;
  std::shared_ptr<Text> text_;
};

}  // namespace ge
