// The bridge under the two build options that change what it does. It needs no Ascend software.
#define USE_ASCEND_DIRECT
#define WEIR_BRIDGE_OPEN_ALL_MEMORY
#undef NDEBUG

#include <transfer_engine.h>

int main() {
  mooncake::TransferEngine engine, forced;
  assert(engine.init(P2PHANDSHAKE, "127.0.0.1:0") == 0);
  mooncake::Transport *installed = engine.getTransport("ascend");
  assert(installed && engine.installTransport("ascend", nullptr) == installed);
  // Else Store would copy an NPU's memory with memcpy.
  assert(!engine.isTcpOnly());

  static char byte;
  assert(engine.registerLocalMemory(&byte, 1, "*", false) == 0);
  assert(engine.getMetadata()->getSegmentDescByID(0)->buffers.size() == 1);

  setenv("MC_FORCE_TCP", "1", 1);
  assert(forced.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && forced.isTcpOnly());
}
