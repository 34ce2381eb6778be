#!/usr/bin/env python3
"""kvbench's access pattern on NVIDIA's NIXL over UCX, between two processes on this machine.

    pip install --no-deps nixl-cu12 numpy
    kvbench-nixl.py tcp|same-host read|write BLOCK_BYTES BLOCKS_PER_BATCH SECONDS

Every request is made before the timed run, which only posts and polls them. Both sides poll, with no progress thread.
compare_peers.py has the UCX settings that suit each size of block. KVBENCH_NIXL names another module than nixl_cu12.
"""

import importlib
import os
from multiprocessing.connection import Connection
from typing import Any

from kvbench_harness import Batches, Plan, Side, main
from kvbench_pools import POOL_BYTES, Pool, new_pool, np


class Nixl(Side):
    def __init__(self, way: str, is_target: bool) -> None:
        os.environ.update(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        os.environ.setdefault("UCX_TLS", "tcp,self" if way == "tcp" else "all")
        self.nixl = importlib.import_module(os.environ.get("KVBENCH_NIXL", "nixl_cu12"))
        # First, so that UCX finds a CUDA context.
        self.pool = new_pool(is_target)
        settings = self.nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        self.agent = self.nixl.nixl_agent("target" if is_target else "initiator", settings)
        # UCX's shared-memory transports cannot report a dead peer, so the default mode rules them out.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        _, *self.place = self.register(self.pool)
        self.card = self.agent.get_agent_metadata(), *self.place

    def register(self, pool: Pool) -> Any:
        """An agent needs no metadata to reach itself."""
        kind, device = "DRAM" if pool.gpu is None else "VRAM", pool.gpu or 0
        self.agent.register_memory([(pool.address, POOL_BYTES, device, "")], kind)
        return None, pool.address, kind, device

    def serve_until_called(self, pipe: Connection) -> None:
        progress = self.agent.agent.getNotifs
        while not pipe.poll():
            # Asking the pipe is slow, so it is rare.
            for _ in range(2000):
                progress({}, [])

    def prepare(self, card: Any, plan: Plan) -> Batches:
        def describe(owner: str, offsets: np.ndarray, base: int, kind: str, device: int) -> Any:
            table = np.zeros((offsets.size, 3), np.uint64)
            table[:, 0], table[:, 1], table[:, 2] = offsets.ravel() + base, plan.block, device
            return self.agent.prep_xfer_dlist(owner, table, kind)

        metadata, *place = card
        local = describe("NIXL_INIT_AGENT", plan.here, *self.place)
        remote = describe(self.agent.add_remote_agent(metadata) if metadata else "initiator", plan.there, *place)
        rows = np.arange(plan.here.size, dtype=np.int32).reshape(plan.here.shape)
        self.requests = [self.agent.make_prepped_xfer(plan.operation.upper(), local, row, remote, row) for row in rows]
        # These are what `transfer` and `check_xfer_state` wrap, at a cost that would show in one block's time.
        post, poll = self.agent.agent.postXferReq, self.agent.agent.getXferStatus
        waiting, done = int(self.nixl._bindings.NIXL_IN_PROG), int(self.nixl._bindings.NIXL_SUCCESS)

        def move(request: int) -> bool:
            state = int(post(request, b""))
            while state == waiting:
                state = int(poll(request))
            return state != done

        return move, [(request._handle,) for request in self.requests]


if __name__ == "__main__":
    main({"tcp": Nixl, "same-host": Nixl}, __doc__)
