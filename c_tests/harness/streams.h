// A program's own CUDA memory, and its work on streams. These are driver calls, so they work on a real GPU too.
#ifndef STREAMS_H
#define STREAMS_H

#include "harness.h"

// Long enough for a transfer that did not wait to have ended, as a rule.
#define WHILE_MS 20

// Holds a stream up, as a long kernel would, until it is ended.
typedef struct {
  node_t *owner;
  // NULL for the default stream.
  void *stream;
  uint32_t *word;
  int gpu;
} kernel_t;

kernel_t start_kernel(node_t *owner, void *stream);
// The same, on the default stream of the second GPU.
kernel_t start_kernel_on_second_gpu(node_t *owner);
void end_kernel(kernel_t kernel);
// Of the second GPU.
buffer_t new_region_on_second_gpu(node_t *owner, size_t size);
// A region as PyTorch's expandable segments are: one range, several allocations.
buffer_t new_segments(node_t *owner);
int gpu_count(void);

// Has the stream copy `from` over `*to`, which is taken to hold that from now on.
void queue_copy(buffer_t *to, buffer_t from, void *stream);

void *new_stream(node_t *owner, bool is_blocking);
void destroy_stream(node_t *owner, void *stream);
bool is_idle(node_t *owner, void *stream);

#endif
