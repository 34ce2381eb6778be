// Far more peers, regions and descriptors than a real job has, and the refusals past the limits.
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#include "harness.h"

#define CROWD_PROCESSES 10
#define CROWD_MAX 100

struct member {
  buffer_t block, far_block;
  char name[NAME_BYTES];
};

// Starts one more engine in this process, which reads `far_block` from `name` and leaves its own name there.
static void join_here(void *argument) {
  struct member *member = argument;
  start_engine(self, "127.0.0.1");
  register_buffer((buffer_t){.owner = self, .start = member->block.start, .size = member->block.size}, true);
  weir_op_desc_t desc = {(uintptr_t)member->block.start, (uintptr_t)member->far_block.start, member->block.size};
  CHECK_EQ(TransferSync(engine, member->name, WEIR_READ, &desc, 1, PATIENCE_MS), WEIR_SYNC_SUCCESS);
  strcpy(member->name, self->name);
}

static void serve_crowd(size_t per_process) {
  struct rlimit files;
  CHECK_EQ(getrlimit(RLIMIT_NOFILE, &files), 0);
  files.rlim_cur = files.rlim_max;
  CHECK_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
  size_t count = CROWD_PROCESSES * per_process, block = 4 * KIB;
  node_t *processes[CROWD_PROCESSES];
  for (size_t i = 0; i < CROWD_PROCESSES; i++) processes[i] = spawn_process();
  start_engine(self, "127.0.0.1");
  buffer_t lent = new_region(self, count * block), gathered = new_region(self, count * block);
  int idle_threads = threads(), idle_descriptors = descriptors() - CROWD_PROCESSES;
  int64_t idle_heap = heap_bytes();

  // Each peer reads its block, and then all blocks are read back at once.
  static transfer_request_t requests[CROWD_PROCESSES * CROWD_MAX];
  for (size_t i = 0; i < count; i++) {
    node_t *process = processes[i % CROWD_PROCESSES];
    struct member member = {new_buffer(process, block), part_of(lent, i * block, block), ""};
    strcpy(member.name, self->name);
    RUN_IN(process, join_here, &member);
    requests[i] = (transfer_request_t){WEIR_READ, gathered.start + i * block, openSegment(engine, member.name),
                                       (uintptr_t)member.block.start, block};
  }
  batch_id_t batch = allocateBatchID(engine, count);
  CHECK_EQ(submitTransfer(engine, batch, requests, count), 0);
  CHECK_EQ(weir_wait(engine, batch, BULK_MS), 0);
  CHECK_HOLDS(gathered, lent);
  CHECK_EQ(carried(self, WEIR_READ), lent.size);
  CHECK_EQ(counter(self, "stream.connections"), 2 * count);
  CHECK_WITHIN(threads(), idle_threads, idle_threads + first_use_threads());
  EVENTUALLY(descriptors() == idle_descriptors + CROWD_PROCESSES + 2 * (int)count);
  int64_t heap_per_peer = (heap_bytes() - idle_heap) / (int64_t)count;
  fprintf(stderr, "%zu peers: %d threads, %lld bytes of heap each\n", count, threads(), (long long)heap_per_peer);
  CHECK_WITHIN(heap_per_peer, 0, 64 * KIB);

  for (size_t i = 0; i < CROWD_PROCESSES; i++) kill_peer(processes[i]);
  EVENTUALLY(counter(self, "stream.connections") + counter(self, "rdma.endpoints") == 0);
  EVENTUALLY(descriptors() == idle_descriptors);
}

// On shared memory, where each takes longer, a thousand are left to the soak.
TEST_ON_STREAMS(many_peers_cost_no_thread) { serve_crowd(strcmp(link_name, "shm") ? CROWD_MAX : CROWD_MAX / 5); }

SOAK(many_peers) { serve_crowd(BY_LINK(CROWD_MAX, 10)); }

// Every other `size` bytes of the buffer are a region, so that no two are adjacent.
struct stripes {
  buffer_t buffer;
  size_t size;
};

