#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef void *transfer_engine_t;

transfer_engine_t createTransferEngine(const char *store, const char *name, const char *host, uint64_t port,
                                       int discover);
void destroyTransferEngine(transfer_engine_t engine);
// How many engines this wrapper has made.
int wrapped_engines(void);

#ifdef __cplusplus
}
#endif
