// A test double of CANN's libmetadef.so, which owns ge::AscendString.

#include <cstring>
#include <memory>

namespace ge {
// Callers inline the destructor and the copies, and treat the object as one std::shared_ptr.
// What it points at is private, so the text is deliberately kept where no std::string would be.
class AscendString {
    struct Text {
        char decoy[64] = {};
        std::unique_ptr<char[]> chars;
    };
    std::shared_ptr<Text> text_;

   public:
    AscendString(const char *chars);
    const char *GetString() const;
    bool operator<(const AscendString &other) const;
};

AscendString::AscendString(const char *chars) {
    if (!chars) return;
    text_ = std::make_shared<Text>();
    text_->chars = std::make_unique<char[]>(std::strlen(chars) + 1);
    std::strcpy(text_->chars.get(), chars);
}
const char *AscendString::GetString() const { return text_ ? text_->chars.get() : ""; }
bool AscendString::operator<(const AscendString &other) const {
    return std::strcmp(GetString(), other.GetString()) < 0;
}
}  // namespace ge
