// Weir never raises SIGPIPE. A send meets a closed socket only in a narrow race, so this program
// stands in front of the C library and checks every call that could raise it.
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "harness.h"

static atomic_int messages;

// Only these raise it. libibverbs sends on a netlink socket without the flag.
static bool is_connection(int descriptor) {
  int type;
  if (getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) != 0) return false;
  return type == SOCK_STREAM || type == SOCK_SEQPACKET;
}

ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
  CHECK(flags & MSG_NOSIGNAL || !is_connection(socket));
  messages += is_connection(socket);
  return syscall(SYS_sendmsg, socket, message, flags);
}

ssize_t send(int socket, const void *bytes, size_t size, int flags) {
  CHECK(flags & MSG_NOSIGNAL || !is_connection(socket));
  return syscall(SYS_sendto, socket, bytes, size, flags, NULL, 0);
}

ssize_t writev(int descriptor, const struct iovec *vectors, int count) {
  CHECK(!is_connection(descriptor));
  return syscall(SYS_writev, descriptor, vectors, count);
}

ssize_t write(int descriptor, const void *bytes, size_t size) {
  CHECK(!is_connection(descriptor));
  return syscall(SYS_write, descriptor, bytes, size);
}

TEST(writing_to_peers_that_die) {
  start_engine(self, "127.0.0.1");
  for (int round = 0; round < BY_LINK(4, 2); round++) {
    node_t *peer = start_peer();
    CHECK_WORKS(peer, self);
    CHECK_EQ(genNotifyInEngine(engine, open_peer(peer), NOTICE("")), 0);
    move_t move = new_move(self, peer, WEIR_WRITE, 4, BY_LINK(MIB, KIB));
    CHECK_MOVES(move);
    CHECK_EQ(kill(peer->pid, SIGKILL), 0);
    while (move_sync(move, PATIENCE_MS) == WEIR_SYNC_SUCCESS) {
    }
    CHECK_SAYS(peer->name);
    kill_peer(peer);
  }
  CHECK(messages > 0);
}
