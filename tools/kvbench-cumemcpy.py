#!/usr/bin/env python3
"""The limit for kvbench's GPU rows: one cuMemcpy of half the pool, whatever the blocks are.

    KVBENCH_ALONE=1 KVBENCH_MEMORY=cuda:0,pinned kvbench-cumemcpy.py whole read|write BLOCK_BYTES BLOCKS SECONDS
"""

import sys
from typing import Any

import kvbench_cuda as cuda
from kvbench_harness import Batches, Plan, Side, main
from kvbench_pools import POOL_BYTES, Pool, new_pool


class Memcpy(Side):
    def __init__(self, way: str, is_target: bool) -> None:
        self.pool = new_pool(is_target)

    def register(self, pool: Pool) -> Any:
        return pool.address

    def prepare(self, card: Any, plan: Plan) -> Batches:
        ends = (self.pool.address, card) if plan.operation == "read" else (card, self.pool.address)
        return cuda.copy, [(*ends, plan.block)]


if __name__ == "__main__":
    sys.argv[3:5] = str(POOL_BYTES // 2), "1"
    main({"whole": Memcpy}, __doc__)
