#!/usr/bin/env python3
"""kvbench's access pattern on DLSlime, between two processes on this machine.

    pip install --no-deps dlslime numpy
    kvbench-dlslime.py tcp|rxe0 read|write BLOCK_BYTES BLOCKS_PER_BATCH SECONDS

On TCP it makes a connection for each block, so run it in a network namespace that takes those with it.
"""

import os
import time
from collections.abc import Iterator
from typing import Any

import dlslime
from kvbench_harness import Batches, Plan, Side, main
from kvbench_pools import POOL_BYTES, new_pool, np

# The local region, the remote one, the remote offset, the local one, and the length.
Assignment = tuple[int, int, int, int, int]
# A future on TCP tracks only this many blocks, and may report the others done before they are.
BLOCKS_PER_CALL = 32


class OnRdma(Side):
    def __init__(self, way: str, is_target: bool) -> None:
        self.endpoint, self.pool = self.new_endpoint(way), new_pool(is_target)
        self.region = self.endpoint.register_memory_region("pool", self.pool.address, 0, POOL_BYTES)
        self.card = self.endpoint.endpoint_info()

    def new_endpoint(self, way: str) -> Any:
        return dlslime.RDMAEndpoint(way)

    def meet(self, card: Any) -> None:
        self.endpoint.connect(card)

    def assignments(self, card: Any, plan: Plan) -> list[list[Assignment]]:
        """Connects, and gives the blocks of each batch."""
        self.meet(card)
        regions = self.region, self.endpoint.register_remote_memory_region("pool", card["mr_info"]["pool"])
        rows = zip(plan.there.tolist(), plan.here.tolist(), strict=True)
        return [[(*regions, *offsets, plan.block) for offsets in zip(*row, strict=True)] for row in rows]

    def prepare(self, card: Any, plan: Plan) -> Batches:
        begin = getattr(self.endpoint, plan.operation)
        return lambda batch: begin(batch).wait(), [(batch,) for batch in self.assignments(card, plan)]


class OnTcp(OnRdma):
    def new_endpoint(self, way: str) -> Any:
        return dlslime.TcpEndpoint("127.0.0.1")

    def settle(self) -> None:
        """A write ends once it is in the socket, and nothing tells when it has landed."""
        time.sleep(0.1)

    def prepare(self, card: Any, plan: Plan) -> Batches:
        def move(*calls: tuple[Any, list[Assignment]]) -> bool:
            for begin, blocks in calls:
                future = begin(blocks)
                # `wait` would spin on a core that DLSlime's threads need.
                while (status := future.wait_for(0)) is None:
                    os.sched_yield()
                if status:
                    return True
            return False

        self.word = np.zeros(1, np.uint64)
        word = self.endpoint.register_memory_region("word", self.word.ctypes.data, 0, 8)

        def calls(batch: list[Assignment]) -> Iterator[tuple[Any, list[Assignment]]]:
            for at in range(0, len(batch), BLOCKS_PER_CALL):
                yield getattr(self.endpoint, plan.operation), batch[at : at + BLOCKS_PER_CALL]
                if plan.operation == "write":
                    # Without this read, writes outrun the target's backlog of 64 connections and stall for a second.
                    yield self.endpoint.read, [(word, batch[0][1], 0, 0, 8)]

        return move, [tuple(calls(batch)) for batch in self.assignments(card, plan)]


if __name__ == "__main__":
    main({"tcp": OnTcp, "rxe0": OnRdma}, __doc__)
