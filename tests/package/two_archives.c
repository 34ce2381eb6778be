#include <assert.h>
#include <weir.h>

bool other_catches_a_panic(void);

int main(void) {
  transfer_engine_t engine = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, 1);
  assert(engine);
  assert(other_catches_a_panic());
  assert(unregisterLocalMemory(engine, &engine) == WEIR_ERR_NOT_REGISTERED);
  destroyTransferEngine(engine);
  return 0;
}
