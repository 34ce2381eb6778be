#pragma once

#include <memory>
#include <vector>

// Declared ahead, as Mooncake's users do.
namespace mooncake {
class TransferEngine;
}

// An engine on loopback that has `memory` registered.
std::unique_ptr<mooncake::TransferEngine> start_peer(std::vector<char> &memory);
