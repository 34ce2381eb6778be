// main: PROGRAM LINK[+MEMORY] [FILTER] runs each case whose "program/case" matches the regular
// expression FILTER, and prints a line for it. Exits with 0 if all passed, else 1.
#include <errno.h>
#include <poll.h>
#include <regex.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "harness.h"

#define CASE_LIMIT_MS BY_LINK(90000, 180000)
#define SOAK_LIMIT_MS 900000
// A NIC, a device or TLS always has work under way in mid-transfer, so there one round is enough.
#define CUT_ROUNDS (on_rdma() || on_device() || on_tls() ? 1 : 2)

static struct test_case {
  const char *name;
  void (*body)(void);
  bool is_cut, is_for_streams, is_soak, needs_double;
} cases[64];
static size_t case_count;

const char *link_name, *setting_name;

bool on_rdma(void) { return strcmp(link_name, "rdma") == 0; }

bool on_tls(void) { return strncmp(setting_name, "tls", 3) == 0; }

bool on_ring(void) { return strncmp(setting_name, "ring", 4) == 0; }

void allow_staging(void) { setenv("STAGING_IS_ALLOWED", "1", 1); }

void add_case(const char *name, void (*body)(void), bool is_cut) {
  CHECK(case_count < COUNT(cases));
  cases[case_count++] = (struct test_case){name, body, is_cut, false, false, false};
}

void add_stream_case(const char *name, void (*body)(void)) {
  add_case(name, body, false);
  cases[case_count - 1].is_for_streams = true;
}

void add_double_case(const char *name, void (*body)(void)) {
  add_case(name, body, false);
  cases[case_count - 1].needs_double = true;
}

void add_soak_case(const char *name, void (*body)(void)) {
  add_case(name, body, false);
  cases[case_count - 1].is_soak = true;
}

static char key_path[] = "/tmp/weir-key-XXXXXX";

static void use_tls(void) {
  static const char key[] = "a key for the C suite";
  int file = mkstemp(key_path);
  CHECK(write(file, key, sizeof key - 1) == sizeof key - 1 && close(file) == 0);
  setenv("WEIR_KEY_FILE", key_path, 1);
}

static void set_environment(void) {
  clear_settings();
  if (on_tls()) use_tls();
  if (!strcmp(link_name, "tcp")) setenv("WEIR_SAME_HOST", "off", 1);
  // Some cases count connections, whatever the number of cores.
  const char *lanes = getenv("LANES");
  setenv("WEIR_LANES", lanes ? lanes : "1", 1);
  // So that no case depends on the timing of the kernel's trial.
  if (getenv("KERNEL")) setenv("WEIR_GPU_KERNEL", getenv("KERNEL"), 1);
  if (getenv("KERNEL")) setenv("CUDA_DOUBLE_KERNEL", "right", 1);
  setenv("WEIR_GPU_RING", on_ring() ? "on" : "off", 1);
  if (getenv("VERIFY")) allow_staging();
  if (getenv("VERIFY")) setenv("WEIR_VERIFY", "1", 1);
  // Away from the default range and the kernel's, so that no stranger takes a dead peer's port.
  setenv("MC_MIN_RPC_PORT", "21000", 1);
  setenv("MC_MAX_RPC_PORT", "29000", 1);
}

static _Noreturn void become_case(const struct test_case *test, int output) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  // The caller may have ignored or blocked some, and SIGPIPE must be fatal here.
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
  test->body();
  stop_nodes();
  _exit(0);
}

static void show(FILE *output) {
  char line[1024];
  rewind(output);
  while (fgets(line, sizeof line, output)) printf("    %s", line);
}

// Gives the wait status, once every process of the case has gone.
static int run_once(const struct test_case *test, int output) {
  pid_t pid = fork();
  CHECK(pid >= 0);
  if (pid == 0) become_case(test, output);

  struct pollfd ended = {.fd = (int)syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
  CHECK(ended.fd >= 0);
  if (poll(&ended, 1, test->is_soak ? SOAK_LIMIT_MS : CASE_LIMIT_MS) != 1) dprintf(output, "it ran out of time\n");
  close(ended.fd);
  // The case is not yet reaped, so its group's id can be nobody else's.
  kill(-pid, SIGKILL);
  int status;
  CHECK_EQ(waitpid(pid, &status, 0), pid);
  while (wait(NULL) > 0) {
  }
  if (WIFSIGNALED(status)) dprintf(output, "it was ended by a signal: %s\n", strsignal(WTERMSIG(status)));
  return status;
}

static bool run_case(const struct test_case *test, const char *title) {
  FILE *output = fdopen(memfd_create("output", MFD_CLOEXEC), "a+");
  CHECK(output);
  int64_t began = now_ms();
  int status = 0, rounds = test->is_cut ? CUT_ROUNDS : 1;
  while (status == 0 && rounds--) status = run_once(test, fileno(output));

  printf("%s %-4s %s (%.1f s)\n", status ? "FAIL" : "ok  ", setting_name, title, (now_ms() - began) / 1e3);
  if (status || test->is_soak) show(output);
  fflush(stdout);
  fclose(output);
  return status == 0;
}

static bool matches(const char *text, const char *pattern) {
  regex_t compiled;
  if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB)) FAIL("%s is no regular expression", pattern);
  bool found = regexec(&compiled, text, 0, NULL, 0) == 0;
  regfree(&compiled);
  return found;
}

int main(int argc, char **argv) {
  static char words[32];
  snprintf(words, sizeof words, "%s", setting_name = argc > 1 ? argv[1] : "");
  if (argc > 3 || !matches(setting_name, "^((tcp|tls|shm|rdma)([+](cuda|ascend))?|ring[+]cuda)$")) {
    fprintf(stderr, "usage: %s tcp|tls|shm|rdma[+cuda|+ascend]|ring+cuda [FILTER]\n", argv[0]);
    return 2;
  }
  link_name = strtok(words, "+");
  if (on_tls()) link_name = "tcp";
  if (on_ring()) link_name = "shm";
  memory_name = strtok(NULL, "+");
  const char *filter = argc > 2 ? argv[2] : "";
  if (!strcmp(filter, "--peer")) {
    serve_case(STDIN_FILENO);
    return 0;
  }
  set_environment();
  // So that a failed case's peers can be waited for.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  bool passed = true;
  for (size_t i = 0; i < case_count; i++) {
    char title[160];
    snprintf(title, sizeof title, "%s/%s", program_invocation_short_name, cases[i].name);
    if (cases[i].is_for_streams && on_rdma()) continue;
    if (cases[i].is_soak && !strstr(filter, "soak")) continue;
    if (!matches(title, filter)) continue;
    if (cases[i].needs_double && !on_double()) {
      printf("NOTE: %s is left out, because it needs the double.\n", title);
      fflush(stdout);
      continue;
    }
    passed &= run_case(&cases[i], title);
  }
  if (on_tls()) unlink(key_path);
  return !passed;
}
