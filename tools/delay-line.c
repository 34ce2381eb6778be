/* Runs a command in a new network namespace, which a link with a fixed delay joins to a second one.
 *
 *   cc -O2 delay-line.c -o delay-line
 *   unshare --map-root-user delay-line MICROSECONDS COMMAND [ARG...]
 *
 * Each packet takes that long, in each direction. Not every kernel has netem, so the link is two TUN devices and
 * this process. The command finds both ends in DELAY_LINE_{NEAR,FAR}_{HOST,NETWORK}, and gives the exit status. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition, what) \
  ((condition) ? (void)0 : (dprintf(2, "delay-line: %s: %s\n", what, strerror(errno)), _exit(125)))

/* A packet is up to 64 KiB of TCP, as a NIC that segments would take it. Past PACKETS_MAX, the device queues. */
enum { PACKET_BYTES = 65 << 10, PACKETS_MAX = 1024 };

typedef struct { int64_t due; ssize_t length; char bytes[PACKET_BYTES]; } packet;

/* An end, and the packets on their way from it. Buffers are reused newest first, while they are in the cache. */
static struct end { int device; size_t first, last, spares; packet *queue[PACKETS_MAX], *spare[PACKETS_MAX]; } ends[2];

static int64_t nanoseconds(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000L + t.tv_nsec;
}

static int enter_new_end(const char *name, const char *host) {
  REQUIRE(!unshare(CLONE_NEWNET), "cannot make a network namespace");
  int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC), network = open("/proc/self/ns/net", O_RDONLY);
  struct ifreq link = {.ifr_name = "line", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  REQUIRE(!ioctl(device, TUNSETIFF, &link) && !ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4),
          "cannot make a TUN device");
  char key[64], text[160];
  snprintf(text, sizeof text, "ip address add %s/24 dev line && ip link set line mtu 9000 qlen 4096 up", host);
  REQUIRE(!system(text), "`ip` failed");
  /* BBR takes seconds to find the rate of a line that jitters so much, and every kernel allows Reno. */
  int control = open("/proc/sys/net/ipv4/tcp_congestion_control", O_WRONLY);
  REQUIRE(write(control, "reno", 4) == 4 && !close(control), "cannot choose the congestion control");
  snprintf(key, sizeof key, "DELAY_LINE_%s_HOST", name);
  setenv(key, host, 1);
  snprintf(key, sizeof key, "DELAY_LINE_%s_NETWORK", name);
  snprintf(text, sizeof text, "/proc/self/fd/%d", network);
  setenv(key, text, 1);
  return device;
}

/* Gives when the next packet is due, or INT64_MAX. */
static int64_t forward(struct end *from, int to, int64_t delay) {
  for (int n = 0; n < 16 && from->last - from->first < PACKETS_MAX; n++) {
    if (!from->spares) REQUIRE(from->spare[from->spares++] = malloc(sizeof(packet)), "no memory");
    packet *next = from->spare[from->spares - 1];
    if ((next->length = read(from->device, next->bytes, PACKET_BYTES)) <= 0) break;
    next->due = nanoseconds() + delay;
    from->queue[from->last++ % PACKETS_MAX] = next, from->spares--;
  }
  for (; from->first < from->last; from->first++) {
    packet *next = from->queue[from->first % PACKETS_MAX];
    if (next->due > nanoseconds()) return next->due;
    REQUIRE(write(to, next->bytes, next->length) == next->length, "a packet was refused");
    from->spare[from->spares++] = next;
  }
  return INT64_MAX;
}

int main(int argc, char **argv) {
  if (argc < 3 || atol(argv[1]) <= 0) return fputs("usage: delay-line MICROSECONDS COMMAND [ARG...]\n", stderr), 2;
  ends[1].device = enter_new_end("FAR", "192.0.2.2");
  ends[0].device = enter_new_end("NEAR", "192.0.2.1");
  pid_t command = fork();
  if (!command) REQUIRE(!execvp(argv[2], argv + 2), argv[2]);
  int ended = syscall(SYS_pidfd_open, command, 0), status;
  REQUIRE(ended >= 0 && !prctl(PR_SET_TIMERSLACK, 1), "cannot watch the command");
  struct pollfd watched[] = {{ends[0].device, POLLIN, 0}, {ends[1].device, POLLIN, 0}, {ended, POLLIN, 0}};
  while (!watched[2].revents) {
    int64_t wake = nanoseconds() + 999000000;
    for (int side = 0; side < 2; side++) {
      int64_t due = forward(&ends[side], ends[!side].device, atol(argv[1]) * 1000);
      if (due < wake) wake = due;
    }
    int64_t left = wake - nanoseconds();
    ppoll(watched, 3, &(struct timespec){.tv_nsec = left > 0 ? left : 0}, NULL);
  }
  waitpid(command, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 125;
}
