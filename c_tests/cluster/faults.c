// The hosts' processes, and the faults that strike them and their network.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "cluster.h"

#define FAULT_GAP_MS 900
// From the warning, which sets large transfers off, to the fault: about one tick of the hosts.
#define WARNING_MS 40
// These hosts are never restarted, so that a slow leak has the whole run to show.
#define LASTING_HOSTS 8

typedef enum { POWER_OFF, FREEZE, PARTITION, KILL, LOSS, LINK_DOWN, SHUT_DOWN, ONE_WAY, KINDS } kind_t;

static const char *const kind_names[] = {"power off", "freeze",    "partition", "kill",
                                         "loss",      "link down", "shut down", "one-way partition"};

// By the host that it strikes.
static struct {
  kind_t kind;
  // 0 if there is none.
  int64_t began_ms, ends_ms;
  // A partition takes so many hosts, from this one on, away from the rest.
  int group;
} faults[HOSTS];

static pid_t pids[HOSTS];

void start_host(int host) {
  board->hosts[host].must_leave = false;
  stock_shelf(host);
  pid_t pid = fork();
  CHECK(pid >= 0);
  if (pid == 0) {
    enter_network_of(host);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    closefrom(3);
    // Hundreds of threads must leave the one router time to run.
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 10);
    run_host(host);
  }
  pids[host] = pid;
}

static void reap(int host, int expected) {
  int status;
  EVENTUALLY(waitpid(pids[host], &status, WNOHANG) == pids[host]);
  if (status != expected) FAIL("host %d ended with wait status %#x", host, status);
  pids[host] = 0;
}

void check_hosts_run(void) {
  for (int host = 0, status; host < HOSTS; host++) {
    if (pids[host] && waitpid(pids[host], &status, WNOHANG)) {
      FAIL("host %d ended with wait status %#x", host, status);
    }
  }
}

void stop_hosts(void) {
  for (int host = 0; host < HOSTS; host++) board->hosts[host].must_leave = true;
  for (int host = 0; host < HOSTS; host++) reap(host, 0);
}

static bool is_struck(int victim, int host) { return (host - victim + HOSTS) % HOSTS < faults[victim].group; }

// Tells the router and the hosts of the faults that there are now.
static void publish(void) {
  for (int from = 0; from < HOSTS; from++) {
    for (int to = 0; to < HOSTS; to++) {
      pair_t *pair = &board->pairs[from][to];
      bool is_cut = false, is_silent = false;
      for (int victim = 0; victim < HOSTS; victim++) {
        if (!faults[victim].began_ms || is_struck(victim, from) == is_struck(victim, to)) continue;
        kind_t kind = faults[victim].kind;
        is_cut |= kind == POWER_OFF || kind == PARTITION || (kind == ONE_WAY && is_struck(victim, from));
        is_silent |= kind != LOSS;
        raise_to(&pair->calm_from_ms, faults[victim].ends_ms + RECOVERY_MS);
      }
      // In this order, so that a pair is never said to be silent while packets pass.
      if (!is_silent) pair->silent_since_ms = 0;
      pair->is_cut = is_cut;
      if (is_silent && !pair->silent_since_ms) pair->silent_since_ms = now_ms();
    }
  }
}

static void begin(int host, kind_t kind, int lasting_ms, uint64_t *dice) {
  board->victim = host;
  board->warnings++;
  sleep_ms(WARNING_MS);
  faults[host].kind = kind;
  faults[host].group = kind == PARTITION || kind == ONE_WAY ? 1 << draw(dice, 6) : 1;
  faults[host].ends_ms = (faults[host].began_ms = now_ms()) + lasting_ms;
  if (getenv("VERBOSE")) printf("%s of host %d for %d ms\n", kind_names[kind], host, lasting_ms);
  publish();
  if (kind == KILL || kind == POWER_OFF) {
    CHECK_EQ(kill(pids[host], SIGKILL), 0);
    reap(host, SIGKILL);
  } else if (kind == SHUT_DOWN) {
    board->hosts[host].must_leave = true;
    reap(host, 0);
  } else if (kind == FREEZE) {
    CHECK_EQ(kill(pids[host], SIGSTOP), 0);
  } else if (kind == LINK_DOWN) {
    set_link(host, false);
  } else if (kind == LOSS) {
    board->hosts[host].loss_percent = 2 + draw(dice, 20);
  }
}

static void end(int host) {
  kind_t kind = faults[host].kind;
  // Before the cut is lifted, so that no peer hears that the old connections have closed.
  if (kind == POWER_OFF) plug_in(host);
  faults[host].ends_ms = now_ms();
  publish();
  faults[host].began_ms = 0;
  publish();
  if (kind == FREEZE) CHECK_EQ(kill(pids[host], SIGCONT), 0);
  if (kind == LINK_DOWN) set_link(host, true);
  board->hosts[host].loss_percent = 0;
  if (!pids[host]) {
    board->hosts[host].start++;
    start_host(host);
  }
}

int run_storm(int seconds) {
  uint64_t dice = mix(board->seed);
  int count = seconds * 1000 / FAULT_GAP_MS;
  // By the plan's own clock, so that the seed alone chooses the faults.
  int64_t began_ms = now_ms(), free_at_ms[HOSTS] = {0};
  for (int step = 0; step < count; step++) {
    kind_t kind = step < KINDS ? (kind_t)step : draw(&dice, KINDS);
    bool restarts = kind == KILL || kind == POWER_OFF || kind == SHUT_DOWN;
    int at_ms = step * FAULT_GAP_MS, host;
    do host = draw(&dice, HOSTS);
    while (free_at_ms[host] > at_ms || (restarts && host < LASTING_HOSTS));
    // Some pass within the deadline, and the others outlast it.
    int lasting_ms = draw(&dice, step > PARTITION && draw(&dice, 2) ? DEADLINE_MS : 2 * DEADLINE_MS);
    lasting_ms += step <= PARTITION || lasting_ms > DEADLINE_MS ? DEADLINE_MS + 500 : 0;
    free_at_ms[host] = at_ms + lasting_ms + FAULT_GAP_MS;
    if (faults[host].began_ms) end(host);
    begin(host, kind, lasting_ms, &dice);

    do {
      check_hosts_run();
      for (host = 0; host < HOSTS; host++) {
        if (faults[host].began_ms && now_ms() >= faults[host].ends_ms) end(host);
      }
      sleep_ms(20);
    } while (now_ms() < began_ms + at_ms + FAULT_GAP_MS);
  }
  for (int host = 0; host < HOSTS; host++) {
    if (faults[host].began_ms) end(host);
  }
  return count;
}