static void register_stripes_here(void *argument) {
  struct stripes *stripes = argument;
  for (size_t at = 0; at < stripes->buffer.size; at += 2 * stripes->size) {
    CHECK_EQ(registerLocalMemory(engine, stripes->buffer.start + at, stripes->size, "cpu:0", true), 0);
  }
}

static void unregister_stripes_here(void *argument) {
  struct stripes *stripes = argument;
  for (size_t at = 0; at < stripes->buffer.size; at += 2 * stripes->size) {
    CHECK_EQ(unregisterLocalMemory(engine, stripes->buffer.start + at), 0);
  }
}

static void move_between_regions(node_t *peer, size_t count) {
  enum { SIZE = 64 };
  struct stripes ours = {new_buffer(self, 2 * SIZE * count), SIZE};
  struct stripes theirs = {new_buffer(peer, 2 * SIZE * count), SIZE};
  weir_op_desc_t *descs = calloc(count, sizeof *descs);
  CHECK(descs);
  for (size_t i = 0; i < count; i++) {
    descs[i] = (weir_op_desc_t){(uintptr_t)ours.buffer.start + 2 * SIZE * i,
                                (uintptr_t)theirs.buffer.start + 2 * SIZE * scattered_place(i, count), SIZE};
  }
  int64_t began = now_ms();
  register_stripes_here(&ours);
  int64_t registered = now_ms();
  RUN_IN(peer, register_stripes_here, &theirs);
  int64_t moving = now_ms();
  CHECK_EQ(TransferSync(engine, peer->name, WEIR_READ, descs, count, BULK_MS), WEIR_SYNC_SUCCESS);
  int64_t moved = now_ms();
  for (size_t i = 0; i < count; i++) {
    CHECK_HOLDS(part_of(ours.buffer, 2 * SIZE * i, SIZE),
                part_of(theirs.buffer, 2 * SIZE * scattered_place(i, count), SIZE));
    CHECK_UNTOUCHED(part_of(ours.buffer, 2 * SIZE * i + SIZE, SIZE));
  }
  weir_segment_t *segment;
  CHECK_EQ(weir_describe_segment(engine, open_peer(peer), true, 0, &segment), 0);
  CHECK_EQ(segment->buffer_count, count);
  weir_free(segment);

  int64_t unregistering = now_ms();
  unregister_stripes_here(&ours);
  fprintf(stderr, "%zu regions: %lld ms to register, %lld to read them all, %lld to unregister\n", count,
          (long long)(registered - began), (long long)(moved - moving), (long long)(now_ms() - unregistering));
  RUN_IN(peer, unregister_stripes_here, &theirs);
  CHECK_EQ(counter(self, "regions") + counter(peer, "regions"), 0);
  free(descs);
}

TEST_ON_STREAMS(a_hundred_thousand_regions) { move_between_regions(start_pair(), 100000); }

SOAK(time_by_regions) {
  node_t *peer = start_pair();
  for (size_t count = BY_LINK(25000, 2500); count <= BY_LINK(200000, 10000); count *= 2) {
    move_between_regions(peer, count);
  }
}

// What docs/promises.md gives for a descriptor in flight.
#define DESCRIPTOR_BYTES_MAX 80

// Reads `count` scattered blocks in one batch, `per_submit` at a time. Gives the most memory that it took.
static int64_t read_in_one_batch(node_t *peer, size_t count, size_t per_submit) {
  move_t move = new_move(self, peer, WEIR_READ, count, 16);
  transfer_request_t *requests = calloc(count, sizeof *requests), first = request_of(move, 0);
  CHECK(requests);
  for (size_t i = 0; i < count; i++) {
    weir_op_desc_t desc = desc_of(move, i);
    requests[i] = (transfer_request_t){WEIR_READ, (void *)desc.local_addr, first.target_id, desc.remote_addr, 16};
  }
  int64_t before = restart_peak(), heap_before = heap_bytes(), began = now_ms();
  clock_t cpu_before = clock();
  batch_id_t batch = allocateBatchID(engine, count);
  // So that all of it is queued at once.
  if (!on_rdma()) freeze(peer);
  for (size_t i = 0; i < count; i += per_submit) CHECK_EQ(submitTransfer(engine, batch, requests + i, per_submit), 0);
  thaw(peer);
  CHECK_EQ(weir_wait(engine, batch, -1), 0);
  int64_t took = now_ms() - began, peak = status_bytes("VmHWM") - before;
  double cpu_ns = 1e9 * (clock() - cpu_before) / CLOCKS_PER_SEC;
  fprintf(stderr, "%zu descriptors, %zu in each submit: %lld ms; %.0f ns of CPU and %lld bytes each\n", count,
          per_submit, (long long)took, cpu_ns / count, (long long)(peak / count));
  CHECK_EQ(count_status(batch, count, STATUS_COMPLETED), count);
  CHECK_EQ(freeBatchID(engine, batch), 0);
  CHECK_ARRIVED(move);
  EVENTUALLY(heap_bytes() < heap_before + (int64_t)MIB);
  free(requests);
  return peak;
}

