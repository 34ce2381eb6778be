// The main job: a whole DeepSeek-V3 KV cache in one TransferSync. The real blocks have 128 and 16 KiB.
#include "harness.h"

#define REGIONS 122
#define BLOCKS 1024

TEST(pull_then_unregister_and_unmap) {
  node_t *prefill = start_pair();
  static move_t layers[REGIONS];
  static weir_op_desc_t descs[REGIONS * BLOCKS];
  size_t count = 0, bytes = 0, small_block = BY_LINK(256, 16);
  for (size_t i = 0; i < REGIONS; i++) {
    layers[i] = new_move(self, prefill, WEIR_READ, BLOCKS, i % 2 ? small_block : 8 * small_block);
    count += describe(layers[i], descs + count);
    bytes += layers[i].local.size;
  }
  CHECK_EQ(TransferSync(engine, prefill->name, WEIR_READ, descs, count, BULK_MS), WEIR_SYNC_SUCCESS);
  CHECK_EQ(counter(self, "descriptors.completed"), 124928);
  CHECK_EQ(carried(self, WEIR_READ), bytes);

  for (size_t i = 0; i < REGIONS; i++) {
    CHECK_ARRIVED(layers[i]);
    unregister_buffer(layers[i].local);
    unmap_buffer(layers[i].local);
    unregister_buffer(layers[i].remote);
    unmap_buffer(layers[i].remote);
  }
  CHECK_EQ(counter(self, "regions") + counter(prefill, "regions"), 0);
  CHECK_WORKS(self, prefill);
}
