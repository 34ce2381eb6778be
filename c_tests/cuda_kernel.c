// The GPU's copy kernel: its bytes, its guards, and how it is chosen. On the double its source runs on the CPU.
#include <pthread.h>
#include <sys/wait.h>

#include "harness.h"

enum { PORTABLE = 1, DEVICE_MAP = 2 };

static void start_alone(const char *use) {
  setenv("WEIR_GPU_KERNEL", use, 1);
  start_engine(self, "127.0.0.1");
}

static uint64_t launches(void) { return counter(self, "device.kernel_launches"); }

static buffer_t new_pinned_region(size_t size, unsigned flags) {
  buffer_t buffer = new_host_buffer(self, size);
  enter_device();
  if (flags) {
    // The double wants the mode that spoils no capture.
    DEVICE_CALL(cuThreadExchangeStreamCaptureMode, &(int){2});
    DEVICE_CALL(cuMemHostRegister_v2, buffer.start, size, flags);
  }
  register_buffer(buffer, true);
  return buffer;
}

static void unpin(buffer_t buffer) {
  unregister_buffer(buffer);
  DEVICE_CALL(cuMemHostUnregister, buffer.start);
}

static char *contents(buffer_t buffer) {
  char *bytes = malloc(buffer.size);
  CHECK(bytes);
  if (buffer.is_on_device) copy_with_device(bytes, buffer.start, buffer.size);
  return buffer.is_on_device ? bytes : memcpy(bytes, buffer.start, buffer.size);
}

// The descriptors have offsets. Every byte of `to` must be as if they had been copied in order.
static void check_list(buffer_t to, buffer_t from, weir_op_desc_t *descs, size_t count) {
  repaint(&to);
  char *source = contents(from), *expected = contents(to);
  for (size_t i = 0; i < count; i++) {
    memcpy(expected + descs[i].remote_addr, source + descs[i].local_addr, descs[i].len);
    descs[i].local_addr += (uintptr_t)from.start;
    descs[i].remote_addr += (uintptr_t)to.start;
  }
  CHECK_EQ(TransferSync(engine, self->name, WEIR_WRITE, descs, count, BULK_MS), WEIR_SYNC_SUCCESS);
  char *got = contents(to);
  for (size_t at = 0; at < to.size; at++)
    if (got[at] != expected[at]) FAIL("byte %zu of %zu is wrong", at, to.size);
  free(source), free(expected), free(got);
}

// Gives `check` a destination and a source for each route, which it must serve by the kernel alone.
static void on_each_route(size_t size, void (*check)(buffer_t, buffer_t)) {
  start_alone("on");
  buffer_t gpu = new_region(self, size), pinned = new_pinned_region(size, PORTABLE | DEVICE_MAP);
  buffer_t routes[][2] = {{pinned, gpu}, {gpu, pinned}, {new_region(self, size), gpu}};
  long driver_calls = on_double() ? double_count("copy_calls") : 0;
  for (size_t i = 0; i < COUNT(routes); i++) {
    uint64_t before = launches();
    check(routes[i][0], routes[i][1]);
    CHECK(launches() > before);
  }
  if (on_double()) CHECK_EQ(double_count("copy_calls") - driver_calls, launches());
  CHECK_EQ(counter(self, "staging.bytes"), 0);
  unpin(pinned);
}

enum { SHORT_MAX = 66, SLOT = 96, SHORT_COUNT = 16 * 16 * SHORT_MAX };

static void check_short_moves(buffer_t to, buffer_t from) {
  static weir_op_desc_t descs[SHORT_COUNT];
  for (size_t i = 0; i < SHORT_COUNT; i++)
    descs[i] = (weir_op_desc_t){i * SLOT + i % 16, scattered_place(i, SHORT_COUNT) * SLOT + i / 16 % 16, 1 + i / 256};
  check_list(to, from, descs, SHORT_COUNT);
}

TEST(every_alignment_and_short_length) { on_each_route(SHORT_COUNT * SLOT, check_short_moves); }

