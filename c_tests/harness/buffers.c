#include <stdatomic.h>
#include <sys/mman.h>

#include "harness.h"

static uint64_t pattern_word(uint64_t index) {
  uint64_t word = index * 0x9e3779b97f4a7c15u;
  return word ^ word >> 29;
}

// The eight bytes of the pattern that start at `position`.
static uint64_t pattern_at(uint64_t position) {
  unsigned shift = position % 8 * 8;
  uint64_t word = pattern_word(position / 8);
  return shift ? word >> shift | pattern_word(position / 8 + 1) << (64 - shift) : word;
}

static uint64_t word_at(const char *place) {
  uint64_t word;
  memcpy(&word, place, 8);
  return word;
}

static void paint_here(void *argument) {
  buffer_t buffer = *(buffer_t *)argument;
  char *bytes = buffer.is_on_device ? malloc(buffer.size) : buffer.start;
  CHECK(bytes);
  size_t at = 0;
  for (; at + 8 <= buffer.size; at += 8) memcpy(bytes + at, &(uint64_t){pattern_at(buffer.origin + at)}, 8);
  for (; at < buffer.size; at++) bytes[at] = (char)pattern_at(buffer.origin + at);
  if (!buffer.is_on_device) return;
  copy_with_device(buffer.start, bytes, buffer.size);
  free(bytes);
}

// The buffer's bytes where the CPU can read them, until the next call.
static const char *view_of(buffer_t buffer) {
  static _Thread_local char *copy;
  if (!buffer.is_on_device) return buffer.start;
  CHECK((copy = realloc(copy, buffer.size)));
  copy_with_device(copy, buffer.start, buffer.size);
  return copy;
}

void repaint(buffer_t *buffer) {
  static _Atomic uint64_t stretches;
  buffer->origin = ++stretches << 36;
  RUN_IN(buffer->owner, paint_here, buffer);
}

static void map_here(void *argument) {
  buffer_t *buffer = argument;
  if (buffer->is_on_device) {
    buffer->start = allocate_on_device(buffer->size);
    return;
  }
  size_t page = getpagesize();
  char *mapping = mmap(NULL, buffer->size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mapping != MAP_FAILED);
  buffer->start = mapping + page;
  CHECK_EQ(mprotect(buffer->start, buffer->size, PROT_READ | PROT_WRITE), 0);
}

static buffer_t allocate(node_t *owner, size_t size, bool is_on_device) {
  buffer_t buffer = {.owner = owner, .size = size, .is_on_device = is_on_device};
  RUN_IN(owner, map_here, &buffer);
  repaint(&buffer);
  return buffer;
}

buffer_t new_buffer(node_t *owner, size_t size) { return allocate(owner, size, on_device()); }

buffer_t new_host_buffer(node_t *owner, size_t size) { return allocate(owner, size, false); }

buffer_t new_region(node_t *owner, size_t size) {
  buffer_t buffer = new_buffer(owner, size);
  register_buffer(buffer, true);
  return buffer;
}

buffer_t part_of(buffer_t buffer, size_t offset, size_t size) {
  return (buffer_t){buffer.owner, buffer.start + offset, size, buffer.origin + offset, buffer.is_on_device};
}

struct registration {
  buffer_t buffer;
  bool remote_accessible;
};

static void register_here(void *argument) {
  struct registration *asked = argument;
  buffer_t buffer = asked->buffer;
  const char *location = buffer.is_on_device ? "*" : "cpu:0";
  CHECK_EQ(RegisterLocalMemory(engine, buffer.start, buffer.size, location, asked->remote_accessible, true),
           0);
}

void register_buffer(buffer_t buffer, bool remote_accessible) {
  struct registration asked = {buffer, remote_accessible};
  RUN_IN(buffer.owner, register_here, &asked);
}

static void unregister_here(void *buffer) {
  CHECK_PROMPT(CHECK_EQ(unregisterLocalMemory(engine, ((buffer_t *)buffer)->start), 0));
}

void unregister_buffer(buffer_t buffer) { RUN_IN(buffer.owner, unregister_here, &buffer); }

static void unmap_here(void *argument) {
  buffer_t *buffer = argument;
  if (buffer->is_on_device) {
    free_on_device(buffer->start);
    return;
  }
  CHECK_EQ(munmap(buffer->start, buffer->size), 0);
  // Keep the hole, or a later mapping could fill it and hide a stray access.
  (void)mmap(buffer->start, buffer->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
             0);
}

void unmap_buffer(buffer_t buffer) { RUN_IN(buffer.owner, unmap_here, &buffer); }

size_t scattered_place(size_t block, size_t blocks) {
  // A prime above any count of blocks, so this is a permutation.
  return block * 2654435761u % blocks;
}

struct comparison {
  const char *file;
  int line;
  buffer_t buffer, source;
  size_t block;
  bool is_ordered;
};

// The offset of the first byte that differs from the pattern, or `size`.
static size_t first_difference(const char *start, size_t size, uint64_t origin) {
  size_t at = 0;
  while (at + 8 <= size && word_at(start + at) == pattern_at(origin + at)) at += 8;
  while (at < size && start[at] == (char)pattern_at(origin + at)) at++;
  return at;
}

static void compare_here(void *argument) {
  struct comparison *c = argument;
  const char *bytes = view_of(c->buffer);
  size_t blocks = c->buffer.size / c->block;
  for (size_t i = 0; i < blocks; i++) {
    size_t ordered = i * c->block, scattered = scattered_place(i, blocks) * c->block;
    size_t to = c->is_ordered ? ordered : scattered, from = c->is_ordered ? scattered : ordered;
    size_t at = first_difference(bytes + to, c->block, c->source.origin + from);
    if (at < c->block) fail_at(c->file, c->line, "byte %zu of %zu is wrong", to + at, c->buffer.size);
  }
}

void check_blocks(const char *file, int line, buffer_t buffer, buffer_t source, size_t block,
                  bool is_ordered) {
  CHECK(buffer.size == source.size && block > 0 && buffer.size % block == 0);
  struct comparison comparison = {file, line, buffer, source, block, is_ordered};
  RUN_IN(buffer.owner, compare_here, &comparison);
}

void check_holds(const char *file, int line, buffer_t buffer, buffer_t source) {
  check_blocks(file, line, buffer, source, buffer.size, true);
}

static void search_here(void *argument) {
  struct comparison *c = argument;
  const char *bytes = view_of(c->buffer);
  for (size_t at = 0; at + 8 <= c->buffer.size; at += 8) {
    if (word_at(bytes + at) == pattern_at(c->source.origin + at)) {
      fail_at(c->file, c->line, "the word at %zu of %zu has leaked", at, c->buffer.size);
    }
  }
}

void check_holds_none_of(const char *file, int line, buffer_t buffer, buffer_t source) {
  struct comparison comparison = {.file = file, .line = line, .buffer = buffer, .source = source};
  RUN_IN(buffer.owner, search_here, &comparison);
}
