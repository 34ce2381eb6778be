// Many hosts, each a process in a network namespace of its own, under seeded faults.
//
// All of them map one `board`. The memory that they register lies in it, so a host checks a peer's
// bytes without asking Weir, and knows which failures a fault explains.
#ifndef CLUSTER_H
#define CLUSTER_H

#include <stdatomic.h>

#include "harness.h"

#define HOSTS 64
// MC_TRANSFER_TIMEOUT.
#define DEADLINE_MS 2000
// A process that has not run for this long explains a timeout, as connecting takes about ten hops.
#define STALL_MS (DEADLINE_MS / 10)
// After a fault, an attempt to connect that began in it may take one deadline, and the work behind it another.
#define RECOVERY_MS (2 * DEADLINE_MS)

#define SLOT_WORDS 4096
#define SHELF_WORDS (8 * SLOT_WORDS)
// A killed writer's last bytes may still land, so its next starts write elsewhere.
#define SLOTS_PER_WRITER 4

typedef enum {
  // Each host notes what it holds with no peer.
  START,
  // Each host completes a transfer with every other.
  MEET,
  STORM,
  MEET_AGAIN,
  // Each host is back to two connections for each peer.
  SETTLE,
  // Each host forgets its peers, and is back to what it held before it met them.
  PART,
} phase_t;

// Shows whether a process has been kept from running.
typedef struct {
  _Atomic int64_t last_ms, stalled_until_ms;
} pulse_t;

// From one host to another.
typedef struct {
  // The router drops its packets.
  atomic_bool is_cut;
  // Since when a fault has kept requests from being answered; 0 if none does.
  _Atomic int64_t silent_since_ms;
  // When the router last delivered payload. The kernel of a host that is frozen or killed goes on sending.
  _Atomic int64_t payload_ms;
  // No fault explains the failure of work that was submitted after this.
  _Atomic int64_t calm_from_ms;
  // Writes are numbered, across restarts.
  atomic_uint write_begun, write_submitted, write_ended, slot;
  // Raised before the target fences this writer off, and once it has wiped the slot.
  atomic_uint fences_begun, fences_ended;
} pair_t;

typedef struct {
  // Peers read it. Each start has its own pattern.
  uint64_t shelf[SHELF_WORDS];
  uint64_t slots[HOSTS][SLOTS_PER_WRITER][SLOT_WORDS];
} lent_t;

typedef struct {
  int64_t threads, descriptors, heap_bytes, resident_bytes;
} holdings_t;

typedef struct {
  _Alignas(4096) lent_t lent;
  // From its first start: a later one may be called at once.
  holdings_t idle;
  atomic_uint start;
  pulse_t pulse;
  // How many phases it has finished.
  atomic_int phases_done;
  atomic_bool must_leave;
  // Of its packets, the router drops this share, and delays or doubles as many again.
  atomic_int loss_percent;
} host_t;

typedef struct {
  _Atomic int64_t completed, completed_in_calm, failed, cancelled, replayed, notices, fences;
  _Atomic int64_t packets, packets_dropped;
  // The most that any host has seen.
  _Atomic int64_t silence_ms, heap_growth, resident_growth;
} tally_t;

typedef struct {
  host_t hosts[HOSTS];
  pair_t pairs[HOSTS][HOSTS];
  uint64_t seed;
  _Atomic phase_t phase;
  // A fault is about to strike this host, so large transfers with it should be under way.
  atomic_int victim;
  atomic_uint warnings;
  pulse_t router;
  tally_t tally;
} board_t;

extern board_t *board;

// ---- board.c ----

uint64_t mix(uint64_t value);
// From 0 to `limit` - 1. Each user has a `state` of its own, made from the seed.
unsigned draw(uint64_t *state, unsigned limit);
void raise_to(_Atomic int64_t *value, int64_t least);
void beat(pulse_t *pulse);
bool has_stalled_since(pulse_t *pulse, int64_t since_ms);

// ---- network.c ----

// Leaves the machine's network for good, and starts the router.
void start_network(void);
// Gives the host a new namespace. Whatever its last one had yet to send is lost.
void plug_in(int host);
void enter_network_of(int host);
void set_link(int host, bool is_up);
const char *name_of(int host);

// ---- host.c ----

_Noreturn void run_host(int host);

// ---- traffic.c, in a host's process ----

int64_t gauge(const char *name);
// Before the host's process starts.
void stock_shelf(int host);
void start_traffic(int host);
// Checks the transfers that have ended, and the notices that have come.
void tend_traffic(void);
// Starts a transfer, unless one with that peer is under way. It may be cancelled at once.
void add_traffic(int peer, bool is_large);
// Fences off a peer that is writing, if there is one, and reuses its slot.
void fence_a_writer(void);
// Gives whether a transfer with each peer has completed in this phase, and none is under way.
bool meet_everyone(phase_t phase);

// ---- faults.c ----

void start_host(int host);
// Fails if a host has ended that was not meant to.
void check_hosts_run(void);
void stop_hosts(void);
// Makes faults for so long, and then ends them all. Gives how many there were.
int run_storm(int seconds);

#endif
