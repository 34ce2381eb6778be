#include "transport/transport.h"

mooncake::Transport::~Transport() = default;
