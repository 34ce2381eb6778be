#include <dirent.h>
#include <malloc.h>

#include "harness.h"

int count_entries(const char *path, void (*visit)(int)) {
  DIR *folder = opendir(path);
  CHECK(folder);
  int count = 0;
  for (struct dirent *entry; (entry = readdir(folder));) {
    if (entry->d_name[0] == '.') continue;
    if (visit) visit(atoi(entry->d_name));
    count++;
  }
  closedir(folder);
  return count;
}

int threads(void) { return count_entries("/proc/self/task", NULL); }

int descriptors(void) { return count_entries("/proc/self/fd", NULL); }

int64_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

int64_t status_bytes(const char *field) {
  FILE *status = fopen("/proc/self/status", "re");
  CHECK(status);
  char line[256];
  do CHECK(fgets(line, sizeof line, status));
  while (strncmp(line, field, strlen(field)));
  fclose(status);
  return atoll(line + strlen(field) + 1) * KIB;
}

int64_t restart_peak(void) {
  malloc_trim(0);
  FILE *control = fopen("/proc/self/clear_refs", "we");
  CHECK(control && fputs("5", control) >= 0 && fclose(control) == 0);
  return status_bytes("VmHWM");
}
