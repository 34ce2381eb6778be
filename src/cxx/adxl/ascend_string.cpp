#include "ascend_string.h"

#include <dlfcn.h>

#include <cstdio>
#include <stdexcept>

namespace weir::adxl {
namespace {

template <typename Function>
Function *Find(const char *symbol) {
  void *found = dlsym(RTLD_DEFAULT, symbol);
  // One that was loaded apart from the shim is outside its scope.
  for (const char *file : {"libmetadef.so", "libgraph_base.so", "libgraph.so"}) {
    void *library = found ? nullptr : dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (library) found = dlsym(library, symbol);
  }
  if (found) return reinterpret_cast<Function *>(found);
  std::fprintf(stderr, "weir: the process has no %s; link CANN's libmetadef.so or libgraph.so\n", symbol);
  throw std::runtime_error(symbol);
}

}  // namespace

const char *TextOf(const AscendString &string) {
  static auto *const get = Find<const char *(const AscendString *)>("_ZNK2ge12AscendString9GetStringEv");
  return get(&string);
}

AscendString StringOf(const char *text) {
  static auto *const construct = Find<void(AscendString *, const char *)>("_ZN2ge12AscendStringC1EPKc");
  AscendString string;  // Empty, so constructing over it loses nothing.
  construct(&string, text);
  return string;
}

}  // namespace weir::adxl