TEST_ON_STREAMS(a_batch_of_3500000_descriptors) {
  CHECK_WITHIN(read_in_one_batch(start_pair(), 3500000, 3500000), 0, 3500000 * DESCRIPTOR_BYTES_MAX);
}

SOAK(time_and_memory_by_descriptors) {
  node_t *peer = start_pair();
  size_t most = BY_LINK(3500000, 350000);
  for (size_t count = most / 8; count <= most; count *= 2) read_in_one_batch(peer, count, count);
}

SOAK(one_descriptor_in_each_submit) {
  setenv("MC_TRANSFER_TIMEOUT", "600", 1);
  node_t *peer = start_pair();
  size_t most = BY_LINK(100000, 10000);
  for (size_t count = most / 4; count <= most; count *= 2) read_in_one_batch(peer, count, 1);
}

static void open_batches(int count, transfer_request_t *requests, size_t length, bool with_notice) {
  for (int i = 0; i < count; i++) {
    batch_id_t batch = allocateBatchID(engine, length);
    CHECK_EQ(with_notice ? submitTransferWithNotify(engine, batch, requests, length, NOTICE("done"))
                         : submitTransfer(engine, batch, requests, length),
             0);
  }
}

TEST_ON_STREAMS(a_notice_that_waits_for_its_data_takes_under_a_kilobyte) {
  enum { BATCHES = 20000 };
  node_t *peer = start_pair();
  transfer_request_t request = request_of(new_move(self, peer, WEIR_READ, 1, 16), 0);
  freeze(peer);
  int64_t before = heap_bytes();
  open_batches(BATCHES, &request, 1, false);
  int64_t between = heap_bytes();
  open_batches(BATCHES, &request, 1, true);
  int64_t plain = (between - before) / BATCHES, more = (heap_bytes() - between) / BATCHES - plain;
  fprintf(stderr, "%lld bytes for a waiting batch, and %lld for its notice\n", (long long)plain, (long long)more);
  CHECK(more <= 1000);
}

TEST_ON_STREAMS(a_batch_that_waits_for_its_notice_takes_under_4_kib) {
  enum { BATCHES = 10000 };
  node_t *listener = start_pair(), *source = start_peer();
  // The first request chooses who gets the notice.
  transfer_request_t requests[] = {{.target_id = open_peer(listener)},
                                   request_of(new_move(self, source, WEIR_READ, 1, 16), 0)};
  freeze(listener);
  int64_t before = heap_bytes();
  open_batches(BATCHES, requests, 2, true);
  EVENTUALLY(carried(self, WEIR_READ) == BATCHES * 16);
  // The control thread begins its tasks in order, so every notice is on its way once this one has arrived.
  CHECK_EQ(genNotifyInEngine(engine, requests[1].target_id, NOTICE("last")), 0);
  int64_t each = (heap_bytes() - before) / BATCHES;
  fprintf(stderr, "%lld bytes for each\n", (long long)each);
  CHECK_WITHIN(each, 0, 4 * KIB);
}

// Reading it is a crash, which shows without a clock that a refusal did no work first.
static void *unreadable(size_t size) {
  void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(start != MAP_FAILED);
  return start;
}

