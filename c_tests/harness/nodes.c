// A peer is this same program, executed afresh so that it shares no memory with the case. It runs
// the functions that the case sends it. Programs are linked without PIE, so the addresses of
// functions and string literals hold in both.
#include <errno.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "harness.h"

static node_t nodes[32];
static size_t node_count = 1;
node_t *const self = &nodes[0];
transfer_engine_t engine;

struct order {
  void (*function)(void *);
  _Alignas(max_align_t) char argument[1024];
};

static int reap(node_t *peer) {
  int status;
  CHECK_EQ(TEMP_FAILURE_RETRY(waitpid(peer->pid, &status, 0)), peer->pid);
  close(peer->socket);
  peer->pid = 0;
  return status;
}

static ssize_t receive(int socket, void *message, size_t size) {
  return TEMP_FAILURE_RETRY(recv(socket, message, size, 0));
}

void serve_case(int socket) {
  struct order order;
  for (ssize_t size; (size = receive(socket, &order, sizeof order)) > 0;) {
    order.function(order.argument);
    CHECK_EQ(send(socket, &order, size, MSG_NOSIGNAL), size);
  }
  stop_nodes();
}

void begin_in(node_t *peer, void (*function)(void *), const void *argument, size_t size) {
  struct order order = {.function = function};
  CHECK(peer->pid && size <= sizeof order.argument);
  if (size) memcpy(order.argument, argument, size);
  // finish_in reports a peer that has gone.
  send(peer->socket, &order, offsetof(struct order, argument) + size, MSG_NOSIGNAL);
}

void finish_in(node_t *peer, void *argument, size_t size) {
  struct order order;
  if (receive(peer->socket, &order, sizeof order) <= 0) {
    FAIL("the peer %s ended with wait status %#x", peer->name, reap(peer));
  }
  if (size) memcpy(argument, order.argument, size);
}

void run_in(node_t *node, void (*function)(void *), void *argument, size_t size) {
  if (node == self) {
    function(argument);
  } else {
    begin_in(node, function, argument, size);
    finish_in(node, argument, size);
  }
}

node_t *spawn_process(void) {
  int sockets[2];
  CHECK(node_count < COUNT(nodes));
  CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets), 0);
  node_t *peer = &nodes[node_count++];
  *peer = (node_t){.pid = fork(), .socket = sockets[0]};
  CHECK(peer->pid >= 0);
  if (peer->pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(sockets[1], STDIN_FILENO);
    const char *emulator = getenv("EMULATOR");
    if (emulator) execlp(emulator, emulator, program_invocation_name, setting_name, "--peer", (char *)NULL);
    execl("/proc/self/exe", program_invocation_name, setting_name, "--peer", (char *)NULL);
    _exit(127);
  }
  close(sockets[1]);
  return peer;
}

static void create_here(void *name) {
  enter_device();
  engine = createTransferEngine("P2PHANDSHAKE", name, "", 0, 0);
  CHECK(engine);
  CHECK_EQ(getLocalIpAndPort(engine, name, NAME_BYTES), 0);
}

void create_engine(node_t *node, const char *name) {
  char asked[NAME_BYTES];
  snprintf(asked, sizeof asked, "%s", name);
  RUN_IN(node, create_here, &asked);
  strcpy(node->name, asked);
}

static void install_here(void *topology) {
  CHECK(installTransport(engine, BY_LINK("tcp", "rdma"), BY_LINK(NULL, (void **)topology)));
}

void install_link(node_t *node) {
  // Within one device Soft-RoCE moves the bytes inside the call that posts them, so nothing is ever in
  // flight.
  const char *topology = node == self ? "{\"cpu:0\": [[\"rxe0\"], []]}" : "{\"cpu:0\": [[\"rxe1\"], []]}";
  RUN_IN(node, install_here, &topology);
}

void start_engine(node_t *node, const char *name) {
  create_engine(node, name);
  install_link(node);
}

node_t *start_peer(void) {
  node_t *peer = spawn_process();
  start_engine(peer, "127.0.0.1");
  return peer;
}

node_t *start_pair(void) {
  node_t *peer = spawn_process();
  start_engine(self, "127.0.0.1");
  start_engine(peer, "127.0.0.1");
  return peer;
}

static void destroy_here(void *unused) {
  (void)unused;
  if (!engine) return;
  check_other_links_idle(self);
  // A copy within an engine takes no ring.
  if (on_ring() && !getenv("STAGING_IS_ALLOWED") && !counter(self, "local.read_bytes") && !counter(self, "local.write_bytes"))
    CHECK_EQ(counter(self, "staging.bytes") + counter(self, "device.read_bytes") + counter(self, "device.written_bytes"), 0);
  CHECK_PROMPT(destroyTransferEngine(engine));
  engine = NULL;
  check_device_is_released();
}

void destroy_engine(node_t *node) { run_in(node, destroy_here, NULL, 0); }

void freeze(node_t *peer) {
  int status;
  CHECK(peer->pid && kill(peer->pid, SIGSTOP) == 0);
  CHECK(TEMP_FAILURE_RETRY(waitpid(peer->pid, &status, WUNTRACED)) == peer->pid && WIFSTOPPED(status));
}

int first_use_threads(void) { return 2 * atoi(getenv("WEIR_LANES")) + 2 * on_rdma(); }

void freeze_and_settle(node_t *peer) {
  freeze(peer);
  sleep_ms(50);
}

void thaw(node_t *peer) { CHECK(peer->pid && kill(peer->pid, SIGCONT) == 0); }

void stop_peer(node_t *peer) {
  thaw(peer);
  shutdown(peer->socket, SHUT_WR);
  CHECK_EQ(reap(peer), 0);
}

int end_peer_with(node_t *peer, int signal) {
  CHECK(peer->pid && kill(peer->pid, signal) == 0);
  return reap(peer);
}

void kill_peer(node_t *peer) { CHECK_EQ(end_peer_with(peer, SIGKILL), SIGKILL); }

void stop_nodes(void) {
  for (size_t i = 1; i < node_count; i++) {
    if (nodes[i].pid) stop_peer(&nodes[i]);
  }
  destroy_engine(self);
}

struct reading {
  char name[48];
  uint64_t value;
};

static void read_counter_here(void *argument) {
  struct reading *reading = argument;
  CHECK_EQ(weir_counter(engine, reading->name, &reading->value), 0);
}

uint64_t counter(node_t *node, const char *name) {
  struct reading reading = {0};
  snprintf(reading.name, sizeof reading.name, "%s", name);
  RUN_IN(node, read_counter_here, &reading);
  return reading.value;
}

segment_id_t open_peer(const node_t *peer) {
  segment_id_t segment = openSegment(engine, peer->name);
  CHECK(segment >= 0);
  return segment;
}
