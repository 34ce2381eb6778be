// Reaches the parts of Mooncake that must stay.
#include <assert.h>
#include <transfer_engine_c.h>

int rpc_communicator(void);
int ascend_allocator(void);

int main(void) {
  transfer_engine_t engine = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, 0);
  assert(engine && wrapped_engines() == 1);
  destroyTransferEngine(engine);
  assert(rpc_communicator());
#ifdef USE_ASCEND_DIRECT
  assert(ascend_allocator());
#endif
  return 0;
}