TEST_ON_STREAMS(too_many_descriptors_are_refused_unread) {
  node_t *peer = start_pair();
  size_t count = ((size_t)1 << 24) + 1;
  void *array = unreadable(count * sizeof(transfer_request_t));
  batch_id_t batch = allocateBatchID(engine, count), never;
  CHECK_FAILS(submitTransfer(engine, batch, array, count), 2, "at most 16777216");
  CHECK_FAILS(weir_transfer_async(engine, peer->name, WEIR_READ, array, count, &never), WEIR_ERR_LIMIT,
              "at most 16777216");
  CHECK_FAILS(TransferSync(engine, peer->name, WEIR_READ, array, count, PATIENCE_MS),
              WEIR_SYNC_RESOURCE_EXHAUSTED, "at most 16777216");
  CHECK_WORKS(self, peer);
}

TEST_ON_STREAMS(too_many_regions_are_refused_unread) {
  start_engine(self, "127.0.0.1");
  size_t count = 3000000;
  CHECK_FAILS(registerLocalMemoryBatch(engine, unreadable(count * sizeof(buffer_entry_t)), count, "cpu:0"),
              WEIR_ERR_LIMIT, "at most 262144");
}

TEST_ON_STREAMS(a_call_too_large_for_its_timeout_is_refused_unread) {
  move_t move = new_move(self, start_pair(), WEIR_WRITE, 8192, 16);
  size_t count = 3500000;
  weir_op_desc_t *descs = unreadable(count * sizeof *descs);
  CHECK_EQ(mprotect(descs, blocks_of(move) * sizeof *descs, PROT_READ | PROT_WRITE), 0);
  describe(move, descs);
  CHECK_FAILS(TransferSync(engine, move.target, move.op, descs, count, 10), WEIR_SYNC_TIMEOUT, "none was sent");
  CHECK_UNTOUCHED(move.remote);
  CHECK_MOVES(move);
}

static weir_op_desc_t *repeated(weir_op_desc_t desc, size_t count) {
  weir_op_desc_t *descs = calloc(count, sizeof *descs);
  CHECK(descs);
  for (size_t i = 0; i < count; i++) descs[i] = desc;
  return descs;
}

SOAK(how_late_a_huge_call_times_out) {
  move_t move = new_stuck_move(start_pair(), WEIR_READ);
  size_t count = 3500000;
  weir_op_desc_t *descs = repeated(desc_of(move, 0), count);
  for (int timeout_ms = 10; timeout_ms < 500; timeout_ms += 1 + timeout_ms / 4) {
    int64_t began = now_ms();
    CHECK_EQ(TransferSync(engine, move.target, move.op, descs, count, timeout_ms), WEIR_SYNC_TIMEOUT);
    fprintf(stderr, "a timeout of %d ms took %lld\n", timeout_ms, (long long)(now_ms() - began));
  }
  free(descs);
}

