"""Two NICs on each side, and a cable that is cut under a transfer between Weir and stock."""

import ctypes
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import engines
from engines import Op
from fabric import Nic, switched_nics
from harness import CURRENT, KIB, MIB, OLDEST, P2P, Buffer, Move, Node, World, case, expect, scattered

RELEASES = (OLDEST, CURRENT)
SIZE, BLOCK = 2 * MIB, 64 * KIB
# Far more than handshakes and probes put on a cable.
DATA = 32 * KIB
# Even a small transfer is then spread over the NICs, and the kernel cannot finish a large one by itself.
SMALL_STEPS = {"MC_SLICE_SIZE": "8192", "MC_MAX_WR": "8"}
# For this long, by the wall clock, stock shuns a path that has failed, and a NIC of its own that has come back.
STOCK_PAUSE_SECONDS = 30
FAULTS = {"silent": Nic.set_passing, "unplugged": Nic.set_plugged}


class Stock(engines.Stock):
    def __init__(self, world: World, release: str, nics: str) -> None:
        ctypes.CDLL(world.retry_limit, ctypes.RTLD_GLOBAL)
        super().__init__(world.wheels[release], P2P, "127.0.0.1:0", nics)

    def transfer(self, *arguments: Any) -> int:
        """On a new thread, because with two NICs a thread's random numbers can pick the same one for ever."""
        with ThreadPoolExecutor() as thread:
            return thread.submit(super().transfer, *arguments).result()


def write_until(condition: Callable[[], bool], local: Buffer, remote: Buffer) -> None:
    Move("write", local, remote).run()
    while not condition():
        # It is the guest's own clock, and Weir does not go by it.
        time.clock_settime(time.CLOCK_REALTIME, time.time() + STOCK_PAUSE_SECONDS)
        time.sleep(0.2)
        Move("write", local, remote).run()


def await_use(nic: Nic, local: Buffer, remote: Buffer) -> None:
    wanted = nic.carried() + DATA
    write_until(lambda: nic.carried() > wanted, local, remote)


def run_across_cut(move: Move, nic: Nic, cut: Callable[[], None]) -> bool:
    """Gives whether the cut came while the cable was in use, and before it had carried half of its share."""
    before, initiator = nic.carried(), move.local.node
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        initiator.begin("transfer", *move.arguments())
        while nic.carried() <= before + DATA and not initiator.pipe.poll():
            time.sleep(0.0005)
        cut()
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    carried = nic.carried() - before
    expect(initiator.finish(), 0, f"{move.what} across the cut")
    move.check()
    return DATA < carried < SIZE // 4


@case("rdma", release=RELEASES, initiator=("weir", "stock"), side=["at_weir"], fault=FAULTS)
@case("rdma", release=RELEASES, initiator=["weir"], side=["at_stock"], fault=FAULTS)
# Stock blames the peer when a NIC of its own is silent, and keeps sending there.
@case("rdma", release=[CURRENT], initiator=["stock"], side=["at_stock"], fault=["unplugged"])
def soak_failover(
    world: World, release: str, initiator: str, side: str, fault: str, ops: tuple[Op, ...] = ("write", "read")
) -> None:
    nics = switched_nics(world, 4)
    names = [nic.name for nic in nics]
    weir = world.weir(transports={"rdma": json.dumps({"cpu:0": [names[:2], []]})}, **SMALL_STEPS)
    # Each of its workers spins, on the guest's only CPU. And after a failure it may try a GID that leads nowhere.
    settings = SMALL_STEPS | {"MC_WORKERS_PER_CTX": "1", "MC_GID_INDEX": "1"}
    stock = Node(world, release, "rdma", settings, partial(Stock, world, release, ",".join(names[2:])))
    nodes = (weir, stock) if initiator == "weir" else (stock, weir)
    large, small = ([node.buffer(size) for node in nodes] for size in (SIZE, 8 * DATA))
    nic = nics[0 if side == "at_weir" else 2]
    set_sound = partial(FAULTS[fault], nic)
    await_use(nic, *small)
    for op in ops:
        was_in_time = False
        while not was_in_time:
            move = Move(op, *large, scattered(SIZE // BLOCK, BLOCK, BLOCK))
            was_in_time = run_across_cut(move, nic, partial(set_sound, False))
            if (initiator, side, fault) == ("stock", "at_weir", "unplugged"):
                write_until(lambda: f"the port of {nic.name} is down" in stock.output(), *small)
            set_sound(True)
            await_use(nic, *small)
    expect(weir.counter("descriptors.failed"), 0, "Weir's failed descriptors")


@case("rdma")
def writes_outlive_a_port_of_stock(world: World) -> None:
    """Stock then refuses new queue pairs there, and leaves the NIC out of its matrix until it is back."""
    soak_failover(world, CURRENT, "weir", "at_stock", "unplugged", ("write",))
