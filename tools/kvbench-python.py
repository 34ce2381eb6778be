#!/usr/bin/env python3
"""kvbench's access pattern through Python, between two processes on this machine.

    kvbench-python.py lists|arrays|shm|nvlink_intra|weir read|write BLOCK_BYTES BLOCKS_PER_BATCH SECONDS

`lists` and `arrays` go through whichever `mooncake.engine` this interpreter has, and `weir` through `import weir`.
`shm` is `arrays` on the shared-memory transport of stock Mooncake 0.3.14.
`nvlink_intra` is `arrays` with that protocol, which stock takes only if MC_INTRANODE_NVLINK is set.
"""

import ctypes
import os
import sys
from typing import Any

from kvbench_harness import Batches, Plan, Side, main
from kvbench_pools import POOL_BYTES, Pool, new_pool, np


class Weir(Side):
    def __init__(self, way: str, is_target: bool) -> None:
        import weir

        self.engine, self.pool = weir.Engine("127.0.0.1"), new_pool(is_target)
        self.region = self.engine.register(self.pool.words)
        self.card = self.engine.name, self.pool.address, POOL_BYTES

    def prepare(self, card: Any, plan: Plan) -> Batches:
        rows = zip(plan.here, plan.there, strict=True)
        return getattr(self.engine, plan.operation), [(self.region, card, (*row, plan.block)) for row in rows]


class Mooncake(Side):
    def __init__(self, way: str, is_target: bool) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", way if way == "nvlink_intra" else "tcp", ""):
            sys.exit("cannot start the engine")
        self.pool = self.allocate(is_target)
        self.card = self.register(self.pool)

    def allocate(self, is_target: bool) -> Pool:
        return new_pool(is_target)

    def register(self, pool: Pool) -> Any:
        if self.engine.register_memory(pool.address, POOL_BYTES):
            sys.exit("cannot register the pool")
        return f"127.0.0.1:{self.engine.get_rpc_port()}", pool.address

    def prepare(self, card: Any, plan: Plan) -> Batches:
        target, base = card
        here, there, depth = plan.here + self.pool.address, plan.there + base, plan.here.shape[1]
        if depth == 1:
            pairs = zip(here.ravel().tolist(), there.ravel().tolist(), strict=True)
            return getattr(self.engine, f"transfer_sync_{plan.operation}"), [(target, *pair, plan.block) for pair in pairs]
        convert: Any = np.ndarray.tolist if plan.way == "lists" else np.asarray
        lengths = convert(np.full(depth, plan.block, np.uint64))
        move = getattr(self.engine, f"batch_transfer_sync_{plan.operation}" + ("" if plan.way == "lists" else "_arrays"))
        return move, [(target, convert(a), convert(b), lengths) for a, b in zip(here, there, strict=True)]


class MooncakeOnShm(Mooncake):
    """The transport serves only memory that it allocated, and Python has no call for that, so this calls the C++."""

    def __init__(self, way: str, is_target: bool) -> None:
        os.environ["MC_FORCE_SHM"] = "1"
        self.is_target = is_target
        super().__init__(way, is_target)

    def call(self, symbol: str, argument: int) -> int:
        library = ctypes.CDLL(sys.modules["mooncake.engine"].__file__)
        method = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)((symbol, library))
        return int(method(self.engine.get_engine_ptr(), argument))

    def allocate(self, is_target: bool) -> Pool:
        if not is_target:
            return new_pool(is_target)
        address = self.call("_ZN8mooncake14TransferEngine20allocateSharedMemoryEm", POOL_BYTES)
        if not address:
            sys.exit("cannot allocate the pool in /dev/shm")
        return Pool((ctypes.c_char * POOL_BYTES).from_address(address))

    def prepare(self, card: Any, plan: Plan) -> Batches:
        # The initiator maps the target's pool, and must not take those page faults in the timed run.
        target, base = card
        if getattr(self.engine, f"transfer_sync_{plan.operation}")(target, self.pool.address, base, POOL_BYTES):
            sys.exit("cannot map the target's pool")
        return super().prepare(card, plan)

    def close(self) -> None:
        if self.is_target:
            self.call("_ZN8mooncake14TransferEngine16freeSharedMemoryEPv", self.pool.address)


if __name__ == "__main__":
    main({"lists": Mooncake, "arrays": Mooncake, "shm": MooncakeOnShm, "nvlink_intra": Mooncake, "weir": Weir}, __doc__)
