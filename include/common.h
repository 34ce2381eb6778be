// The helpers that programs take from Mooncake's common.h, and the headers that they count on it for.
#ifndef WEIR_MC_COMMON_H
#define WEIR_MC_COMMON_H

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <queue>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

// Weir uses neither. From 0.7, glog's header compiles only with a macro that its own CMake target sets.
#if __has_include(<glog/logging.h>) && (defined(GLOG_USE_GLOG_EXPORT) || !__has_include(<glog/flags.h>))
#include <glog/logging.h>
#endif
#if __has_include(<numa.h>)
#include <numa.h>
#endif

#include "config.h"
#include "weir_bridge/error_codes.h"

#ifndef likely
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#endif

namespace mooncake {

constexpr int LOCAL_SEGMENT_ID = 0;

WEIR_HIDDEN inline std::string getHostname() {
  char name[256] = "";
  return gethostname(name, sizeof name - 1) == 0 ? name : "";
}

// By the wall clock, as in Mooncake.
WEIR_HIDDEN inline int64_t getCurrentTimeInNano() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

WEIR_HIDDEN inline int64_t getCurrentTimeInMilli() { return getCurrentTimeInNano() / 1000000; }

WEIR_HIDDEN inline bool isValidIpV6(const std::string &address) {
  size_t zone = address.find('%');
  in6_addr parsed;
  return inet_pton(AF_INET6, address.substr(0, zone).c_str(), &parsed) == 1 &&
         address.find(':', zone) == std::string::npos;
}

WEIR_HIDDEN inline std::string maybeWrapIpV6(const std::string &address) {
  return isValidIpV6(address) ? '[' + address + ']' : address;
}

// Takes host, host:port, v6, [v6] and [v6]:port. A port that is absent or not valid is the default one.
WEIR_HIDDEN inline std::pair<std::string, uint16_t> parseHostNameWithPort(const std::string &server_name) {
  std::string host = server_name, port;
  size_t colon = host.rfind(':');
  if (colon != std::string::npos && host.back() != ']' && !isValidIpV6(host)) {
    port = host.substr(colon + 1);
    host.resize(colon);
  }
  if (host.size() >= 2 && host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  return {host, weir::bridge::port_or(port, getDefaultHandshakePort())};
}

// Keeps this thread on the allowed CPUs of a NUMA node, or of node 0 if there is no such node. Needs no
// libnuma.
WEIR_HIDDEN inline int bindToSocket(int socket_id) {
  const std::string node = "/sys/devices/system/node/node";
  std::ifstream list(node + std::to_string(socket_id) + "/cpulist");
  if (!list) list.open(node + "0/cpulist");
  cpu_set_t allowed, chosen;
  if (!list || sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0) return ERR_NUMA;
  CPU_ZERO(&chosen);
  // It reads like 0-3,8.
  for (size_t first = 0; list >> first; list.ignore()) {
    size_t last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (size_t cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &chosen);
    }
  }
  return CPU_COUNT(&chosen) == 0 || sched_setaffinity(0, sizeof chosen, &chosen) == 0 ? 0 : ERR_NUMA;
}

// Quick, and not for secrets. Its sequence is not Mooncake's.
class SimpleRandom {
 public:
  WEIR_HIDDEN SimpleRandom(uint32_t seed) : state_(seed) {}

  WEIR_HIDDEN static SimpleRandom &Get() {
    thread_local SimpleRandom own(
        static_cast<uint32_t>(std::hash<std::thread::id>()(std::this_thread::get_id()) +
                              static_cast<size_t>(getCurrentTimeInNano())));
    return own;
  }

  WEIR_HIDDEN uint32_t next() {
    // Knuth's MMIX generator, whose high half is the good one.
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return static_cast<uint32_t>(state_ >> 32);
  }

  WEIR_HIDDEN uint32_t next(uint32_t max) { return max != 0 ? next() % max : 0; }

 private:
  uint64_t state_;
};

}  // namespace mooncake

#endif