// Each scale gives a move another number of threads, and the rare long ones are split.
static void check_seeded_moves(buffer_t to, buffer_t from) {
  static weir_op_desc_t descs[3000];
  unsigned seed = 1;
  for (size_t scale = 16; scale <= MIB; scale *= 2) {
    size_t count = 0, step = scale % 3 == 1 ? 16 : 1;
    for (size_t at = 0; count < COUNT(descs); count++) {
      size_t length = 1 + rand_r(&seed) % (rand_r(&seed) % 64 ? scale : 40 * KIB);
      at = (at + rand_r(&seed) % 40 + step - 1) / step * step;
      if (at + length > to.size) break;
      descs[count] = (weir_op_desc_t){rand_r(&seed) % (from.size - length + 1) / step * step, at, length};
      at += length;
    }
    check_list(to, from, descs, count);
  }
}

TEST(seeded_lists_of_every_scale) { on_each_route(MIB, check_seeded_moves); }

TEST(moves_that_depend_on_each_other_keep_their_order) {
  start_alone("on");
  buffer_t one = new_region(self, 8 * KIB), other = new_region(self, 8 * KIB);
  check_list(one, other, (weir_op_desc_t[]){{0, 0, 5000}, {100, 4999, 2000}, {7, 10, 20}}, 3);
  buffer_t first = part_of(one, 0, KIB), last = part_of(one, 2 * KIB, KIB);
  repaint(&first);
  uintptr_t start = (uintptr_t)one.start;
  weir_op_desc_t chain[] = {{start, start + KIB, KIB}, {start + KIB, start + 2 * KIB, KIB}};
  CHECK_EQ(TransferSync(engine, self->name, WEIR_WRITE, chain, 2, BULK_MS), WEIR_SYNC_SUCCESS);
  CHECK_HOLDS(last, first);
  CHECK_EQ(launches(), 0);
  // A long list is halved until the parts are independent.
  weir_op_desc_t twice[128];
  for (size_t i = 0; i < COUNT(twice); i++) twice[i] = (weir_op_desc_t){i * 64, i % 64 * 64, 64};
  check_list(one, other, twice, COUNT(twice));
  CHECK_EQ(launches(), 2);
}

TEST_BOTH_WAYS(both_ends_of_a_stream_use_it) {
  setenv("WEIR_GPU_KERNEL", "on", 1);
  node_t *peer = start_pair();
  CHECK_MOVES(new_move(self, peer, op, 8192, 576));
  // Eight requests, and perhaps a short first one.
  CHECK_WITHIN(launches(), 1, 9);
  CHECK_WITHIN(counter(peer, "device.kernel_launches"), 1, 9);
}

TEST_BOTH_WAYS(a_bad_range_reaches_no_kernel_and_fails_alone) {
  start_alone("on");
  move_t innocent = new_move(self, self, op, 4096, KIB), freed = new_move(self, self, op, 2, 4 * KIB);
  buffer_t beyond = part_of(new_buffer(self, 2 * MIB), 2 * MIB - KIB, KIB + 1);
  move_t too_long = move_between(op, beyond, new_region(self, beyond.size));
  unmap_buffer(freed.remote);
  batch_id_t batches[] = {move_async(innocent), move_async(freed), move_async(too_long)};
  CHECK_EQ(finish_move(innocent, batches[0]), 0);
  CHECK(finish_move(freed, batches[1]) != 0);
  CHECK_SAYS("was it freed");
  CHECK(finish_move(too_long, batches[2]) != 0);
  CHECK_SAYS("ends after 1024 of 1025 bytes");
  CHECK_ARRIVED(innocent);
  CHECK_UNTOUCHED(freed.local);
  CHECK_UNTOUCHED(too_long.remote);
  CHECK_EQ(counter(self, "device.copy_failures"), 2);
  CHECK_WORKS(self, self);
}

TEST_BOTH_WAYS(unregister_and_cancel_stop_copies_within_a_gpu) {
  start_alone("on");
  for (int cut = 0; cut < 3; cut++) {
    move_t move = new_move(self, self, op, 1, 8 * MIB);
    batch_id_t batch = start_endless(move);
    if (cut == 2) CHECK_EQ(weir_cancel(engine, batch), 0);
    buffer_t *ours = cut == 1 ? &move.remote : &move.local;
    if (cut < 2) unregister_buffer(*ours);
    repaint(ours);
    finish_move(move, batch);
    CHECK_UNTOUCHED(*ours);
    if (ours == source_of(&move)) check_holds_none_of(HERE, *destination_of(&move), *ours);
  }
  CHECK_EQ(counter(self, "staging.bytes"), 0);
}

