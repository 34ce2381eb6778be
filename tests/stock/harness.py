"""Cases, the processes that they start, and transfers with every byte checked.

A node's memory is a file that this process maps too. So a case sees the bytes without asking the node,
also while that is frozen or after it has unmapped them.
"""

import itertools
import mmap
import os
import random
import reprlib
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, NoReturn

import engines
from engines import Notice, Op, Request

KIB, MIB = 1 << 10, 1 << 20
# CURRENT gets every case, and the others those in which they differ. PREVIOUS is the last with a CPU wheel.
OLDEST, MIDDLE, PREVIOUS, CURRENT = RELEASES = ("0.3.9", "0.3.11.post1", "0.3.13.post1", "0.3.14")
# Weir speaks to each of these TCP targets in another way.
TARGETS = (OLDEST, MIDDLE, CURRENT)
# One sends v1 with a connection for each request, and the other v2 on connections that it keeps.
INITIATORS = (OLDEST, CURRENT)
OPS: tuple[Op, Op] = ("read", "write")
P2P = "P2PHANDSHAKE"
ERR_NOT_REGISTERED, ERR_UNREACHABLE, ERR_UNSUPPORTED = -3, -102, -303
ERR_REFUSED, ERR_TIMEOUT, ERR_STILL_RUNNING, ERR_CANCELLED, ERR_PEER_LOST = range(-1001, -1006, -1)
PR_SET_PDEATHSIG = 1
LOG_LINES = 15

BASE_SETTINGS = {
    # Stock would advertise a LAN address.
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    # Away from the default ports, where real engines may be. Old releases know only this spelling.
    "MC_MIN_PRC_PORT": "21000",
    "MC_MAX_PRC_PORT": "25000",
}

# An offset in the initiator's buffer, one in the target's, and a length.
Piece = tuple[int, int, int]


@dataclass
class Case:
    title: str
    body: Callable[["World"], None]


CASES: dict[str, list[Case]] = {"tcp": [], "rdma": []}


