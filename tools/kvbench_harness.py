"""kvbench's access pattern, timing and check, for the libraries that are driven from Python.

As in kvbench.c, blocks lie at random places in a pool on each side; kvbench_pools.py has the pools' settings.
With KVBENCH_ALONE=1, one process has both pools. KVBENCH_MATMUL=N multiplies N × N matrices beside the timed run.
The exit status is 0 only if the timed run left the right bytes in the destination, and no others. GB means 10^9 bytes.
"""

import itertools
import multiprocessing
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from kvbench_matmul import Matmul
from kvbench_pools import POOL_BYTES, Pool, new_pool, np

# A function that moves one batch and gives a true value if that failed, and its arguments for each batch.
Batches = tuple[Callable[..., object], Sequence[tuple[Any, ...]]]
# The seconds that each batch took, and further figures to print.
Result = tuple[np.ndarray, str]


class Plan(NamedTuple):
    """`here` and `there` hold the offsets in the initiator's pool and in the target's, with a row for each batch."""

    way: str
    operation: str
    block: int
    here: np.ndarray
    there: np.ndarray


class Side(ABC):
    """One process's use of a library. `card` is what the other side needs to reach this one."""

    pool: Pool
    card: Any

    @abstractmethod
    def __init__(self, way: str, is_target: bool) -> None: ...

    @abstractmethod
    def prepare(self, card: Any, plan: Plan) -> Batches:
        """Runs on the initiator, before anything is timed."""

    def register(self, pool: Pool) -> Any:
        """Gives the pool's card. KVBENCH_ALONE needs this."""
        raise NotImplementedError

    def meet(self, card: Any) -> None:  # noqa: B027
        """Runs on the target, with the initiator's card."""

    def serve_until_called(self, pipe: Connection) -> None:
        pipe.poll(None)

    def settle(self) -> None:  # noqa: B027
        """Waits for bytes that are still on their way after their batch has ended."""

    def close(self) -> None:  # noqa: B027
        """Removes whatever would outlive the process."""


def clear_or_check(pool: Pool, plan: Plan, is_destination: bool, batches: int | None) -> bool:
    """Clears a destination, or tells whether it holds just what the first batches should have delivered."""
    if is_destination and batches is not None:
        ends = (plan.there, plan.here) if plan.operation == "read" else (plan.here, plan.there)
        return pool.holds(*(offsets[:batches].ravel() for offsets in ends), plan.block)
    if is_destination:
        pool.clear()
    return True


def be_target(kind: type[Side], plan: Plan, pipe: Connection, initiators_end: Connection) -> None:
    initiators_end.close()
    with closing(kind(plan.way, True)) as side:
        if plan.operation == "read":
            side.pool.fill()
        pipe.send(side.card)
        side.meet(pipe.recv())
        pipe.send(None)
        side.serve_until_called(pipe)
        pipe.send(clear_or_check(side.pool, plan, plan.operation == "write", pipe.recv()))
        side.serve_until_called(pipe)
        is_right = clear_or_check(side.pool, plan, plan.operation == "write", pipe.recv())
    pipe.send(is_right)
    os._exit(0)


def run(work: Batches, seconds: float) -> np.ndarray:
    """Gives the seconds that each batch took."""
    (move, batches), clock = work, time.perf_counter
    times = [clock()]
    until = times[0] + seconds
    for batch in itertools.cycle(batches):
        if move(*batch):
            sys.exit("a transfer failed")
        times.append(now := clock())
        if now >= until:
            break
    return np.diff(times)


def timed_run(side: Side, work: Batches, seconds: float) -> Result:
    if not (size := os.environ.get("KVBENCH_MATMUL")):
        return run(work, seconds), ""
    times, percent = Matmul(side.pool.gpu or 0, int(size)).slowdown_beside(lambda: run(work, seconds), seconds)
    return times, f" slowdown_percent={percent:.2f}"


def exercise(side: Side, work: Batches, plan: Plan, seconds: float, ask: Callable[[int | None], object]) -> Result:
    """`ask` has the target do its `clear_or_check`."""
    is_read = plan.operation == "read"
    run(work, 0)  # The first batch may have to connect.
    # A library may still be setting up its fastest path between GPUs.
    run(work, min(seconds / 5, 0.5) if side.pool.gpu is None else seconds)
    # Clears what the warm-up delivered, so that only the timed run can satisfy the check.
    side.settle()
    clear_or_check(side.pool, plan, is_read, None)
    ask(None)
    times, more = timed_run(side, work, seconds)
    side.settle()
    if not ask(times.size) or not clear_or_check(side.pool, plan, is_read, times.size):
        sys.exit("the pool holds wrong bytes")
    return times, more


def measure_alone(kind: type[Side], plan: Plan, seconds: float) -> Result:
    with closing(kind(plan.way, False)) as side:
        other, is_write = new_pool(True), plan.operation == "write"
        (side.pool if is_write else other).fill()
        work = side.prepare(side.register(other), plan)
        return exercise(side, work, plan, seconds, partial(clear_or_check, other, plan, is_write))


def measure(kind: type[Side], plan: Plan, seconds: float) -> Result:
    pipe, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("fork").Process(target=be_target, args=(kind, plan, far_end, pipe))
    target.start()
    far_end.close()

    def ask(message: object) -> Any:
        pipe.send(message)
        return pipe.recv()

    with closing(pipe), closing(kind(plan.way, False)) as side:
        if plan.operation == "write":
            side.pool.fill()
        card = pipe.recv()
        pipe.send(side.card)
        work = side.prepare(card, plan)
        pipe.recv()
        result = exercise(side, work, plan, seconds, ask)
        target.join()
        return result


def main(ways: dict[str, type[Side]], usage: str | None) -> None:
    if len(sys.argv) != 6 or sys.argv[1] not in ways or sys.argv[2] not in ("read", "write"):
        sys.exit(usage)
    block, depth, seconds = int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
    if block <= 0 or block % 8 or not 0 < 2 * block * depth <= POOL_BYTES:
        sys.exit("BLOCK_BYTES must be a multiple of 8, and a batch must fit in half of KVBENCH_POOL_MIB")
    pairs = POOL_BYTES // (2 * block) // depth * depth
    places = (np.random.default_rng(side).permutation(pairs).astype(np.uint64).reshape(-1, depth) for side in (0, 1))
    plan = Plan(sys.argv[1], sys.argv[2], block, *(place * (2 * block) for place in places))
    times, more = (measure_alone if os.environ.get("KVBENCH_ALONE") else measure)(ways[plan.way], plan, seconds)
    print(f"gb_per_s={depth * block / times.mean() / 1e9:.4f} p50_us={np.median(times) * 1e6:.1f}{more}", flush=True)
    os._exit(0)
