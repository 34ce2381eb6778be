// Weir has no MultiTransport. This is for programs that include the header and use nothing from it.
#include "transport/transport.h"
