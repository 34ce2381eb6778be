"""What compare.py measures: the contestants of each table, and Weir's targets."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

WEIR = "target/release/libweir.so"
SHAPES = [(4, 1024), (16, 1024), (128, 256), (1024, 32)]  # KiB a block, blocks a batch
TUNED = {"MC_TCP_LANES_PER_PEER": "16", "MC_TCP_SLICE_SIZE": "262144"}
TUNED_IN_PYTHON = TUNED | {"MC_NUM_TCP_IO_THREADS": "2"}
TUNED_NIXL = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
PYTHON = "target/python-bench/bin/python"
KEY = "target/bench.key"
PEERS = ("Mooncake", "Mooncake tuned", "NIXL", "NIXL tuned")

Figures = dict[str, float]


class Row(NamedTuple):
    kib: int
    blocks: int
    op: str

    @property
    def shape(self) -> str:
        return f"{self.kib} KiB × {self.blocks}" if self.kib < 1024 else f"{self.kib >> 10} MiB × {self.blocks}"


class Contestant(NamedTuple):
    """Its command line is `command`, then the row and the seconds, then `after`."""

    command: list[str]
    variables: dict[str, str]
    after: tuple[str, ...] = ()


class Ratio(NamedTuple):
    """Of one contestant to the highest of `others`. A cell that misses its target is marked."""

    head: str
    one: str
    others: tuple[str, ...]
    meets: Callable[[Row, float], bool] = lambda *_: True

    def cell(self, row: Row, figures: Figures) -> str:
        ratio = figures[self.one] / max(figures[other] for other in self.others)
        return f"{ratio:.2f}" + ("" if self.meets(row, ratio) else " ✗")


class Table(NamedTuple):
    rows: list[Row]
    contestants: dict[str, Contestant]
    ratios: list[Ratio]
    field: str = "gb_per_s"
    unit: str = "GB/s"
    scale: float = 1
    decimals: int = 2
    in_guest: bool = False
    # A target for the figures themselves.
    under: float = math.inf

    def cell(self, figure: float) -> str:
        return f"{figure:.{self.decimals}f}" + ("" if figure < self.under else " ✗")


def rows(*shapes: tuple[int, int]) -> list[Row]:
    return [Row(kib, blocks, op) for kib, blocks in shapes for op in ("read", "write")]


def kvbench(library: str, protocol: str = "tcp", **variables: str) -> Contestant:
    return Contestant(["target/kvbench", library, protocol], variables)


def nixl(path: str) -> Contestant:
    return Contestant([sys.executable, "tools/kvbench-nixl.py", path], {})


def python(way: str, **variables: str) -> Contestant:
    return Contestant([PYTHON, "tools/kvbench-python.py", way], {"WEIR_SAME_HOST": "off", "PYTHONPATH": ""} | variables)


def delayed(contestant: Contestant) -> Contestant:
    line = ["unshare", "--map-root-user", "target/delay-line", "1000"]
    return with_variables(contestant._replace(command=[*line, *contestant.command]), WEIR_ALLOW="192.0.2.1")


def with_variables(contestant: Contestant, **variables: str) -> Contestant:
    return contestant._replace(variables=contestant.variables | variables)


def with_threads(contestant: Contestant) -> Contestant:
    return contestant._replace(after=("32",))


def over(one: str, other: str, meets: Callable[[Row, float], bool] = lambda *_: True) -> Ratio:
    return Ratio(f"{one} ÷ {other}", one, (other,), meets)


def at_least(target: float) -> Callable[[Row, float], bool]:
    return lambda _, ratio: ratio >= target


def all_tables(stock: str) -> dict[str, Table]:
    tcp, same_host = kvbench(WEIR, WEIR_SAME_HOST="off"), kvbench(WEIR, WEIR_SAME_HOST="on")
    tls, everyone = with_variables(tcp, WEIR_KEY_FILE=KEY), with_variables(tcp, WEIR_ALLOW="all")
    socket, mooncake, tuned = kvbench("socket"), kvbench(stock), kvbench(stock, **TUNED)
    peers = {"Mooncake tuned": tuned, "NIXL": nixl("tcp"), "NIXL tuned": with_variables(nixl("tcp"), **TUNED_NIXL)}
    rdma = kvbench(WEIR, "rdma:rxe0", KVBENCH_POOL_MIB="64")
    latency = {"field": "p50_us", "unit": "Median, µs", "decimals": 1}
    in_guest = {"unit": "MB/s", "scale": 1000, "decimals": 1, "in_guest": True}
    return {
        "tcp": Table(
            rows(*SHAPES),
            {"Weir": tcp, "socket loop": socket, "Mooncake": mooncake, **peers},
            [
                over("Weir", "socket loop", at_least(1)),
                Ratio("Weir ÷ best peer", "Weir", PEERS, lambda row, ratio: ratio >= (10 if row.kib == 4 else 1.3)),
            ],
        ),
        "same-host": Table(
            rows(*SHAPES),
            {"Weir": same_host, "memcpy": kvbench("memcpy"), "NIXL": nixl("same-host")},
            [
                over("Weir", "memcpy", lambda row, ratio: ratio >= (0.85 if row.kib <= 16 else 1)),
                over("Weir", "NIXL", lambda row, ratio: ratio >= (5 if row.kib <= 16 else 2)),
            ],
        ),
        "protection": Table(
            rows(*SHAPES),
            {
                "open to all": everyone,
                "default": tcp,
                "TLS": tls,
                "verified": with_variables(tcp, WEIR_VERIFY="1"),
                **peers,
            },
            [
                over("default", "open to all"),
                over("TLS", "default", at_least(0.6)),
                Ratio("TLS ÷ best peer", "TLS", PEERS[1:], lambda row, ratio: row.kib > 16 or ratio > 1),
                over("verified", "default", at_least(0.7)),
            ],
        ),
        "connecting": Table(
            [Row(4, 1, "read")],
            {
                name: with_variables(contestant, KVBENCH_PROBE="1")
                for name, contestant in {"open to all": everyone, "default": tcp, "TLS": tls}.items()
            },
            [],
            **latency,
        ),
        "tcp-latency": Table(
            rows((4, 1)),
            {"Weir": tcp, "socket loop": socket, "Mooncake": mooncake, "NIXL": nixl("tcp")},
            [over("Weir", "socket loop", lambda _, ratio: ratio <= 1.2)],
            **latency,
        ),
        "same-host-latency": Table(
            rows((4, 1)),
            {"Weir": same_host, "NIXL": nixl("same-host")},
            [over("Weir", "NIXL", lambda _, ratio: ratio <= 0.5)],
            **latency,
        ),
        "python": Table(
            [Row(*shape, "write") for shape in SHAPES] + [Row(*SHAPES[0], "read")],
            {
                "Weir": python("lists"),
                "arrays": python("arrays"),
                "`import weir`": python("weir"),
                "Mooncake": python("lists", WEIR_PYTHON="off"),
                "Mooncake tuned": python("lists", WEIR_PYTHON="off", **TUNED_IN_PYTHON),
            },
            [Ratio("Weir ÷ better Mooncake", "Weir", PEERS[:2], lambda row, ratio: row != (4, 1024, "write") or ratio >= 10)],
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
            under=5,
        ),
        "threads": Table(
            rows(SHAPES[0]),
            {"TCP": tcp, "TCP, 32": with_threads(tcp), "Same host": same_host, "Same host, 32": with_threads(same_host)},
            [over("TCP, 32", "TCP", at_least(0.9)), over("Same host, 32", "Same host", at_least(0.9))],
        ),
        "delay": Table(
            rows(SHAPES[1], SHAPES[3]),
            {"Weir": delayed(tcp), "4 lanes": delayed(with_variables(tcp, WEIR_LANES="4")), "socket loop": delayed(socket)},
            [over("Weir", "socket loop"), over("4 lanes", "socket loop")],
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
            {"Weir": rdma, "Mooncake": kvbench(stock, "rdma:rxe0", KVBENCH_POOL_MIB="64")},
            [over("Weir", "Mooncake", at_least(1))],
            **in_guest,
        ),
        "rdma-threads": Table(
            rows((4, 256)),
            {"1 thread": rdma, "32 threads": with_threads(rdma)},
            [over("32 threads", "1 thread", at_least(0.9))],
            **in_guest,
        ),
    }
