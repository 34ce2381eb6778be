// A user's library on the standalone headers, at their oldest language level. A case reads its symbols.

// Each header must stand alone, and after a user's own declaration.
namespace mooncake {
class TransferEngine;
}
#include <common/base/status.h>
#include <topology.h>
#include <transfer_metadata.h>
// The rest.
#include <cuda_alike.h>
#include <error.h>
#include <transfer_engine.h>

// A class of default visibility must draw no warning for holding these.
struct Connector {
  mooncake::TransferEngine engine{true};
  mooncake::Status last;
};

int connect_to(Connector &connector, const std::string &peer) {
  // The C library's function of that header's name is still there.
  if (connector.engine.init(P2PHANDSHAKE, "127.0.0.1:0") == ERR_INVALID_ARGUMENT) error(1, 0, "no engine");
  connector.last = connector.engine.submitTransfer(connector.engine.allocateBatchID(0), {});
  return connector.engine.getMetadata()->getSegmentDescByName(peer)->topology.discover({GPU_PREFIX});
}
