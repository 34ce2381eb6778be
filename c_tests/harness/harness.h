// What every test program shares. Each case runs in a process of its own, on the link that the
// command line names, and starts its peers as further processes.
#ifndef HARNESS_H
#define HARNESS_H

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include "weir.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NOTICE(text) ((notify_msg_t){"sender", (char *)(text)})

// ---- Cases (cases.c) ----

#define TEST(name) CASE(name, false)
// Two cases, whose body sees `op`.
#define TEST_BOTH_WAYS(name) CASE_BOTH_WAYS(name, false)
// The same, run several times on a stream: only a cut that falls inside a chunk tries the fence.
#define TEST_CUT(name) CASE_BOTH_WAYS(name, true)

// Not run on RDMA: what it tests comes before any link is used, and the guest is slow.
#define TEST_ON_STREAMS(name)                                 \
  static void test_##name(void);                              \
  __attribute__((constructor)) static void add_##name(void) { \
    add_stream_case(#name, test_##name);                      \
  }                                                           \
  static void test_##name(void)

// It needs a fault or a count of the device's double. On a real device a note says that it is left out.
#define TEST_ON_DOUBLE(name)                                  \
  static void test_##name(void);                              \
  __attribute__((constructor)) static void add_##name(void) { \
    add_double_case(#name, test_##name);                      \
  }                                                           \
  static void test_##name(void)

// Too long for every run, or a measurement. It runs only if the filter has "soak" in it, and what it
// writes to standard error is shown.
#define SOAK(name)                                            \
  static void soak_##name(void);                              \
  __attribute__((constructor)) static void add_##name(void) { \
    add_soak_case("soak_" #name, soak_##name);                \
  }                                                           \
  static void soak_##name(void)

#define CASE(name, is_cut)                                                                            \
  static void test_##name(void);                                                                      \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, test_##name, is_cut); } \
  static void test_##name(void)
