// Mooncake's int results.
#pragma GCC system_header

// The C library has a header of this name too, which an install on the default search path would hide.
#if __has_include_next(<error.h>)
#include_next <error.h>
#endif

#include "weir_bridge/error_codes.h"
