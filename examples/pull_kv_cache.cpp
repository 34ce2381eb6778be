// A decode process pulls a scattered DeepSeek-V3 KV cache from a prefill process with one TransferSync.
//
//   pull_kv_cache [TOKENS]    1024 by default. Each process holds 70,272 bytes a token.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weir.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace {

// 61 layers, each with a 512-wide and a 64-wide bf16 tensor, in blocks of 128 tokens.
constexpr size_t kRegions = 61 * 2, kBlockTokens = 128;
size_t BlockBytes(size_t region) { return kBlockTokens * (region % 2 ? 64 : 512) * 2; }

// No two words of the cache are equal, so a misplaced block is seen.
uint64_t Word(size_t region, size_t index) { return uint64_t{region + 1} << 48 | index; }

void Check(bool ok, const char *what) {
  if (ok) return;
  std::fprintf(stderr, "pull_kv_cache: %s failed. %s\n", what, weir_last_error());
  std::exit(1);
}

// What decode must know about prefill. A real server sends it with the request.
struct Location {
  char name[64];
  uint64_t *regions[kRegions];
};

struct Cache {
  size_t blocks;
  transfer_engine_t engine;
  Location at;

  explicit Cache(size_t block_count) : blocks(block_count), at() {
    engine = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, /* auto_discover */ 1);
    Check(engine != nullptr, "createTransferEngine");
    Check(getLocalIpAndPort(engine, at.name, sizeof at.name) == 0, "getLocalIpAndPort");
    for (size_t r = 0; r < kRegions; r++) {
      void *memory = mmap(nullptr, Bytes(r), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
      Check(memory != MAP_FAILED, "mmap");
      Check(RegisterLocalMemory(engine, memory, Bytes(r), "cpu:0", true, true) == 0, "RegisterLocalMemory");
      at.regions[r] = static_cast<uint64_t *>(memory);
    }
  }

  ~Cache() {
    for (size_t r = 0; r < kRegions; r++) {
      // A fence: once it returns, nothing touches the region, so it can be unmapped.
      Check(unregisterLocalMemory(engine, at.regions[r]) == 0, "unregisterLocalMemory");
      Check(munmap(at.regions[r], Bytes(r)) == 0, "munmap");
    }
    destroyTransferEngine(engine);
  }

  size_t Bytes(size_t region) const { return blocks * BlockBytes(region); }
};

void Prefill(size_t blocks, int decode) {
  Cache cache(blocks);
  for (size_t r = 0; r < kRegions; r++)
    for (size_t i = 0, words = cache.Bytes(r) / 8; i < words; i++) cache.at.regions[r][i] = Word(r, i);
  Check(write(decode, &cache.at, sizeof cache.at) == sizeof cache.at, "telling decode");
  // The engine serves on its own threads until decode hangs up.
  char byte;
  Check(read(decode, &byte, 1) == 0, "waiting for decode");
}

void Decode(size_t blocks, int prefill) {
  Cache cache(blocks);
  Location remote;
  Check(recv(prefill, &remote, sizeof remote, MSG_WAITALL) == sizeof remote, "hearing from prefill");

  // Local block b comes from remote block source[b], as with two paged allocators.
  std::vector<size_t> source(blocks);
  std::iota(source.begin(), source.end(), 0);
  std::shuffle(source.begin(), source.end(), std::mt19937());
  std::vector<weir_op_desc_t> descs;
  for (size_t r = 0; r < kRegions; r++)
    for (size_t b = 0, size = BlockBytes(r); b < blocks; b++)
      descs.push_back({uintptr_t(cache.at.regions[r]) + b * size, uintptr_t(remote.regions[r]) + source[b] * size, size});

  auto start = std::chrono::steady_clock::now();
  Check(TransferSync(cache.engine, remote.name, WEIR_READ, descs.data(), descs.size(), 120000) == WEIR_SYNC_SUCCESS,
        "TransferSync");
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

  for (size_t r = 0; r < kRegions; r++)
    for (size_t b = 0, words = BlockBytes(r) / 8; b < blocks; b++)
      for (size_t i = 0; i < words; i++)
        Check(cache.at.regions[r][b * words + i] == Word(r, source[b] * words + i), "the comparison");

  std::printf("pulled and checked %zu tokens in %zu descriptors\n", blocks * kBlockTokens, descs.size());
  for (std::string link : {"rdma", "shm", "tcp"}) {
    uint64_t bytes = 0;
    Check(weir_counter(cache.engine, (link + ".read_bytes").c_str(), &bytes) == 0, "weir_counter");
    if (bytes) std::printf("%s carried %ju bytes at %.2f GB/s\n", link.c_str(), uintmax_t{bytes}, bytes / time.count() / 1e9);
  }
}

}  // namespace

int main(int argc, char **argv) {
  char *rest = nullptr;
  long tokens = argc > 1 ? std::strtol(argv[1], &rest, 10) : 1024;
  if (argc > 2 || (rest && *rest) || tokens < 1 || tokens > 1 << 20) {
    std::fprintf(stderr, "usage: pull_kv_cache [TOKENS], from 1 to 1048576\n");
    return 2;
  }
  size_t blocks = (tokens + kBlockTokens - 1) / kBlockTokens;

  // Fork first: a child does not inherit an engine.
  int ends[2];
  Check(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "socketpair");
  pid_t child = fork();
  Check(child >= 0, "fork");
  close(ends[child ? 1 : 0]);
  if (child == 0) {
    Prefill(blocks, ends[1]);
    return 0;
  }
  Decode(blocks, ends[0]);
  close(ends[0]);
  int status;
  Check(waitpid(child, &status, 0) == child && status == 0, "the prefill process");
  return 0;
}
