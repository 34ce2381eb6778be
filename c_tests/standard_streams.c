// Descriptors 0 to 2 are the host's, which may leave them full or closed.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "harness.h"

// So that a check that fails can still say so.
static void move_own_output(void) {
  stderr = fdopen(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3), "w");
  setbuf(stderr, NULL);
}

static void log_a_warning(void) { CHECK_EQ(openSegment(engine, ""), -1); }

static void fill_standard_error(void) {
  int flags = fcntl(STDERR_FILENO, F_GETFL);
  fcntl(STDERR_FILENO, F_SETFL, flags | O_NONBLOCK);
  static const char zeros[KIB];
  for (size_t size = sizeof zeros; size; size /= 2) {
    while (write(STDERR_FILENO, zeros, size) > 0) {
    }
  }
  fcntl(STDERR_FILENO, F_SETFL, flags);
}

// Reads all that has come, and gives whether `words` have come by now.
static bool has_come(int reader, const char *words) {
  static char text[64 * KIB];
  static size_t length;
  char piece[4 * KIB];
  for (ssize_t size; (size = read(reader, piece, sizeof piece)) > 0;) {
    for (ssize_t i = 0; i < size && length < sizeof text - 1; i++) {
      if (piece[i]) text[length++] = piece[i];
    }
  }
  return strstr(text, words);
}

// As a caller with a key did before TLS, which every engine refuses.
static void call_to_be_refused(void) {
  int caller = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in to = {AF_INET, htons(atoi(strchr(self->name, ':') + 1)), {htonl(INADDR_LOOPBACK)}, {0}};
  CHECK(connect(caller, &to, sizeof to) == 0 && write(caller, "WEIRAUTH", 8) == 8);
  CHECK_EQ(read(caller, &(char){0}, 1), 1);
  close(caller);
}

static void check_full_log(int reader, int writer) {
  CHECK(reader >= 0 && writer >= 0 && fcntl(reader, F_SETFL, O_NONBLOCK) == 0);
  setenv("WEIR_LOG", "warning", 1);
  node_t *peer = start_pair();
  move_t refused = new_move(self, peer, WEIR_READ, 1, KIB);
  unregister_buffer(refused.remote);
  move_own_output();
  dup2(writer, STDERR_FILENO);

  // A terminal makes some room again by itself.
  EVENTUALLY((fill_standard_error(), log_a_warning(), counter(self, "log.dropped_lines") > 0));
  batch_id_t batch = move_async(refused);
  CHECK_PROMPT(CHECK(finish_move(refused, batch) < 0));
  call_to_be_refused();
  EVENTUALLY(counter(self, "access.refusals") == 1);
  CHECK_WORKS(peer, self);
  CHECK(isatty(STDERR_FILENO) || counter(self, "log.dropped_lines") > 1);
  EVENTUALLY((log_a_warning(), has_come(reader, "earlier lines were lost")));

  // A reader that only now and then makes room holds nothing up either.
  int64_t waited_ms = 0;
  for (int round = 0; round < 20; round++) {
    has_come(reader, "");
    log_a_warning();
    fill_standard_error();
    int64_t began = now_ms();
    log_a_warning();
    waited_ms += now_ms() - began;
  }
  CHECK_WITHIN(waited_ms, 0, PROMPT_MS);
  CHECK_EQ(fcntl(STDERR_FILENO, F_GETFL) & O_NONBLOCK, 0);

  // As when the process has no file to spare.
  struct rlimit files;
  CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, files.rlim_max}) == 0);
  if (!isatty(STDERR_FILENO)) CHECK_PROMPT(log_a_warning());
  has_come(reader, "");
  EVENTUALLY((CHECK_EQ(openSegment(engine, "no files"), -1), has_come(reader, "no files")));
  CHECK_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
}

TEST_ON_STREAMS(a_full_pipe_holds_nothing_up) {
  int ends[2];
  CHECK_EQ(pipe(ends), 0);
  check_full_log(ends[0], ends[1]);
}

TEST_ON_STREAMS(a_full_socket_holds_nothing_up) {
  int ends[2];
  CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  check_full_log(ends[0], ends[1]);
}

TEST_ON_STREAMS(a_full_named_pipe_holds_nothing_up) {
  char path[64];
  snprintf(path, sizeof path, "/tmp/weir-log-%d", getpid());
  CHECK_EQ(mkfifo(path, 0600), 0);
  int reader = open(path, O_RDONLY | O_NONBLOCK), writer = open(path, O_WRONLY);
  unlink(path);
  check_full_log(reader, writer);
}

TEST_ON_STREAMS(a_full_terminal_holds_nothing_up) {
  int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  CHECK(terminal >= 0 && unlockpt(terminal) == 0);
  check_full_log(terminal, open(ptsname(terminal), O_WRONLY | O_NOCTTY));
}

TEST_ON_STREAMS(a_pipe_with_no_reader_raises_no_signal) {
  int ends[2];
  setenv("WEIR_LOG", "warning", 1);
  start_engine(self, "127.0.0.1");
  move_own_output();
  CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0 && close(ends[0]) == 0);
  log_a_warning();
  CHECK_EQ(counter(self, "log.dropped_lines"), 1);
}

static bool is_closed(int descriptor) { return fcntl(descriptor, F_GETFD) == -1; }

// Peers come first, because they would inherit the closed descriptors.
static void check_closed(int first, bool has_engine) {
  setenv("WEIR_LOG", "debug", 1);
  node_t *peer = start_peer();
  if (has_engine) start_engine(self, "127.0.0.1");
  move_own_output();
  for (int descriptor = first; descriptor <= STDERR_FILENO; descriptor++) close(descriptor);
  if (!has_engine) start_engine(self, "127.0.0.1");
  for (int round = 0; round < 2; round++) {
    CHECK_WORKS(self, peer);
    CHECK_WORKS(peer, self);
    log_a_warning();
    for (int descriptor = first; descriptor <= STDERR_FILENO; descriptor++) EVENTUALLY(is_closed(descriptor));
  }
  CHECK_EQ(counter(self, "slices.replayed") + counter(self, "callers.lost"), 0);
}

TEST(all_closed_before_the_engine) { check_closed(STDIN_FILENO, false); }
TEST_ON_STREAMS(all_closed_after_the_engine) { check_closed(STDIN_FILENO, true); }
TEST_ON_STREAMS(standard_error_closed_after_the_engine) { check_closed(STDERR_FILENO, true); }
