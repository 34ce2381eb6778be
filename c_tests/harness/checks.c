#include <inttypes.h>
#include <stdarg.h>
#include <time.h>

#include "harness.h"

static void show_counters(void) {
  uint64_t value;
  for (size_t i = 0;
       weir_counter_name(i) && engine && weir_counter(engine, weir_counter_name(i), &value) == 0; i++) {
    if (value) fprintf(stderr, "%s=%" PRIu64 " ", weir_counter_name(i), value);
  }
  fputc('\n', stderr);
}

void fail_at(const char *file, int line, const char *format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "%s:%d: %s\nweir_last_error: %s\n", file, line, text, weir_last_error());
  show_counters();
  _exit(3);
}

void check_range(const char *file, int line, const char *what, int64_t got, int64_t least,
                 const int64_t *most) {
  if (!most && got != least) fail_at(file, line, "%s is %" PRId64 ", not %" PRId64, what, got, least);
  if (most && (got < least || got > *most)) {
    fail_at(file, line, "%s is %" PRId64 ", outside %" PRId64 "..%" PRId64, what, got, least, *most);
  }
}

// Only another failure replaces the sentence, so cause one that can be recognised.
void forget_last_error(void) { freeNotifsMsgBuf(NULL, 987654321); }

void check_says(const char *file, int line, const char *words) {
  const char *sentence = weir_last_error();
  if (strstr(sentence, " 987654321 ")) fail_at(file, line, "the call left no sentence");
  if (!strstr(sentence, words)) fail_at(file, line, "the sentence lacks \"%s\"", words);
}

int64_t now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_ms(int ms) { nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000L}, NULL); }

void clear_settings(void) {
  for (char **entry = environ; *entry;) {
    bool is_setting = !strncmp(*entry, "MC_", 3) || !strncmp(*entry, "WEIR_", 5);
    if (is_setting && strncmp(*entry, "WEIR_LOG=", 9)) {
      char name[256];
      snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
      CHECK_EQ(unsetenv(name), 0);
    } else {
      entry++;
    }
  }
}
