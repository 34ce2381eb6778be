// Each host has a TUN device and no other way out. A thread here carries packets between them, which
// needs no netem or firewall in the kernel, and lets the seed choose what is lost.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "cluster.h"

// 198.18.0.1, in the range that is kept for tests.
#define FIRST_ADDRESS 0xc6120001u
#define MTU 9000
#define DELAY_MAX_MS 50

static struct {
  // The socket is for configuring the device.
  int namespace, device, socket;
} plugs[HOSTS];
static int home, arrivals;

typedef struct {
  int64_t due_ms;
  int from, to;
  ssize_t size;
  union {
    struct iphdr header;
    char bytes[MTU];
  };
} packet_t;

static packet_t delayed[256];
static size_t delayed_count;

const char *name_of(int host) {
  static char names[HOSTS][NAME_BYTES];
  snprintf(names[host], NAME_BYTES, "%s:15000", inet_ntoa((struct in_addr){htonl(FIRST_ADDRESS + host)}));
  return names[host];
}

static void deliver(const packet_t *packet) {
  int ip_bytes = 4 * packet->header.ihl;
  struct tcphdr tcp;
  memcpy(&tcp, packet->bytes + ip_bytes, sizeof tcp);
  if (packet->size > ip_bytes + 4 * tcp.doff) board->pairs[packet->from][packet->to].payload_ms = now_ms();
  // A device that is down refuses it.
  if (write(plugs[packet->to].device, packet->bytes, packet->size) < 0) board->tally.packets_dropped++;
}

static void route(int from, packet_t *packet, uint64_t *dice) {
  uint32_t to = ntohl(packet->header.daddr) - FIRST_ADDRESS;
  if (packet->header.version != 4 || to >= HOSTS) return;
  packet->from = from;
  packet->to = to;
  board->tally.packets++;
  unsigned loss = board->hosts[from].loss_percent + board->hosts[to].loss_percent, roll = draw(dice, 100);
  if (board->pairs[from][to].is_cut || roll < loss) {
    board->tally.packets_dropped++;
    return;
  }
  bool is_delayed = roll < 2 * loss && delayed_count < COUNT(delayed);
  if (is_delayed) {
    packet->due_ms = now_ms() + draw(dice, DELAY_MAX_MS);
    delayed[delayed_count++] = *packet;
  }
  if (!is_delayed || draw(dice, 4) == 0) deliver(packet);
}

static void *run_router(void *unused) {
  uint64_t dice = mix(board->seed + 1);
  for (packet_t packet;;) {
    struct epoll_event events[HOSTS];
    int count = epoll_wait(arrivals, events, HOSTS, delayed_count ? 2 : 20);
    bool has_kept_up = true;
    for (int i = 0; i < count; i++) {
      int from = events[i].data.u32, room = 64;
      while (--room && (packet.size = read(plugs[from].device, packet.bytes, MTU)) > 0) {
        route(from, &packet, &dice);
      }
      has_kept_up &= room > 0;
    }
    if (has_kept_up) beat(&board->router);
    for (size_t i = delayed_count; i--;) {
      if (delayed[i].due_ms > now_ms()) continue;
      deliver(&delayed[i]);
      delayed[i] = delayed[--delayed_count];
    }
  }
  return unused;
}

static int open_or_fail(const char *path, int flags) {
  int file = open(path, flags);
  if (file < 0) FAIL("cannot open %s: %s", path, strerror(errno));
  return file;
}

void start_network(void) {
  if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET)) {
    FAIL("cannot make a network namespace: %s; run as root, or allow user namespaces", strerror(errno));
  }
  home = open_or_fail("/proc/thread-self/ns/net", O_RDONLY);
  CHECK((arrivals = epoll_create1(0)) >= 0);
  pthread_t router;
  CHECK_EQ(pthread_create(&router, NULL, run_router, NULL), 0);
}

static void configure(int host, unsigned long request, struct ifreq setting) {
  strcpy(setting.ifr_name, "net0");
  if (ioctl(plugs[host].socket, request, &setting)) FAIL("request %#lx: %s", request, strerror(errno));
}

static void configure_address(int host, unsigned long request, uint32_t address) {
  struct ifreq setting = {0};
  struct sockaddr_in internet = {.sin_family = AF_INET, .sin_addr = {htonl(address)}};
  memcpy(&setting.ifr_addr, &internet, sizeof internet);
  configure(host, request, setting);
}

void set_link(int host, bool is_up) {
  configure(host, SIOCSIFFLAGS, (struct ifreq){.ifr_flags = is_up ? IFF_UP : 0});
}

// The router may be using the number, so it stays.
static void replace(int *kept, int file) {
  CHECK(file >= 0);
  if (*kept) {
    CHECK(dup2(file, *kept) >= 0);
    close(file);
  } else {
    *kept = file;
  }
}

void plug_in(int host) {
  CHECK_EQ(unshare(CLONE_NEWNET), 0);
  int device = open_or_fail("/dev/net/tun", O_RDWR | O_NONBLOCK);
  CHECK_EQ(ioctl(device, TUNSETIFF, &(struct ifreq){.ifr_name = "net0", .ifr_flags = IFF_TUN | IFF_NO_PI}), 0);
  if (plugs[host].device) CHECK_EQ(epoll_ctl(arrivals, EPOLL_CTL_DEL, plugs[host].device, NULL), 0);
  replace(&plugs[host].device, device);
  replace(&plugs[host].namespace, open_or_fail("/proc/thread-self/ns/net", O_RDONLY));
  replace(&plugs[host].socket, socket(AF_INET, SOCK_DGRAM, 0));
  CHECK_EQ(setns(home, CLONE_NEWNET), 0);

  configure_address(host, SIOCSIFADDR, FIRST_ADDRESS + host);
  configure_address(host, SIOCSIFNETMASK, 0xffffff00);
  configure(host, SIOCSIFMTU, (struct ifreq){.ifr_mtu = MTU});
  // So that a busy router loses nothing unasked.
  configure(host, SIOCSIFTXQLEN, (struct ifreq){.ifr_qlen = 16384});
  set_link(host, true);
  struct epoll_event readable = {.events = EPOLLIN, .data.u32 = host};
  CHECK_EQ(epoll_ctl(arrivals, EPOLL_CTL_ADD, plugs[host].device, &readable), 0);
}

void enter_network_of(int host) { CHECK_EQ(setns(plugs[host].namespace, CLONE_NEWNET), 0); }