def case(link: str, **choices: Iterable[Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds a case for each combination of the choices."""

    def add(body: Callable[..., None]) -> Callable[..., None]:
        for values in itertools.product(*choices.values()):
            title = " ".join([link, body.__name__, *map(str, values)])
            CASES[link].append(Case(title, partial(body, **dict(zip(choices, values, strict=True)))))
        return body

    return add


def expect(actual: object, wanted: object, what: str) -> None:
    assert actual == wanted, f"{what}: {actual!r}, not {wanted!r}"


def until(condition: Callable[[], object]) -> None:
    """Has no limit of its own: the case's limit ends it."""
    while not condition():
        time.sleep(0.002)


def allowing(release: str) -> dict[str, str]:
    """What an engine needs for a stock peer on its host that does not fetch the descriptor from it."""
    return {"WEIR_ALLOW": "127.0.0.1"} if release in (OLDEST, MIDDLE) else {}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def die_with_parent() -> None:
    engines.libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Process:
    """A forked child, because starting Python takes seconds in the guest."""

    def __init__(self, world: "World", title: str, settings: dict[str, str], main: Callable[[], object]) -> None:
        self.title = title
        self.status: int | None = None
        self.log = world.cleanup.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            self._be_child(settings, main)
        world.cleanup.callback(self.kill)
        world.processes.append(self)

    def _be_child(self, settings: dict[str, str], main: Callable[[], object]) -> NoReturn:
        try:
            die_with_parent()
            for descriptor in (1, 2):
                os.dup2(self.log.fileno(), descriptor)
            for name in list(os.environ):
                inherited = name.startswith(("MC_", "WEIR_", "ETCD_")) or name.lower().endswith("_proxy")
                if inherited and name != "WEIR_LOG":
                    del os.environ[name]
            os.environ.update(BASE_SETTINGS | settings)
            main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def is_running(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
        return self.status is None

    def kill(self) -> None:
        if self.is_running():
            os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    @contextmanager
    def frozen(self) -> Iterator[None]:
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        if self.is_running():
            os.kill(self.pid, signal.SIGCONT)

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()


def serve(make: Callable[[], engines.Engine], pipe: Connection) -> NoReturn:
    engine = make()
    pipe.send(engine.name)
    while True:
        method, arguments, keywords = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments, **keywords))


class Node(Process):
    """An engine in a process of its own. `release` is None for Weir."""

    def __init__(
        self,
        world: "World",
        release: str | None,
        link: str,
        settings: dict[str, str],
        make: Callable[[], engines.Engine],
    ) -> None:
        self.world, self.release, self.link, self.settings = world, release, link, settings
        self.pipe, theirs = Pipe()
        world.cleanup.enter_context(self.pipe)
        self.channel = theirs.fileno()
        with theirs:
            super().__init__(world, f"stock {release}" if release else "Weir", settings, partial(serve, make, theirs))
        self.name: str = self.finish()

    def begin(self, method: str, *arguments: object, **keywords: object) -> None:
        """Starts one of the engine's methods. `finish` gives its result."""
        self.pipe.send((method, arguments, keywords))
        print(f"-> {method}{reprlib.repr(arguments)}", file=self.log, flush=True)

    def finish(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            raise AssertionError(f"{self.title} ended") from None

    def call(self, method: str, *arguments: object, **keywords: object) -> Any:
        self.begin(method, *arguments, **keywords)
        return self.finish()

    def counter(self, name: str) -> int:
        return self.call("counter", name)

    def unregistered(self, size: int) -> "Buffer":
        buffer = Buffer(self, size)
        self.begin("map_passed", self.channel, size)
        send_handle(self.pipe, buffer.descriptor, self.pid)
        buffer.address = self.finish()
        return buffer

    def buffer(self, size: int, **how: object) -> "Buffer":
        buffer = self.unregistered(size)
        self.call("register", buffer.address, size, **how)
        return buffer

    def confirms_writes(self) -> bool:
        """Over TCP v1, stock reports a write as soon as its own socket has the bytes."""
        v2 = self.release not in (OLDEST, MIDDLE) and self.settings.get("MC_TCP_PROTO") != "1"
        return self.release is None or self.link == "rdma" or v2


class Buffer:
    """A node's memory, full of random bytes."""

    def __init__(self, node: Node, size: int) -> None:
        self.node, self.size, self.address = node, size, 0
        self.descriptor = descriptor = os.memfd_create("buffer")
        node.world.cleanup.callback(os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.bytes = node.world.cleanup.enter_context(mmap.mmap(descriptor, size))
        self.scramble()

    def scramble(self) -> None:
        # A prime period is much quicker than all-random bytes, and still shows a block in the wrong place.
        period = random.randbytes(min(self.size, 65521))
        self.bytes[:] = (period * (self.size // len(period) + 1))[: self.size]

    def expect(self, wanted: bytes | bytearray, what: str) -> None:
        actual = self.bytes[:]
        if actual != wanted:
            first = next(i for i, (a, b) in enumerate(zip(actual, wanted, strict=True)) if a != b)
            raise AssertionError(f"{what}: {self.node.title} has a wrong byte at offset {first} of {self.size}")


class World:
    """All that one case has started."""

    def __init__(
        self, library: str, wheels: dict[str, str], acl_double: str = "", earlier: str = "", retry_limit: str = ""
    ) -> None:
        self.library, self.wheels, self.acl_double, self.earlier = library, wheels, acl_double, earlier
        self.retry_limit = retry_limit
        self.cleanup = ExitStack()
        self.processes: list[Process] = []

    def weir(
        self,
        name: str = "127.0.0.1:0",
        store: str = P2P,
        transports: dict[str, str | None] | None = None,
        **settings: str,
    ) -> Node:
        """`transports` has the NIC matrix of each one to install."""
        transports = transports or {"tcp": None}
        link = "rdma" if "rdma" in transports else "tcp"
        return Node(self, None, link, settings, partial(engines.Weir, self.library, store, name, transports))

    def stock(self, release: str, name: str = "127.0.0.1:0", store: str = P2P, nics: str = "", **settings: str) -> Node:
        """Uses RDMA if it is given NICs, else TCP."""
        if not nics and "MC_FORCE_SHM" not in settings:
            settings["MC_FORCE_TCP"] = "1"
        make = partial(engines.Stock, self.wheels[release], store, name, nics)
        return Node(self, release, "rdma" if nics else "tcp", settings, make)

    def program(self, *command: str, **settings: str) -> Process:
        return Process(self, os.path.basename(command[0]), settings, partial(os.execvp, command[0], command))

    def check_nodes(self) -> None:
        for node in self.processes:
            if isinstance(node, Node) and node.status is None:
                assert node.is_running(), f"{node.title} ended with status {node.status}"
                if node.release is None:
                    expect(node.counter("rdma.cq_errors"), 0, "completion-queue overruns")
                    node.call("destroy")


class Move:
    """A transfer that `local`'s node makes, and what both buffers must hold after it."""

    def __init__(self, op: Op, local: Buffer, remote: Buffer, pieces: Sequence[Piece] | None = None) -> None:
        self.op, self.local, self.remote = op, local, remote
        self.source, self.sink = (remote, local) if op == "read" else (local, remote)
        self.pieces = [(0, 0, local.size)] if pieces is None else pieces
        self.source.scramble()
        self.sent, self.wanted = self.source.bytes[:], bytearray(self.sink.bytes)
        for here, there, length in self.pieces:
            start, to = (there, here) if op == "read" else (here, there)
            self.wanted[to : to + length] = self.sent[start : start + length]
        self.what = f"{op} of {len(self.pieces)} by {local.node.title}"

    def requests(self) -> list[Request]:
        return [(self.local.address + here, self.remote.address + there, size) for here, there, size in self.pieces]

    def arguments(self, times: int = 1) -> tuple[Op, str, list[Request]]:
        return self.op, self.remote.node.name, self.requests() * times

    def has_begun(self) -> bool:
        return self.sink.bytes[:16] == self.wanted[:16]

    def check(self) -> None:
        if self.op == "write" and not self.local.node.confirms_writes():
            until(lambda: self.sink.bytes[:] == self.wanted)
        self.sink.expect(self.wanted, self.what)
        self.source.expect(self.sent, self.what)

    def run(self, notice: Notice | None = None) -> None:
        """Also checks, by Weir's counters, that the bytes took the stock node's link."""
        initiator, target = self.local.node, self.remote.node
        weir, stock = (target, initiator) if initiator.release else (initiator, target)
        size = sum(length for _, _, length in self.pieces)
        if stock.link == "tcp":
            counter = f"mooncake_tcp.{self.op if weir is initiator else 'served'}_bytes"
        elif weir is initiator:
            counter = f"rdma.{self.op}_bytes"
        else:
            # RDMA passes the target's CPU by.
            counter, size = "mooncake_tcp.served_bytes", 0
        before = weir.counter(counter)
        expect(initiator.call("transfer", *self.arguments(), notice), 0, self.what)
        self.check()
        # A target may count its bytes just after the initiator has them.
        until(lambda: weir.counter(counter) >= before + size)
        expect(weir.counter(counter) - before, size, counter)

    def run_over(self, link: str, notice: Notice | None = None) -> None:
        """As `run`, between two Weir engines."""
        node, counter = self.local.node, f"{link}.{self.op}_bytes"
        before = node.counter(counter)
        expect(node.call("transfer", *self.arguments(), notice), 0, self.what)
        self.check()
        expect(node.counter(counter) - before, sum(length for _, _, length in self.pieces), counter)
        if notice:
            expect(self.remote.node.call("await_notices")[0], [notice], "the notices")


def scattered(count: int, size: int, slot: int) -> list[Piece]:
    """Blocks of `size` bytes, one in each `slot` bytes, in a different order on each side."""
    places = range(0, count * slot, slot)
    return [(here, there, size) for here, there in zip(places, random.sample(places, count), strict=True)]


def every_shape(local: Buffer, remote: Buffer) -> None:
    """Reads and writes one byte, odd sizes, nearly the whole buffer, and batches."""
    slot = local.size // 100
    mixed = [(here, there, random.randint(1, slot)) for here, there, _ in scattered(100, 0, slot)]
    shapes = [(0, 0, 1)], [(3, 5, 4099)], [(1, 2, 65537)], [(7, 1, local.size - 9)], scattered(64, 512, KIB), mixed
    for pieces, op in itertools.product(shapes, OPS):
        Move(op, local, remote, pieces).run()


def both_ways(first: Buffer, second: Buffer) -> None:
    for (local, remote), op in itertools.product([(first, second), (second, first)], OPS):
        Move(op, local, remote).run()


def read_and_write(local: Buffer, remote: Buffer, link: str) -> None:
    """Between two Weir engines."""
    for op in OPS:
        Move(op, local, remote).run_over(link, (local.node.title, op))


def notices_both_ways(mine: Buffer, theirs: Buffer) -> None:
    """`mine` is Weir's. Stock's Python module cannot send a notice without a transfer."""
    weir, stock = mine.node, theirs.node
    alone = [("weir", "alone"), ("wéir", 'a "quote", a \\, a\nnewline and 鍵'), ("weir", "long" * 25_000)]
    for notice in alone:
        weir.call("notify", stock.name, notice)
    expect(stock.call("notices"), alone, "stock's notices")
    for (local, remote), op in itertools.product([(mine, theirs), (theirs, mine)], OPS):
        notice = (local.node.title, f'after a "{op}"\n鍵')
        Move(op, local, remote).run(notice)
        expect(remote.node.call("await_notices")[0], [notice], f"{remote.node.title}'s notices")


def probes_both_ways(weir: Node, stock: Node) -> None:
    expect(stock.call("probe", weir.name), 0, "stock's probe")
    expect(weir.call("probe", stock.name), 0, "Weir's probe")


def expect_said(node: Node, *phrases: str) -> None:
    for phrase in phrases:
        assert phrase in node.output(), f"{node.title} did not say {phrase!r}"


def run_case(case: Case, world: World, limit_seconds: int) -> bool:
    def give_up(*_: object) -> NoReturn:
        raise AssertionError(f"no result after {limit_seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    random.seed(case.title)
    started = time.monotonic()
    with world.cleanup:
        try:
            signal.alarm(limit_seconds)
            case.body(world)
            world.check_nodes()
            signal.alarm(0)
        except Exception as error:
            signal.alarm(0)
            print(f"FAIL {case.title}: {error}")
            lines = traceback.format_exc().splitlines()
            for process in world.processes:
                lines.append(f"{process.title} ({'running' if process.is_running() else process.status}) wrote:")
                lines += [f"  {line[:300]}" for line in process.output().splitlines()[-LOG_LINES:]]
            sys.stdout.writelines(f"    {line}\n" for line in lines)
            return False
    print(f"ok {case.title} ({time.monotonic() - started:.1f} s)")
    return True
