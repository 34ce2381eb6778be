// Owns the plain C names and calls the class, so the bridge must use none of them.
#include "transfer_engine_c.h"

#include "transfer_engine.h"

static int engines;

int wrapped_engines() { return engines; }

transfer_engine_t createTransferEngine(const char *store, const char *name, const char *host, uint64_t port,
                                       int discover) {
  auto engine = std::make_unique<mooncake::TransferEngine>(discover);
  engines++;
  return engine->init(store, name, host, port) == 0 ? engine.release() : nullptr;
}

void destroyTransferEngine(transfer_engine_t engine) { delete static_cast<mooncake::TransferEngine *>(engine); }
