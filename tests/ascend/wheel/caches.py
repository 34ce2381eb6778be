"""KV caches in workers, in vllm-ascend's shapes for a 61-layer MLA model.

Whole regions are compared, so stray writes fail as surely as missing ones.
"""

import random

from common import digest, need, pattern

LAYERS, BLOCKS = 61, 12
# The latent and the rope cache of each layer.
BLOCK_BYTES = [128 * 512 * 2, 128 * 64 * 2] * LAYERS


class Cache:
    """Regions in a worker, with the driver's own record of what they must hold."""

    def __init__(self, peer, kinds, sizes):
        self.peer, self.regions, self.model = peer, [], []
        for i, size in enumerate(sizes):
            seed = random.getrandbits(48)
            self.regions.append([peer("alloc", kinds[i // 2 % len(kinds)], size, seed), size])
            self.model.append(bytearray(pattern(seed, size)))

    def address(self, region, offset):
        return self.regions[region][0] + offset

    def expect(self, region, offset, source, source_offset, size):
        self.model[region][offset : offset + size] = source.model[region][source_offset : source_offset + size]
        self.peer.run.verified += size

    def check(self, when):
        found = self.peer("digests", self.regions)
        wrong = [i for i, data in enumerate(self.model) if digest(data) != found[i]]
        need(not wrong, f"wrong bytes in {len(wrong)} region(s) of {self.peer.name} after {when}")


def kv_cache(peer, kinds):
    return Cache(peer, kinds, [BLOCKS * size for size in BLOCK_BYTES])