TEST(pageable_memory_is_staged) {
  start_alone("on");
  CHECK_MOVES(move_between(WEIR_WRITE, new_region(self, 64 * KIB), new_pinned_region(64 * KIB, 0)));
  CHECK_EQ(counter(self, "staging.bytes"), MIB);
  CHECK_EQ(launches(), 1);
}

static char choice[512];
static int choice_level;

static void keep_choice(void *unused, int level, const char *line) {
  (void)unused;
  if (!strstr(line, "the copy kernel")) return;
  snprintf(choice, sizeof choice, "%s", line);
  choice_level = level;
}

static void check_logged(int level, const char *words) {
  if (!strstr(choice, words) || choice_level != level) FAIL("the log has \"%s\" at level %d", choice, choice_level);
}

// The trial is part of the first registration.
static void check_choice(const char *use, const char *behaviour, int level, const char *words) {
  setenv("CUDA_DOUBLE_KERNEL", behaviour, 1);
  CHECK_EQ(weir_set_log_callback(keep_choice, NULL, WEIR_LOG_INFO), 0);
  start_alone(use);
  new_region(self, KIB);
  check_logged(level, words);
}

// Gives the launches that it took.
static uint64_t move_pieces(size_t count, size_t size) {
  uint64_t before = launches();
  CHECK_MOVES(new_move(self, self, WEIR_WRITE, count, size));
  return launches() - before;
}

static void check_falls_back(const char *use, const char *behaviour, int level, const char *words) {
  check_choice(use, behaviour, level, words);
  CHECK_EQ(move_pieces(64, 576), 0);
  CHECK(counter(self, "staging.bytes") > 0);
}

TEST(it_can_be_turned_off) { check_falls_back("off", "right", WEIR_LOG_INFO, "is not used: WEIR_GPU_KERNEL is off"); }

TEST_ON_DOUBLE(a_driver_with_no_compiler_copies) {
  check_falls_back("on", "no_compiler", WEIR_LOG_INFO, "is not used: cuda:0: cuModuleLoadData failed");
}
TEST_ON_DOUBLE(an_old_driver_copies) { check_falls_back("on", "old_driver", WEIR_LOG_INFO, "(222)"); }
TEST_ON_DOUBLE(a_full_gpu_copies) { check_falls_back("on", "no_memory", WEIR_LOG_INFO, "cuMemAlloc failed"); }
TEST_ON_DOUBLE(a_wrong_byte_turns_it_off) { check_falls_back("on", "wrong", WEIR_LOG_WARN, "wrong bytes"); }
TEST_ON_DOUBLE(a_stray_byte_turns_it_off) { check_falls_back("auto", "stray", WEIR_LOG_WARN, "wrong bytes"); }
TEST_ON_DOUBLE(a_slow_kernel_is_not_used) { check_falls_back("auto", "slow", WEIR_LOG_INFO, "copies are as fast"); }

TEST_ON_DOUBLE(it_takes_only_the_sizes_at_which_it_won) {
  check_choice("auto", "small_wins", WEIR_LOG_INFO, "is used: it is faster for pieces of up to 1 KiB to the host");
  CHECK_EQ(move_pieces(64, 576), 1);
  CHECK_EQ(move_pieces(64, 2 * KIB), 0);
  CHECK_EQ(move_pieces(7, 576), 0);
  // They would be copied byte by byte.
  CHECK_EQ(move_pieces(61, 577), 0);
}

TEST_ON_DOUBLE(a_failed_launch_turns_it_off) {
  check_choice("on", "right", WEIR_LOG_INFO, "is used");
  CHECK_EQ(move_pieces(64, 576), 1);
  ((void (*)(void))device_function("cudaDoubleTire"))();
  CHECK_EQ(move_pieces(64, 576) + move_pieces(64, 576), 0);
  check_logged(WEIR_LOG_WARN, "cuLaunchKernel failed");
}

