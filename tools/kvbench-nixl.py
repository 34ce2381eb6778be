#!/usr/bin/env python3
"""kvbench's access pattern on NVIDIA's NIXL over UCX, between two processes on this machine.

    pip install --no-deps nixl-cu12 && pip install numpy
    kvbench-nixl.py tcp|same-host read|write BLOCK_BYTES BLOCKS_PER_BATCH SECONDS

Descriptor lists are prepared once, as vLLM does, so Python costs a few calls per batch.
Only the target has a progress thread: the initiator polls, and one there would halve NIXL's rate.
The exit status is 0 only if each block ends with the right bytes. GB means 10^9 bytes.
"""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

POOL_BYTES = 1 << 30


def start(name: str, is_source: bool) -> tuple[Any, np.ndarray]:
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"], enable_prog_thread=name == "target"))
    pool = np.frombuffer(bytearray(POOL_BYTES), np.uint64)
    pool[:] = np.arange(1, pool.size + 1, dtype=np.uint64) if is_source else 0
    agent.register_memory([(pool.ctypes.data, POOL_BYTES, 0, "")], "DRAM")
    return agent, pool


def last_words(pool: np.ndarray, offsets: np.ndarray, block: int) -> np.ndarray:
    return pool[(offsets + block) // 8 - 1]


def serve(pipe: Connection, is_source: bool, block: int) -> None:
    agent, pool = start("target", is_source)
    pipe.send((agent.get_agent_metadata(), pool.ctypes.data))
    pipe.send(last_words(pool, pipe.recv(), block))
    pipe.recv()


def main(path: str, operation: str, block: int, depth: int, seconds: float) -> None:
    os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS="tcp,self" if path == "tcp" else "all", NIXL_LOG_LEVEL="ERROR")
    if path == "same-host":
        # Without it, NIXL cannot use UCX's shared-memory transports.
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(far_end, operation == "read", block), daemon=True).start()
    far_end.close()
    agent, pool = start("initiator", operation == "write")
    metadata, remote_base = pipe.recv()
    target = agent.add_remote_agent(metadata)

    pairs = POOL_BYTES // (2 * block) // depth * depth
    offsets = [np.random.default_rng(side).permutation(pairs).astype(np.uint64) * (2 * block) for side in (0, 1)]

    def prepare(owner: str, addresses: np.ndarray) -> Any:
        table = np.column_stack([addresses, np.full(pairs, block), np.zeros(pairs)]).astype(np.uint64)
        return agent.prep_xfer_dlist(owner, table, "DRAM")

    local = prepare("NIXL_INIT_AGENT", offsets[0] + pool.ctypes.data)
    remote = prepare(target, offsets[1] + remote_base)
    batches = np.arange(pairs, dtype=np.int32).reshape(-1, depth)

    def run(limit: float) -> tuple[list[float], float]:
        latencies, begin = [], time.perf_counter()
        while (started := time.perf_counter()) < begin + limit:
            batch = batches[len(latencies) % len(batches)]
            transfer = agent.make_prepped_xfer(operation.upper(), local, batch, remote, batch)
            state = agent.transfer(transfer)
            while state == "PROC":
                os.sched_yield()
                state = agent.check_xfer_state(transfer)
            if state != "DONE":
                sys.exit("a transfer failed")
            transfer.release()
            latencies.append(time.perf_counter() - started)
        return latencies, time.perf_counter() - begin

    run(0.5)
    latencies, elapsed = run(seconds)
    moved = min(pairs, len(latencies) * depth)
    pipe.send(offsets[1][:moved])
    if not np.array_equal(pipe.recv(), last_words(pool, offsets[0][:moved], block)):
        sys.exit("the pool holds wrong bytes")
    print(f"gb_per_s={len(latencies) * depth * block / elapsed / 1e9:.4f} p50_us={np.median(latencies) * 1e6:.1f}", flush=True)
    pipe.send(None)
    os._exit(0)


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5]))
