// Runs each case in a process of its own: PROGRAM LINK [FILTER], where FILTER is a regular expression.

#include <regex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weir.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <utility>

#include "harness.h"

std::string link_name;

namespace {

constexpr unsigned kCaseSeconds = 150;

struct Entry {
  const char *title;
  Reach reach;
  void (*body)();
};

std::vector<Entry> &Cases() {
  static std::vector<Entry> cases;
  return cases;
}

std::mutex log_lock;
std::vector<std::string> warnings, summaries;

void Record(void *, int level, const char *line) {
  std::lock_guard hold(log_lock);
  fprintf(stderr, "%s\n", line);
  if (level <= WEIR_LOG_WARN) warnings.push_back(line);
  if (strstr(line, "finalizing ")) summaries.push_back(line);
}

bool Run(const Entry &entry, const std::string &title) {
  const Stopwatch watch;
  FILE *log = fdopen(memfd_create("log", MFD_CLOEXEC), "w+");
  CHECK(log);
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(fileno(log), STDERR_FILENO);
    alarm(kCaseSeconds);
    CHECK_EQ(weir_set_log_callback(Record, nullptr, WEIR_LOG_INFO), 0);
    CHECK_EQ(aclrtSetDevice(0), 0);
    entry.body();
    exit(0);
  }
  int status = -1;
  waitpid(pid, &status, 0);
  if (status == 0) {
    printf("ok   %s (%.1f s)\n", title.c_str(), watch.Milliseconds() / 1000.0);
  } else {
    printf("FAIL %s: %s\n", title.c_str(), WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "see below");
    rewind(log);
    for (char line[1000]; fgets(line, sizeof line, log);) printf("     %s", line);
  }
  fclose(log);
  fflush(stdout);
  return status == 0;
}

}  // namespace

Case::Case(const char *title, Reach reach, void (*body)()) { Cases().push_back({title, reach, body}); }

void Fail(const char *file, int line, const std::string &why) {
  fprintf(stderr, "%s:%d: %s\n", file, line, why.c_str());
  _exit(1);
}

std::vector<std::string> TakeWarnings() {
  std::lock_guard hold(log_lock);
  return std::exchange(warnings, {});
}

bool LoggedOnce(const std::string &cause) {
  const auto lines = TakeWarnings();
  return lines.size() == 1 && lines[0].find(cause) != std::string::npos;
}

size_t BytesCarried(const std::string &link) {
  std::lock_guard hold(log_lock);
  size_t bytes = 0;
  for (const auto &line : summaries)
    for (const auto &counter : {" " + link + ".read_bytes=", " " + link + ".write_bytes="})
      if (const char *found = strstr(line.c_str(), counter.c_str())) bytes += atol(found + counter.size());
  return bytes;
}

int main(int count, char **arguments) {
  if (count == 5 && strcmp(arguments[1], "--target") == 0) return Target::Serve(arguments + 2);
  CHECK(count == 2 || count == 3);
  link_name = arguments[1];
  if (link_name != "rdma") setenv("MC_FORCE_TCP", "1", 1);
  if (link_name == "tcp") setenv("WEIR_SAME_HOST", "off", 1);
  const Reach needed = link_name == "shm" ? kOnce : link_name == "tcp" ? kLocalLinks : kEveryLink;
  regex_t filter;
  CHECK_EQ(regcomp(&filter, count == 3 ? arguments[2] : "", REG_EXTENDED | REG_NOSUB), 0);
  bool all_passed = true;
  for (const Entry &entry : Cases()) {
    const std::string title = basename(arguments[0]) + (" " + link_name + " " + entry.title);
    if (entry.reach < needed || regexec(&filter, title.c_str(), 0, nullptr, 0) != 0) continue;
    all_passed &= Run(entry, title);
  }
  return all_passed ? 0 : 1;
}
