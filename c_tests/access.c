// WEIR_KEY_FILE and the limits on callers keep out whom they should, and both sides say why.
// tests/stock has the cases that need other hosts and users.
#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "harness.h"

#define KEY "correct-horse-battery-staple"

// Sets WEIR_KEY_FILE for the engines that start next. A peer inherits the file.
static void use_key(const char *text) {
  if (!text) return (void)unsetenv("WEIR_KEY_FILE");
  char path[32];
  int file = memfd_create("key", 0);
  CHECK_EQ(write(file, text, strlen(text)), strlen(text));
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  setenv("WEIR_KEY_FILE", path, 1);
}

static node_t *start_pair_with_keys(const char *ours, const char *theirs) {
  use_key(ours);
  start_engine(self, "127.0.0.1");
  use_key(theirs);
  return start_peer();
}

static const char *wanted_in_log;
static _Atomic int lines_with_it;

static void count_line(void *context, int level, const char *line) {
  (void)context, (void)level;
  lines_with_it += strstr(line, "refused a caller") && strstr(line, wanted_in_log);
}

static void watch_log_for(const char *words) {
  wanted_in_log = words;
  CHECK_EQ(weir_set_log_callback(count_line, NULL, WEIR_LOG_WARN), 0);
}

struct attempt {
  move_t move;
  const char *words;
};

static void try_everything_here(void *argument) {
  struct attempt *attempt = argument;
  move_t move = attempt->move;
  move.local.owner = self;
  for (move.op = WEIR_READ; move.op <= WEIR_WRITE; move.op++) {
    CHECK_FAILS(move_sync(move, PATIENCE_MS), WEIR_SYNC_NOT_CONNECTED, attempt->words);
  }
  CHECK_FAILS(openSegment(engine, move.target), -1, attempt->words);
  CHECK_FAILS(weir_probe(engine, move.target), WEIR_ERR_UNREACHABLE, attempt->words);
  CHECK_FAILS(weir_notify(engine, move.target, (weir_notice_t){0}), WEIR_ERR_UNREACHABLE, attempt->words);
}

// Nothing of the caller's gets through, and each of its errors has the words.
static void check_shut_out(node_t *caller, node_t *called, const char *words) {
  struct attempt attempt = {new_move(caller, called, WEIR_READ, 2, KIB), words};
  RUN_IN(caller, try_everything_here, &attempt);
  CHECK_UNTOUCHED(attempt.move.local);
  CHECK_UNTOUCHED(attempt.move.remote);
  CHECK_EQ(counter(called, "notices.received"), 0);
}

// The same, and this engine logs the words once.
static void check_refuses(node_t *caller, const char *words) {
  watch_log_for(words);
  check_shut_out(caller, self, words);
  CHECK_EQ(lines_with_it, 1);
  CHECK_EQ(counter(self, "access.refusals"), 5);
  CHECK_EQ(counter(self, "stream.connections") + counter(self, "rdma.endpoints"), 0);
}

TEST(the_same_key_opens_everything) {
  setenv("WEIR_ALLOW", "10.0.0.0/8, 127.0.0.1", 1);
  node_t *peer = start_pair_with_keys(KEY "\n", "\xef\xbb\xbf" KEY "\r\n");
  CHECK_WORKS(self, peer);
  CHECK_WORKS(peer, self);
  CHECK_EQ(weir_probe(engine, peer->name), 0);
  CHECK_EQ(genNotifyInEngine(engine, open_peer(peer), NOTICE("")), 0);
  CHECK_EQ(counter(peer, "notices.received"), 1);
  CHECK_EQ(counter(self, "access.refusals") + counter(peer, "access.refusals"), 0);
}

TEST_ON_STREAMS(another_key_is_refused) {
  check_refuses(start_pair_with_keys(KEY, KEY "2"), "key is not the called engine's; give both the same");
}

TEST(no_key_is_refused_in_both_directions) {
  node_t *peer = start_pair_with_keys(KEY, NULL);
  check_refuses(peer, "the caller proved no key");
  check_shut_out(self, peer, "the called engine has no key");
}

// This engine listens on both families, so that IPv4 callers come with mapped addresses.
static void start_on_both_families(const char *allow) {
  setenv("WEIR_BIND", "::", 1);
  if (allow) setenv("WEIR_ALLOW", allow, 1);
  start_engine(self, "127.0.0.1");
  unsetenv("WEIR_BIND");
  unsetenv("WEIR_ALLOW");
}

static void be_called_at(const char *host) {
  int port = atoi(strrchr(self->name, ':') + 1);
  snprintf(self->name, sizeof self->name, "%s:%d", host, port);
}

TEST_ON_STREAMS(its_own_user_is_admitted_in_both_families_whatever_is_listed) {
  start_on_both_families("192.0.2.1");
  node_t *peer = start_peer();
  CHECK_WORKS(peer, self);
  CHECK_WORKS(self, peer);
  be_called_at("[::1]");
  CHECK_WORKS(peer, self);
}

TEST_ON_STREAMS(a_bad_setting_starts_no_engine) {
  const char *settings[][3] = {{"WEIR_ALLOW", "127.0.0.1, 10.0.0.0/33", "10.0.0.0/33"},
                               {"WEIR_ALLOW", "", "empty"},
                               {"WEIR_KEY_FILE", "", "empty"},
                               {"WEIR_KEY_FILE", "/nonexistent", "cannot read WEIR_KEY_FILE"},
                               {"WEIR_KEY_FILE", "/dev/null", "needs 16"},
                               {"WEIR_ENCRYPT", "all", "needs a key"}};
  for (size_t i = 0; i < COUNT(settings); i++) {
    setenv(settings[i][0], settings[i][1], 1);
    CHECK_FAILS(createTransferEngine("P2PHANDSHAKE", "127.0.0.1", "", 0, 0), 0, settings[i][2]);
    unsetenv(settings[i][0]);
  }
}

#define OPEN_FILES 400

static void connect_and_say_nothing_here(void *port) {
  struct sockaddr_in address = {AF_INET, htons(*(int *)port), {htonl(INADDR_LOOPBACK)}, {0}};
  for (int i = 0; i < OPEN_FILES + 50; i++) {
    int silent = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQ(connect(silent, (struct sockaddr *)&address, sizeof address), 0);
  }
}

TEST_ON_STREAMS(one_address_cannot_use_up_the_open_files) {
  start_on_both_families(NULL);
  node_t *hog = spawn_process(), *healthy = start_peer();
  CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){OPEN_FILES, OPEN_FILES}), 0);
  watch_log_for("one address 300 connections");
  int port = atoi(strrchr(self->name, ':') + 1);
  RUN_IN(hog, connect_and_say_nothing_here, &port);
  EVENTUALLY(counter(self, "access.refusals") == 150);
  CHECK_EQ(lines_with_it, 1);
  be_called_at("[::1]");
  CHECK_WORKS(healthy, self);

  stop_peer(hog);
  be_called_at("127.0.0.1");
  EVENTUALLY(move_sync(new_move(healthy, self, WEIR_READ, 1, KIB), PATIENCE_MS) == WEIR_SYNC_SUCCESS);
}
