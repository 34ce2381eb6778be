// Mooncake Store's three-argument unregisterLocalMemory, from a header wrapped as C++ callers often do.
extern "C" {
#include <weir.h>
}

#include <cassert>

int main() {
  static char memory[4096];
  transfer_engine_t engine = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, 1);
  assert(RegisterLocalMemory(engine, memory, sizeof memory, "cpu:0", true, true) == 0);
  assert(unregisterLocalMemory(engine, memory, true) == 0);
  assert(unregisterLocalMemory(engine, memory, false) == WEIR_ERR_NOT_REGISTERED);
  assert(unregisterLocalMemory(engine, memory) == WEIR_ERR_NOT_REGISTERED);
  destroyTransferEngine(engine);
}