#define CASE_BOTH_WAYS(name, is_cut)                      \
  static void both_##name(weir_op_t op);                  \
  CASE(name##_read, is_cut) { both_##name(WEIR_READ); }   \
  CASE(name##_write, is_cut) { both_##name(WEIR_WRITE); } \
  static void both_##name(weir_op_t op)

void add_case(const char *name, void (*body)(void), bool is_cut);
void add_stream_case(const char *name, void (*body)(void));
void add_double_case(const char *name, void (*body)(void));
void add_soak_case(const char *name, void (*body)(void));

// "tcp", "shm" or "rdma".
extern const char *link_name;
// As on the command line: the link, and then "+cuda" or "+ascend" for device memory.
extern const char *setting_name;
bool on_rdma(void);
// The link is "tcp", and every engine has a key.
bool on_tls(void);
// The link is "shm", and every engine has WEIR_GPU_RING on. Elsewhere it is off.
bool on_ring(void);
// On the ring, an engine that has staged a byte fails its case, unless this is called before it starts.
void allow_staging(void);

// The emulated guest is about a hundred times slower than a stream, so it gets other sizes and limits.
#define BY_LINK(stream, rdma) (on_rdma() ? (rdma) : (stream))
// For what must end but has no promised time. Below MC_TRANSFER_TIMEOUT, so that no timeout can stand in.
#define PATIENCE_MS 25000
// For bulk transfers.
#define BULK_MS BY_LINK(45000, 120000)
// For a call that never waits for a peer. The promise is 1 s.
#define PROMPT_MS BY_LINK(1000, 3000)

// ---- Checks (checks.c). A failed one ends its process, and so the case. ----

#define HERE __FILE__, __LINE__
#define FAIL(...) fail_at(HERE, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_EQ(got, want) check_range(HERE, #got, (int64_t)(got), (int64_t)(want), NULL)
#define CHECK_WITHIN(got, least, most) \
  check_range(HERE, #got, (int64_t)(got), (int64_t)(least), &(int64_t){(int64_t)(most)})
// weir_last_error contains `words`.
#define CHECK_SAYS(words) check_says(HERE, words)
// The call gives `code`, and leaves a new sentence with `words` in it.
#define CHECK_FAILS(call, code, words) (forget_last_error(), CHECK_EQ(call, code), CHECK_SAYS(words))
#define CHECK_TAKES(least_ms, most_ms, statement)         \
  do {                                                    \
    int64_t began_ms = now_ms();                          \
    statement;                                            \
    CHECK_WITHIN(now_ms() - began_ms, least_ms, most_ms); \
  } while (0)
#define CHECK_PROMPT(statement) CHECK_TAKES(0, PROMPT_MS, statement)
#define EVENTUALLY(condition)                                                   \
  for (int64_t deadline_ms = now_ms() + PATIENCE_MS; !(condition); sleep_ms(1)) \
  (now_ms() < deadline_ms ? (void)0 : FAIL("never came true: %s", #condition))

__attribute__((format(printf, 3, 4))) _Noreturn void fail_at(const char *file, int line, const char *format,
                                                             ...);
void check_range(const char *file, int line, const char *what, int64_t got, int64_t least,
                 const int64_t *most);
void check_says(const char *file, int line, const char *words);
void forget_last_error(void);
int64_t now_ms(void);
void sleep_ms(int ms);
// Drops the caller's MC_* and WEIR_* variables but WEIR_LOG, which would change what a case means.
void clear_settings(void);

// ---- What this process holds (usage.c) ----

// Calls `visit`, if there is one, with each number in the folder, and gives how many there are.
int count_entries(const char *path, void (*visit)(int));
int threads(void);
int descriptors(void);
// Allocated and not yet freed.
int64_t heap_bytes(void);
// A size in /proc/self/status, such as "RssAnon".
int64_t status_bytes(const char *field);
// Lowers "VmHWM" to what is resident now, and gives that.
int64_t restart_peak(void);

// ---- Processes and their engines (nodes.c) ----

#define NAME_BYTES 64

typedef struct {
  pid_t pid;
  int socket;
  // What peers open. It outlives the process.
  char name[NAME_BYTES];
} node_t;

// The case's own process. Whatever takes a node takes this one too.
extern node_t *const self;
// The engine of the process that the code runs in.
extern transfer_engine_t engine;

// Starts an engine here and one in a new process, both with the link installed, and gives the peer.
node_t *start_pair(void);
node_t *start_peer(void);
// The steps of start_peer, for a case that needs something else between them.
node_t *spawn_process(void);
void create_engine(node_t *node, const char *name);
void install_link(node_t *node);
void start_engine(node_t *node, const char *name);
void destroy_engine(node_t *node);

// Runs `function(argument)` in a node. The argument is copied there and back.
#define RUN_IN(node, function, argument) run_in(node, function, argument, sizeof *(argument))
void run_in(node_t *node, void (*function)(void *), void *argument, size_t size);
// The halves of run_in, for a peer that works while the case does.
void begin_in(node_t *peer, void (*function)(void *), const void *argument, size_t size);
void finish_in(node_t *peer, void *argument, size_t size);

// Returns once every thread of the peer has stopped.
void freeze(node_t *peer);
// And then lets its streams fill up or run dry, which is the harder case. No check depends on that.
void freeze_and_settle(node_t *peer);
void thaw(node_t *peer);
// Destroys the peer's engine and lets it exit.
void stop_peer(node_t *peer);
// Gives the wait status.
int end_peer_with(node_t *peer, int signal);
void kill_peer(node_t *peer);

// The most threads that an engine starts later, for Weir peers on the link under test.
int first_use_threads(void);
uint64_t counter(node_t *node, const char *name);
segment_id_t open_peer(const node_t *peer);

// For cases.c.
void serve_case(int socket);
void stop_nodes(void);

// ---- Accelerators (devices.c) ----

// "cuda" or "ascend" if new buffers are device memory, else NULL.
extern const char *memory_name;
bool on_device(void);
bool on_cuda(void);
// Whether the runtime is a test double.
bool on_double(void);
long double_count(const char *name);
// The copies that this process's double is meant to have refused by the end.
extern long expected_refusals;
// What the case itself has taken with cuMemAddressReserve in this process.
extern long own_reserved_bytes;

// Calls the runtime, and checks that it gives 0. Every argument is an integer or a pointer.
#define DEVICE_CALL(name, ...) CHECK_EQ(((int (*)())device_function(#name))(__VA_ARGS__), 0)
void *device_function(const char *name);
// Gives the calling thread a context.
void enter_device(void);
char *allocate_on_device(size_t size);
void free_on_device(char *start);
void copy_with_device(char *to, const char *from, size_t size);
// The engine has gone, and has left nothing with the runtime.
void check_device_is_released(void);

// ---- Memory (buffers.c) ----

// Every buffer starts with its own stretch of one endless pattern, so a byte in the wrong place shows.
typedef struct {
  node_t *owner;
  char *start;
  size_t size;
  // Where in the pattern its first byte is.
  uint64_t origin;
  bool is_on_device;
} buffer_t;

// Not registered, and with an inaccessible page on each side.
buffer_t new_buffer(node_t *owner, size_t size);
// The same, even if the others are on a device.
buffer_t new_host_buffer(node_t *owner, size_t size);
// Registered and open to peers.
buffer_t new_region(node_t *owner, size_t size);
buffer_t part_of(buffer_t buffer, size_t offset, size_t size);
void register_buffer(buffer_t buffer, bool remote_accessible);
// Checks that it gives 0 in time.
void unregister_buffer(buffer_t buffer);
void unmap_buffer(buffer_t buffer);
// Refills it with a stretch of the pattern that nothing else has.
void repaint(buffer_t *buffer);

// Every byte is what `source` was filled with.
#define CHECK_HOLDS(buffer, source) check_holds(HERE, buffer, source)
#define CHECK_UNTOUCHED(buffer) check_holds(HERE, buffer, buffer)
void check_holds(const char *file, int line, buffer_t buffer, buffer_t source);

// For moves.c. A block of an ordered buffer pairs with its scattered place in the other one.
size_t scattered_place(size_t block, size_t blocks);
void check_blocks(const char *file, int line, buffer_t buffer, buffer_t source, size_t block,
                  bool is_ordered);
void check_holds_none_of(const char *file, int line, buffer_t buffer, buffer_t source);

// ---- Transfers (moves.c) ----

// The owner of `local` reads or writes all of `remote`. Blocks are in order locally and scattered remotely.
typedef struct {
  weir_op_t op;
  buffer_t local, remote;
  size_t block;
  char target[NAME_BYTES];
} move_t;

// Between two new regions.
move_t new_move(node_t *initiator, node_t *target, weir_op_t op, size_t blocks, size_t block);
// In one block.
move_t move_between(weir_op_t op, buffer_t local, buffer_t remote);
buffer_t *source_of(move_t *move);
buffer_t *destination_of(move_t *move);
size_t blocks_of(move_t move);
weir_op_desc_t desc_of(move_t move, size_t block);
// Writes one descriptor for each block, and gives their number.
size_t describe(move_t move, weir_op_desc_t *descs);
// For Mooncake's calls. Opens the target's segment.
transfer_request_t request_of(move_t move, size_t block);

// TransferSync's result.
uint32_t move_sync(move_t move, int32_t timeout_ms);
// weir_transfer_async's batch.
batch_id_t move_async(move_t move);
// The batch of a submitTransfer from this process, or of a submitTransferWithNotify if there is a `notice`.
batch_id_t submit_move(move_t move, const char *notice);
// weir_wait's result. Frees the batch.
int finish_move(move_t move, batch_id_t batch);

// A move of one large block, for start_endless.
move_t new_large_move(node_t *initiator, node_t *target, weir_op_t op);
// Repeats the move ENDLESS_TASKS times, which takes many seconds, and returns once bytes are arriving.
batch_id_t start_endless(move_t move);
// A stream carries a refused write all the same, and the guest's is slow. A real GPU ring is very fast.
#define ENDLESS_TASKS (on_rdma() && on_device() ? 48u : on_ring() && !on_double() ? 32768u : 512u)

// Connects to the peer and freezes it. The move can make no progress until the thaw: a NIC would
// serve it, but the key of a new region must be asked for.
move_t new_stuck_move(node_t *peer, weir_op_t op);

// Of a batch of this process.
int status_of(batch_id_t batch, size_t task);
size_t count_status(batch_id_t batch, size_t tasks, int status);

// `ours`, one of the move's buffers, was repainted when Weir had let go of it. It has not changed
// since, and has not reached the other side.
#define CHECK_CANARY(move, ours) check_canary(HERE, move, ours)
void check_canary(const char *file, int line, move_t move, buffer_t ours);

// Nothing was sent twice. This also shows a socket call on unmapped memory, which fails without a
// crash. RDMA can stop posted work only by replacing the queue pair, so it does send again.
// A burst that waits for a device is put back too.
#define CHECK_STREAM_SURVIVED(initiator) CHECK(on_rdma() || on_device() || counter(initiator, "slices.replayed") == 0)

// The bytes that the node has read or written over the link under test.
uint64_t carried(node_t *node, weir_op_t op);
// No other link has carried or served a byte, and no completion queue has overrun.
void check_other_links_idle(node_t *node);

// Every byte is in place, and came over the right link.
#define CHECK_ARRIVED(move) check_arrived(HERE, move)
// TransferSync succeeds, and CHECK_ARRIVED.
#define CHECK_MOVES(move) check_moves(HERE, move)
// A read and a write between new regions arrive.
#define CHECK_WORKS(initiator, target) check_works(HERE, initiator, target)
void check_arrived(const char *file, int line, move_t move);
void check_moves(const char *file, int line, move_t move);
void check_works(const char *file, int line, node_t *initiator, node_t *target);

#endif
