// The bridge under the options of Mooncake's CUDA releases. It needs no GPU. Its argument, if any, names a
// NIC.
#define USE_EFA
#define USE_INTRA_NVLINK
#define USE_MNNVL
#undef NDEBUG

#include <transfer_engine.h>

static std::vector<std::string> nics;

// "" if an engine starts, else why not.
static std::string refusal(const char *protocol, const char *variable = "MC_UNUSED", bool discovers = true) {
  setenv(variable, "1", 1);
  mooncake::TransferEngine engine(discovers, nics);
  int result = engine.init(P2PHANDSHAKE, "127.0.0.1:0", "", 0, protocol);
  unsetenv(variable);
  assert((result == 0) == (engine.getRpcPort() != 0));
  return result == 0 ? "" : weir_last_error();
}

static bool has(const std::string &text, const char *words) { return text.find(words) != std::string::npos; }

int main(int argc, char **argv) {
  nics = {argc > 1 ? argv[1] : "absent0"};
  assert(refusal("rdma", "MC_INTRANODE_NVLINK").empty());
  assert(has(refusal("rdma", "MC_FORCE_MNNVL"), "MC_FORCE_MNNVL asks for NVLink"));
  assert(refusal("nvlink").empty());
  // Mooncake reads these only when it chooses the transport itself.
  assert(refusal("tcp", "MC_FORCE_MNNVL", false).empty());
  assert(refusal("rdma", "MC_FORCE_TCP").empty());
  if (argc == 1) {
    assert(has(refusal("rdma"), "no RDMA device was found"));
    return 0;
  }

  assert(has(refusal("efa"), "lacks the protocol \"efa\""));
  mooncake::TransferEngine store;
  store.setAutoDiscover({true, "efa"});
  assert(store.init(P2PHANDSHAKE, "127.0.0.1:0") != 0 && has(weir_last_error(), "\"efa\""));
}