// As `ulimit -v` does. A negative size lifts the limit.
static void leave_memory(int64_t bytes) {
  struct rlimit limit;
  CHECK_EQ(getrlimit(RLIMIT_AS, &limit), 0);
  limit.rlim_cur = bytes < 0 ? limit.rlim_max : (rlim_t)(status_bytes("VmSize") + bytes);
  CHECK_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

// So that what is freed counts as left, and no thread has addresses in reserve. It comes before any thread.
static void keep_no_spare_memory(void) { CHECK(mallopt(M_ARENA_MAX, 1) && mallopt(M_MMAP_THRESHOLD, 64 * KIB)); }

// Each round leaves more memory, so that each of the call's lists is in turn the one that does not fit. The steps
// are small, so that in some round the lists fit and leave next to nothing.
static void check_runs_out_at_each_step(void) {
  keep_no_spare_memory();
  move_t move = new_move(self, start_pair(), WEIR_READ, 1, 16);
  // These start whatever threads and streams a large call needs.
  for (int i = 0; i < 3; i++) CHECK_MOVES(new_move(self, move.remote.owner, WEIR_READ, 8, MIB));
  size_t count = 600000, refusals = 0;
  weir_op_desc_t *descs = repeated(desc_of(move, 0), count);
  for (uint32_t result = WEIR_SYNC_RESOURCE_EXHAUSTED; result != WEIR_SYNC_SUCCESS; refusals++) {
    leave_memory((refusals + 1) * 512 * KIB);
    result = TransferSync(engine, move.target, move.op, descs, count, BULK_MS);
    leave_memory(-1);
    if (result != WEIR_SYNC_SUCCESS) CHECK_EQ(result, WEIR_SYNC_RESOURCE_EXHAUSTED), CHECK_SAYS("out of memory");
    CHECK_EQ(counter(self, "descriptors.waiting"), 0);
  }
  CHECK(refusals > 35);
  CHECK_ARRIVED(move);
  free(descs);
}

TEST_ON_STREAMS(a_transfer_is_refused_for_lack_of_memory) { check_runs_out_at_each_step(); }

TEST_ON_STREAMS(a_transfer_on_four_lanes_is_refused_for_lack_of_memory) {
  setenv("WEIR_LANES", "4", 1);
  check_runs_out_at_each_step();
}

TEST_ON_STREAMS(regions_are_refused_for_lack_of_memory) {
  keep_no_spare_memory();
  start_engine(self, "127.0.0.1");
  static buffer_entry_t entries[200000];
  for (size_t i = 0; i < COUNT(entries); i++) entries[i] = (buffer_entry_t){&entries[i], 1};
  leave_memory(8 * MIB);
  CHECK_FAILS(registerLocalMemoryBatch(engine, entries, COUNT(entries), "cpu:0"), WEIR_ERR_LIMIT, "out of memory");
  leave_memory(-1);
  CHECK_EQ(counter(self, "regions"), 0);
}

static void keep_no_spare_memory_here(void *unused) { (void)unused, keep_no_spare_memory(); }

static void leave_memory_here(void *bytes) { leave_memory(*(int64_t *)bytes); }

TEST_ON_STREAMS(notices_are_refused_for_lack_of_memory) {
  node_t *peer = spawn_process();
  run_in(peer, keep_no_spare_memory_here, NULL, 0);
  start_engine(self, "127.0.0.1");
  start_engine(peer, "127.0.0.1");
  static char text[512 * KIB];
  weir_notice_t notice = {"", 0, text, sizeof text};
  CHECK_EQ(weir_notify(engine, peer->name, notice), 0);
  RUN_IN(peer, leave_memory_here, &(int64_t){24 * MIB});
  int result;
  do result = weir_notify(engine, peer->name, notice);
  while (result == 0);
  CHECK_EQ(result, WEIR_ERR_LIMIT);
  CHECK_WITHIN(counter(peer, "notices.received"), 2, 48);
}

TEST_ON_STREAMS(the_region_past_the_limit_is_refused) {
  node_t *peer = start_pair();
  move_t move = new_move(self, peer, WEIR_READ, 8, KIB);
  struct stripes stripes = {new_buffer(self, 2 * (262144 - 1)), 1};
  register_stripes_here(&stripes);
  char *gap = stripes.buffer.start + 1;
  CHECK_PROMPT(CHECK_FAILS(registerLocalMemory(engine, gap, 1, "cpu:0", true), WEIR_ERR_LIMIT, "at most 262144"));
  CHECK_MOVES(move);
  CHECK_EQ(unregisterLocalMemory(engine, stripes.buffer.start), 0);
  CHECK_EQ(registerLocalMemory(engine, gap, 1, "cpu:0", true), 0);
}

TEST_ON_STREAMS(the_batch_past_the_limit_is_refused) {
  node_t *peer = start_pair();
  batch_id_t last = INVALID_BATCH;
  for (size_t i = 0; i < (size_t)1 << 20; i++) CHECK((last = allocateBatchID(engine, 1)) != INVALID_BATCH);
  CHECK_PROMPT(CHECK_FAILS(allocateBatchID(engine, 1), INVALID_BATCH, "at most 1048576"));
  CHECK_WORKS(self, peer);
  CHECK_EQ(freeBatchID(engine, last), 0);
  CHECK(allocateBatchID(engine, 1) != INVALID_BATCH);
}
