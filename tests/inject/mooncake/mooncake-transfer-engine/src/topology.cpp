#include "topology.h"

int mooncake::Topology::parse(const std::string &json) {
  json_ = json;
  return 0;
}