TEST_ON_DOUBLE(memory_that_its_context_does_not_reach_is_left_to_the_driver) {
  start_alone("on");
  buffer_t unmapped = new_pinned_region(64 * KIB, PORTABLE), foreign = new_region(self, 64 * KIB);
  ((void (*)(char *))device_function("cudaDoubleDisown"))(foreign.start);
  for (weir_op_t op = WEIR_READ; op <= WEIR_WRITE; op++) {
    repaint(&unmapped), repaint(&foreign);
    CHECK_MOVES(move_between(op, new_region(self, 64 * KIB), unmapped));
    CHECK_MOVES(move_between(op, new_region(self, 64 * KIB), foreign));
  }
  CHECK_EQ(launches(), 0);
  unpin(unmapped);
}

TEST_ON_DOUBLE(each_allocation_is_looked_up_once_for_a_launch) {
  start_alone("on");
  move_t move = new_move(self, self, WEIR_WRITE, 8192, 576);
  long before = double_count("look_ups");
  CHECK_MOVES(move);
  CHECK_WITHIN(launches(), 1, 32);
  CHECK_EQ(double_count("look_ups") - before, 2 * launches());
}

static void hold_gpu(int holds) { ((void (*)(int))device_function("cudaDoubleHoldGpu"))(holds); }

TEST_ON_DOUBLE(a_launch_that_gets_no_multiprocessor_is_revoked) {
  start_alone("on");
  move_t move = new_move(self, self, WEIR_WRITE, 64, 576), next = new_move(self, self, WEIR_WRITE, 64, 576);
  hold_gpu(1);
  batch_id_t batch = move_async(move);
  EVENTUALLY(double_count("held_launches") == 1);
  CHECK_TAKES(0, 999, unregister_buffer(move.remote));
  finish_move(move, batch);
  // The driver copies, and no other launch is tried meanwhile.
  CHECK_MOVES(next);
  CHECK(launches() == 0 && double_count("held_launches") == 1);
  repaint(&move.remote);
  hold_gpu(0);
  CHECK_EQ(move_pieces(64, 576), 1);
  CHECK_EQ(double_count("held_launches"), 0);
  CHECK_UNTOUCHED(move.remote);
}

static void *let_go_of_gpu(void *unused) {
  sleep_ms(30);
  hold_gpu(0);
  return unused;
}

TEST_ON_DOUBLE(a_revoked_launch_keeps_its_list_until_it_has_run) {
  start_alone("on");
  move_t move = new_move(self, self, WEIR_WRITE, 64, 576);
  hold_gpu(1);
  CHECK_MOVES(move);
  pthread_t thread;
  CHECK_EQ(pthread_create(&thread, NULL, let_go_of_gpu, NULL), 0);
  destroy_engine(self);
  CHECK_EQ(double_count("held_launches"), 0);
  CHECK_EQ(pthread_join(thread, NULL), 0);
}

TEST_ON_DOUBLE(only_a_copy_within_the_gpu_takes_many_multiprocessors) {
  start_alone("on");
  buffer_t gpu = new_region(self, MIB), pinned = new_pinned_region(MIB, PORTABLE | DEVICE_MAP);
  CHECK_MOVES(move_between(WEIR_WRITE, gpu, pinned));
  CHECK_EQ(double_count("last_blocks"), 4);
  CHECK_EQ(move_pieces(128, 8 * KIB), 1);
  CHECK_EQ(double_count("last_blocks"), 16);
  unpin(pinned);
}

// Pages that a child shared would be copied at the parent's next write, and the GPU would keep the old list.
TEST_ON_DOUBLE(a_forked_child_shares_no_pinned_page) {
  // QEMU passes over MADV_DONTFORK.
  if (getenv("EMULATOR")) return;
  start_alone("on");
  CHECK_MOVES(move_between(WEIR_WRITE, new_region(self, 64 * KIB), new_pinned_region(64 * KIB, 0)));
  long (*pins_at_hand)(void) = (long (*)(void))device_function("cudaDoublePinsAtHand");
  CHECK_EQ(pins_at_hand(), 4);
  pid_t child = fork();
  if (!child) _exit(pins_at_hand());
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(status, 0);
}
