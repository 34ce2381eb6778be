"""What compare.py measures: the contestants of each table, and Weir's targets."""

import math
from collections.abc import Callable
from typing import NamedTuple

from compare_peers import MOONCAKE_ON_TCP, Peers
from compare_runs import KIB, MIB, Contestant, Row, kvbench, with_variables

WEIR = "target/release/libweir.so"
PYTHON = "target/python-bench/bin/python"
KEY = "target/bench.key"
SHAPES = [(4, 1024), (16, 1024), (128, 256), (1024, 32)]  # KiB a block, blocks a batch

# A word says why there is no number.
Figure = float | str
Figures = dict[str, Figure]


class SmallPages(NamedTuple):
    """`target` is a share of the same link's rate with blocks of 1 MiB."""

    size: int
    blocks: int
    variables: dict[str, str]
    target: float


SMALL_PAGES = {
    "scattered": SmallPages(576, 32768, {}, 0.4),
    "in runs of 32": SmallPages(1152, 16384, {"KVBENCH_RUN": "32"}, 0.8),
    "strided": SmallPages(256, 32768, {"KVBENCH_STRIDE": "64"}, 0.3),
    "a batch each": SmallPages(8 * KIB, 1024, {"KVBENCH_OPEN": "64"}, 0.5),
}


def marked(figure: str, meets_target: bool) -> str:
    return figure if meets_target else f"{figure} ✗"


class Ratio(NamedTuple):
    """Of one contestant to the highest of `others`. A cell that misses its target is marked."""

    head: str
    one: str
    others: tuple[str, ...]
    meets: Callable[[Row, float], bool] = lambda *_: True

    def cell(self, row: Row, results: dict[Row, Figures]) -> str:
        one, others = results[row][self.one], [results[row][other] for other in self.others]
        best = max((other for other in others if not isinstance(other, str)), default=0)
        if isinstance(one, str) or not best:
            return ""
        ratio = one / best
        return marked(f"{ratio:.2f}", self.meets(row, ratio))


class ShareOfBulk(NamedTuple):
    """Of one contestant's rate in a row to its own rate with blocks of 1 MiB."""

    head: str
    one: str

    def cell(self, row: Row, results: dict[Row, Figures]) -> str:
        if not row.pattern:
            return ""
        share = results[row][self.one] / results[Row(MIB, 32, row.op)][self.one]
        return marked(f"{share:.2f}", share >= SMALL_PAGES[row.pattern].target)


class ShareOfRate(NamedTuple):
    """Of one contestant's rate to a target in GB/s."""

    one: str
    target: float

    @property
    def head(self) -> str:
        return f"{self.one} ÷ {self.target} GB/s"

    def cell(self, row: Row, results: dict[Row, Figures]) -> str:
        rate = results[row][self.one]
        return "" if isinstance(rate, str) else marked(f"{rate / self.target:.2f}", rate >= self.target)


class Table(NamedTuple):
    rows: list[Row]
    # A function gives the contestant for each row.
    contestants: dict[str, Contestant | Callable[[Row], Contestant]]
    ratios: list[Ratio | ShareOfBulk | ShareOfRate]
    field: str = "gb_per_s"
    unit: str = "GB/s"
    scale: float = 1
    decimals: int = 2
    in_guest: bool = False
    # A target for the figures themselves.
    under: float = math.inf
    # Whether each contestant also has a column for its rate.
    with_rates: bool = False

    def columns_of(self, name: str) -> dict[str, tuple[str, float]]:
        """The field and the scale under each head."""
        return {name: (self.field, self.scale)} | ({f"{name}, GB/s": ("gb_per_s", 1)} if self.with_rates else {})

    @property
    def heads(self) -> list[str]:
        return [head for name in self.contestants for head in self.columns_of(name)]

    def cell(self, head: str, figure: Figure) -> str:
        if isinstance(figure, str):
            return figure
        return marked(f"{figure:.{self.decimals}f}", figure < self.under or head not in self.contestants)


def rows(*shapes: tuple[int, int]) -> list[Row]:
    return [Row(kib * KIB, blocks, op) for kib, blocks in shapes for op in ("read", "write")]


def on_small_pages(contestant: Contestant) -> Callable[[Row], Contestant]:
    return lambda row: with_variables(contestant, **SMALL_PAGES[row.pattern].variables) if row.pattern else contestant


def python(way: str, **variables: str) -> Contestant:
    return Contestant([PYTHON, "tools/kvbench-python.py", way], {"WEIR_SAME_HOST": "off"} | variables)


def delayed(contestant: Contestant) -> Contestant:
    line = ["unshare", "--map-root-user", "target/delay-line", "1000"]
    return with_variables(contestant._replace(command=[*line, *contestant.command]), WEIR_ALLOW="192.0.2.1")


def with_threads(contestant: Contestant) -> Contestant:
    return contestant._replace(after=("32",))


def over(one: str, other: str, meets: Callable[[Row, float], bool] = lambda *_: True) -> Ratio:
    return Ratio(f"{one} ÷ {other}", one, (other,), meets)


def at_least(target: float) -> Callable[[Row, float], bool]:
    return lambda _, ratio: ratio >= target


def over_best_peer(peers: tuple[str, ...], *targets: float) -> Ratio:
    """There is a target for each of SHAPES."""
    by_size = {kib * KIB: target for (kib, _), target in zip(SHAPES, targets, strict=True)}
    return Ratio("Weir ÷ best peer", "Weir", peers, lambda row, ratio: ratio >= by_size[row.size])


