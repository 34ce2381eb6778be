#include "peer.h"

#include <transfer_engine.h>

#include <stdexcept>

std::unique_ptr<mooncake::TransferEngine> start_peer(std::vector<char> &memory) {
  auto engine = std::make_unique<mooncake::TransferEngine>(false);
  if (engine->init(P2PHANDSHAKE, "127.0.0.1") != 0 || !engine->installTransport("tcp", nullptr) ||
      engine->registerLocalMemory(memory.data(), memory.size(), "cpu:0") != 0) {
    throw std::runtime_error("the engine did not start");
  }
  return engine;
}
