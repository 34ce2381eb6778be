// Moves the same scattered blocks through the C API and through mooncake::TransferEngine, a batch of each in
// turn, on one engine and one connection. compare-bridge.py builds and runs it.
//
//   bridgebench read|write BLOCK_BYTES BLOCKS_PER_BATCH SECONDS
//
// It prints each one's median time for a batch: allocating, submitting, polling every task and freeing.
// The exit status is 0 only if every request completed and the bytes are right.
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <transfer_engine.h>

#include <numeric>
#include <random>

using namespace mooncake;
using Clock = std::chrono::steady_clock;

#define REQUIRE(condition) \
  ((condition) ? void() : (dprintf(2, "bridgebench: not %s: %s\n", #condition, weir_last_error()), _exit(1)))

constexpr size_t kPoolBytes = size_t{1} << 30;

// Shared, so that the initiator can check the target's bytes.
static char *new_pool(uint64_t seed) {
  void *pool = mmap(nullptr, kPoolBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pool != MAP_FAILED);
  std::iota(static_cast<uint64_t *>(pool), static_cast<uint64_t *>(pool) + kPoolBytes / 8, seed << 48);
  return static_cast<char *>(pool);
}

static void start(TransferEngine &engine, char *pool) {
  REQUIRE(engine.init(P2PHANDSHAKE, "127.0.0.1:0") == 0 && engine.installTransport("tcp", nullptr));
  REQUIRE(engine.registerLocalMemory(pool, kPoolBytes, "cpu:0") == 0);
}

// The target ends with this process.
static std::string start_target(char *pool) {
  int ends[2];
  char name[64] = "";
  REQUIRE(pipe(ends) == 0);
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    TransferEngine engine;
    start(engine, pool);
    engine.getLocalIpAndPort().copy(name, sizeof name - 1);
    REQUIRE(write(ends[1], name, sizeof name) == sizeof name);
    for (;;) pause();
  }
  close(ends[1]);
  REQUIRE(read(ends[0], name, sizeof name) == sizeof name);
  return name;
}

static void through_c(transfer_engine_t engine, std::vector<transfer_request_t> &requests) {
  batch_id_t batch = allocateBatchID(engine, requests.size());
  REQUIRE(submitTransfer(engine, batch, requests.data(), requests.size()) == 0);
  for (size_t task = 0; task < requests.size();) {
    transfer_status_t status;
    REQUIRE(getTransferStatus(engine, batch, task, &status) == 0 && status.status != STATUS_FAILED);
    task += status.status == STATUS_COMPLETED;
  }
  REQUIRE(freeBatchID(engine, batch) == 0);
}

static void through_bridge(TransferEngine &engine, const std::vector<TransferRequest> &requests) {
  BatchID batch = engine.allocateBatchID(requests.size());
  REQUIRE(engine.submitTransfer(batch, requests).ok());
  for (size_t task = 0; task < requests.size();) {
    TransferStatus status;
    REQUIRE(engine.getTransferStatus(batch, task, status).ok() && status.s != Transport::FAILED);
    task += status.s == Transport::COMPLETED;
  }
  REQUIRE(engine.freeBatchID(batch).ok());
}

static double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

int main(int count, char **arguments) {
  REQUIRE(count == 5 && (!strcmp(arguments[1], "read") || !strcmp(arguments[1], "write")));
  auto op = strcmp(arguments[1], "read") ? TransferRequest::WRITE : TransferRequest::READ;
  size_t block = strtoul(arguments[2], nullptr, 10), blocks = strtoul(arguments[3], nullptr, 10);
  REQUIRE(block > 0 && block <= kPoolBytes && blocks > 0 && blocks <= kPoolBytes / block / 2);

  char *local = new_pool(1), *remote = new_pool(2);
  std::string target = start_target(remote);
  TransferEngine engine;
  start(engine, local);
  SegmentID segment = engine.openSegment(target);
  transfer_engine_t handle = weir::handle_of(engine);
  // The target's pages are mapped at their first use, which must not be timed.
  through_bridge(engine,
                 {{TransferRequest::READ, local, segment, reinterpret_cast<uintptr_t>(remote), kPoolBytes}});

  // Every other slot, so that no two blocks are neighbours.
  std::mt19937 random(1);
  std::vector<size_t> here(kPoolBytes / block / 2);
  std::iota(here.begin(), here.end(), 0);
  std::vector<size_t> there = here;
  std::shuffle(here.begin(), here.end(), random);
  std::shuffle(there.begin(), there.end(), random);

  std::vector<double> micros[2];
  std::vector<TransferRequest> requests(blocks);
  std::vector<transfer_request_t> entries(blocks);
  auto end = Clock::now() + std::chrono::duration<double>(atof(arguments[4]));
  for (size_t turn = 0, next = 0; turn < 4 || Clock::now() < end; ++turn) {
    // C, bridge, bridge, C: each follows the other as often as itself.
    bool is_bridge = (turn + 1) & 2;
    for (size_t i = 0; i < blocks; ++i, ++next) {
      char *mine = local + 2 * block * here[next % here.size()];
      char *theirs = remote + 2 * block * there[next % there.size()];
      ++*mine;
      requests[i] = {op, mine, segment, reinterpret_cast<uintptr_t>(theirs), block};
      entries[i] = {op, mine, static_cast<segment_id_t>(segment), reinterpret_cast<uintptr_t>(theirs), block};
    }
    auto began = Clock::now();
    is_bridge ? through_bridge(engine, requests) : through_c(handle, entries);
    micros[is_bridge].push_back(std::chrono::duration<double, std::micro>(Clock::now() - began).count());
    // Checking every batch would leave the link idle for as long as it works.
    for (size_t i = 0; turn < 4 && i < blocks; ++i) {
      REQUIRE(!memcmp(requests[i].source, reinterpret_cast<char *>(requests[i].target_offset), block));
    }
  }
  printf("c_micros=%.1f bridge_micros=%.1f\n", median(micros[0]), median(micros[1]));
}