def all_tables(peers: Peers) -> dict[str, Table]:
    tcp, same_host = kvbench(WEIR, WEIR_SAME_HOST="off"), kvbench(WEIR, WEIR_SAME_HOST="on")
    tls, everyone = with_variables(tcp, WEIR_KEY_FILE=KEY), with_variables(tcp, WEIR_ALLOW="all")
    stock = peers.mooncake_c_api
    socket, mooncake = kvbench("socket"), kvbench(stock)
    on_tcp = {"Mooncake": peers.mooncake_on_tcp, "NIXL": peers.nixl_on_tcp, "DLSlime": peers.dlslime_on_tcp}
    on_one_host = {"Mooncake": peers.mooncake_on_one_host, "NIXL": peers.nixl_on_one_host}
    rdma = kvbench(WEIR, "rdma:rxe0", KVBENCH_POOL_MIB="64")
    latency = {"field": "p50_us", "unit": "Median, µs", "decimals": 1}
    in_guest = {"unit": "MB/s", "scale": 1000, "decimals": 1, "in_guest": True}
    return {
        "tcp": Table(
            rows(*SHAPES),
            {"Weir": tcp, "socket loop": socket, **on_tcp},
            [over("Weir", "socket loop", at_least(1)), over_best_peer(tuple(on_tcp), 12, 5, 2, 2)],
        ),
        "same-host": Table(
            rows(*SHAPES),
            {"Weir": same_host, "memcpy": kvbench("memcpy"), **on_one_host},
            [over("Weir", "memcpy", at_least(1)), over_best_peer(tuple(on_one_host), 10, 5, 2.5, 2.5)],
        ),
        "small-pages": Table(
            rows(SHAPES[3])
            + [Row(pages.size, pages.blocks, op, name) for name, pages in SMALL_PAGES.items() for op in ("read", "write")],
            {"TCP": on_small_pages(tcp), "Same host": on_small_pages(same_host)},
            [ShareOfBulk(f"{link} ÷ its rate at 1 MiB", link) for link in ("TCP", "Same host")],
        ),
        "protection": Table(
            rows(*SHAPES),
            {
                "open to all": everyone,
                "default": tcp,
                "TLS": tls,
                "verified": with_variables(tcp, WEIR_VERIFY="1"),
                "NIXL": peers.nixl_on_tcp,
            },
            [
                over("default", "open to all"),
                over("TLS", "default", at_least(0.6)),
                over("TLS", "NIXL", lambda row, ratio: row.size > 16 * KIB or ratio > 1),
                over("verified", "default", at_least(0.7)),
            ],
        ),
        "connecting": Table(
            [Row(4 * KIB, 1, "read")],
            {
                name: with_variables(contestant, KVBENCH_PROBE="1")
                for name, contestant in {"open to all": everyone, "default": tcp, "TLS": tls}.items()
            },
            [],
            **latency,
        ),
        "tcp-latency": Table(
            rows((4, 1)),
            {"Weir": tcp, "socket loop": socket, **on_tcp},
            [over("Weir", "socket loop", lambda _, ratio: ratio <= 1.2)],
            **latency,
        ),
        "same-host-latency": Table(
            rows((4, 1)),
            {"Weir": same_host, **on_one_host},
            [over("Weir", "NIXL", lambda _, ratio: ratio <= 0.5)],
            **latency,
        ),
        "python": Table(
            [row for row in rows(*SHAPES) if row.op == "write"] + rows(SHAPES[0])[:1],
            {
                "Weir": python("lists"),
                "arrays": python("arrays"),
                "`import weir`": python("weir"),
                "Mooncake": python("lists", WEIR_PYTHON="off", **MOONCAKE_ON_TCP),
            },
            [over("Weir", "Mooncake", lambda row, ratio: row != Row(4 * KIB, 1024, "write") or ratio >= 10)],
        ),
        "beside": Table(
            rows((4, 1)),
            {
                "TCP": with_variables(tcp, KVBENCH_BESIDE_MIB="1024"),
                "Same host": with_variables(same_host, KVBENCH_BESIDE_MIB="1024"),
            },
            [],
            field="p99_us",
            unit="p99, ms",
            scale=0.001,
            under=1,
        ),
        "threads": Table(
            rows(SHAPES[0]),
            {"TCP": tcp, "TCP, 32": with_threads(tcp), "Same host": same_host, "Same host, 32": with_threads(same_host)},
            [over("TCP, 32", "TCP", at_least(0.9)), over("Same host, 32", "Same host", at_least(0.9))],
        ),
        "delay": Table(
            rows(SHAPES[1], SHAPES[3]),
            {"Weir": delayed(tcp), "one lane": delayed(with_variables(tcp, WEIR_LANES="1")), "socket loop": delayed(socket)},
            [over("Weir", "socket loop", at_least(1)), over("one lane", "socket loop")],
        ),
        "mixed": Table(
            rows(SHAPES[0]),
            {
                "Mooncake": mooncake,
                "Weir to Mooncake": kvbench(WEIR, KVBENCH_TARGET_LIB=stock),
                "Mooncake to Weir": kvbench(stock, KVBENCH_TARGET_LIB=WEIR),
            },
            [over("Weir to Mooncake", "Mooncake"), over("Mooncake to Weir", "Mooncake")],
        ),
        "rdma": Table(
            rows(*SHAPES),
            {
                "Weir": rdma,
                "Mooncake": kvbench(stock, "rdma:rxe0", KVBENCH_POOL_MIB="64"),
                "DLSlime": peers.script("dlslime", "rxe0", KVBENCH_POOL_MIB="64"),
            },
            [over("Weir", "Mooncake", at_least(1)), over("Weir", "DLSlime")],
            **in_guest,
        ),
        "rdma-threads": Table(
            rows((4, 256)),
            {"1 thread": rdma, "32 threads": with_threads(rdma)},
            [over("32 threads", "1 thread", at_least(0.9))],
            **in_guest,
        ),
    }
