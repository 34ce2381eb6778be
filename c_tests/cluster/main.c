// cluster SECONDS SEED: runs the phases in turn. The seed fixes the faults, but not how they interleave
// with the traffic. VERBOSE=1 prints each fault.
#include <inttypes.h>
#include <sys/mman.h>

#include "cluster.h"

#define PHASE_LIMIT_MS 180000

static void run_phase(phase_t phase) {
  int64_t began_ms = now_ms();
  board->phase = phase;
  for (int host = 0; host < HOSTS; host++) {
    for (; board->hosts[host].phases_done <= (int)phase; sleep_ms(20)) {
      check_hosts_run();
      if (now_ms() - began_ms > PHASE_LIMIT_MS) FAIL("host %d hangs in phase %d", host, phase);
    }
  }
  if (getenv("VERBOSE")) printf("phase %d took %" PRId64 " ms\n", phase, now_ms() - began_ms);
}

static void report(int faults) {
  tally_t *tally = &board->tally;
  printf("faults: %d; packets: %" PRId64 ", of which %" PRId64 " were dropped\n", faults, tally->packets,
         tally->packets_dropped);
  printf("transfers: %" PRId64 " completed, %" PRId64 " failed, %" PRId64 " cancelled; %" PRId64
         " ran beside faults and had to complete\n",
         tally->completed, tally->failed, tally->cancelled, tally->completed_in_calm);
  printf("slices replayed: %" PRId64 "; notices: %" PRId64 "; fences: %" PRId64 "\n", tally->replayed,
         tally->notices, tally->fences);
  printf("longest wait for a silent peer: %" PRId64 " ms, with a deadline of %d\n", tally->silence_ms,
         DEADLINE_MS);
  printf("most that a host kept: %" PRId64 " KiB of heap, %" PRId64 " KiB resident, no descriptor or thread\n",
         tally->heap_growth >> 10, tally->resident_growth >> 10);
  // A storm that met no traffic has shown nothing.
  CHECK(tally->failed && tally->cancelled && tally->notices && tally->fences && tally->packets_dropped);
}

static bool parse(const char *text, uint64_t *number) {
  char *end;
  *number = strtoull(text, &end, 10);
  return *text >= '0' && *text <= '9' && !*end;
}

int main(int argc, char **argv) {
  uint64_t seconds, seed;
  if (argc != 3 || !parse(argv[1], &seconds) || !parse(argv[2], &seed) || seconds < 8 || seconds > 86400) {
    fprintf(stderr, "usage: %s SECONDS SEED, with 8 to 86400 seconds of faults\n", argv[0]);
    return 2;
  }
  setlinebuf(stdout);
  printf("%d hosts, %" PRIu64 " s of faults, seed %" PRIu64 "\n", HOSTS, seconds, seed);
  clear_settings();
  setenv("WEIR_LOG", "error", 0);
  setenv("MC_TRANSFER_TIMEOUT", "2", 1);
  setenv("WEIR_ALLOW", "198.18.0.0/15", 1);
  // It counts connections, whatever the number of cores.
  setenv("WEIR_LANES", "1", 1);
  // The hosts share a kernel, but no namespace.
  setenv("WEIR_SAME_HOST", "off", 1);
  board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(board != MAP_FAILED);
  board->seed = seed;

  start_network();
  for (int host = 0; host < HOSTS; host++) {
    plug_in(host);
    start_host(host);
  }
  run_phase(START);
  run_phase(MEET);
  board->phase = STORM;
  int faults = run_storm(seconds);
  run_phase(MEET_AGAIN);
  run_phase(SETTLE);
  // Its peers never hear from this host again, nor it from them.
  for (int host = 0; host < HOSTS; host++) board->pairs[0][host].is_cut = board->pairs[host][0].is_cut = true;
  run_phase(PART);
  stop_hosts();
  report(faults);
  puts("ok   cluster");
}
