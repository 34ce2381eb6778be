#!/usr/bin/env python3
"""Prints Markdown tables of what the C++ bridge costs, and of Mooncake Store on Weir and on its own engine.

The contestants take turns within each round, and each figure is a median. All traffic stays on loopback.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import Any

sys.dont_write_bytecode = True
compare, compare_runs, compare_tables = map(importlib.import_module, ("compare", "compare_runs", "compare_tables"))
sys.path += [str(compare.ROOT / "tests/bridge"), str(compare.ROOT / "tests/stock")]
clients, harness = map(importlib.import_module, ("clients", "harness"))

BRIDGEBENCH = "target/bridgebench"
LINKS = {"TCP": {"WEIR_SAME_HOST": "off"}, "same host": {"WEIR_SAME_HOST": "on"}}
STORES = {
    "stock": {"on_weir": False},
    "stock tuned": {"on_weir": False, "MC_TCP_LANES_PER_PEER": "16", "MC_TCP_SLICE_SIZE": "262144"},
    **{f"Weir {link}": settings for link, settings in LINKS.items()},
}
POOL_BYTES = 32 * harness.MIB


def print_head(heads: list[str]) -> None:
    compare.print_row(heads)
    print("|---" * len(heads) + "|")


def cost_table(rounds: int) -> None:
    flags = "-std=c++20 -O2 -Wall -Wextra -Werror -pthread -Iinclude tools/bridgebench.cpp -Ltarget/release -lweir"
    compare.output_of("c++", *flags.split(), f"-Wl,-rpath,{compare.ROOT}/target/release", "-o", BRIDGEBENCH)
    print_head(["Link", "", "C API, µs", "Bridge, µs", "Bridge ÷ C API"])
    for link, settings in LINKS.items():
        for op in harness.OPS:
            runs = []
            for _ in range(rounds):
                command = [BRIDGEBENCH, op, "4096", "1024", "1"]
                output = subprocess.check_output(command, env=os.environ | settings, text=True, timeout=120)
                runs.append([float(field.split("=")[1]) for field in output.split()])
            times = [f"{statistics.median(column):.0f}" for column in zip(*runs, strict=True)]
            compare.print_row([link, op, *times, f"{statistics.median(bridge / c for c, bridge in runs):.3f}"])
    print()


class Cluster:
    """A master, a process that holds the values, and one that puts and gets them."""

    def __init__(self, world: Any, settings: dict[str, Any]) -> None:
        master, settings = clients.Master(world, clients.EARLIER), compare_runs.QUIET_LOOPBACK | settings
        master.client(lends=4 * POOL_BYTES, **settings)
        self.user = master.client(**settings)
        self.source, self.sink = self.user.buffer(POOL_BYTES), self.user.buffer(POOL_BYTES)

    def seconds(self, size: int, count: int) -> dict[str, float]:
        """Of one batched put and one batched get, whose bytes it then checks."""
        keys, sizes, places = [f"block {i}" for i in range(count)], [size] * count, range(0, count * size, size)
        self.source.scramble()
        put, putting = self.user.call("timed", "batch_put_from", keys, [self.source.address + p for p in places], sizes)
        got, getting = self.user.call("timed", "batch_get_into", keys, [self.sink.address + p for p in places], sizes)
        if put != [0] * count or got != sizes or self.sink.bytes[: count * size] != self.source.bytes[: count * size]:
            sys.exit(f"{self.user.title} failed:\n{self.user.output()[-2000:]}")
        if self.user.call("invoke", "remove_all", True) != count:
            sys.exit("the store kept some keys")
        return {"put": putting, "get": getting}


def store_table(rounds: int) -> None:
    wheel, out = compare.output_of("tools/stock-mooncake", clients.EARLIER) + "/python", "target/bridge"
    library = f"LIBRARY={compare.ROOT}/target/release"
    compare.output_of("make", "-s", "-C", "tests/bridge", "wheel", f"OUT=../../{out}", library)
    world = harness.World(f"{compare.ROOT}/{out}/preload-{clients.EARLIER}.so", {clients.EARLIER: wheel})
    print_head(["Value × batch", "", *STORES, *(f"Weir {link} ÷ better stock" for link in LINKS)])
    with world.cleanup:
        clusters = {name: Cluster(world, settings) for name, settings in STORES.items()}
        for kib, count in compare_tables.SHAPES:
            rates = defaultdict(list)
            for turn in range(1 + 5 * rounds):
                for name, cluster in clusters.items():
                    for op, seconds in cluster.seconds(kib << 10, count).items():
                        # The first turn connects, and touches new pages.
                        rates[op, name] += [(kib << 10) * count / seconds / 1e9] if turn else []
            for op in ("put", "get"):
                medians = [statistics.median(rates[op, name]) for name in STORES]
                figures = [*medians, *(weir / max(medians[:2]) for weir in medians[2:])]
                compare.print_row([f"{kib} KiB × {count}", op, *(f"{figure:.2f}" for figure in figures)])
    print("\nGB/s.")


def main() -> None:
    tables = {"cost": cost_table, "store": store_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print just this table")
    parser.add_argument("--rounds", type=int, default=3, help="for Store, each has five batches of each kind")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be above zero")
    os.chdir(compare.ROOT)
    compare.output_of("cargo", "build", "--quiet", "--release", "--lib", "--target-dir", "target")
    for name in [options.only] if options.only else tables:
        tables[name](options.rounds)


if __name__ == "__main__":
    main()
