#!/usr/bin/env python3
"""Runs kvbench on Weir, on stock Mooncake and on this machine's limits, and prints Markdown tables.

The contestants take turns within each round, so that a noisy minute hits them all alike.
Each figure is a median over the rounds. All traffic stays on loopback.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
KVBENCH = ROOT / "target/kvbench"
WEIR = str(ROOT / "target/release/libweir.so")
SHAPES = [(4, 1024), (16, 1024), (128, 256), (1024, 32)]  # KiB a block, blocks a batch
QUIET_LOOPBACK = {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2"}


class Contestant(NamedTuple):
    library: str
    variables: dict[str, str]


class Table(NamedTuple):
    shapes: list[tuple[int, int]]
    contestants: dict[str, Contestant]
    ratios: list[tuple[str, str]]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def limits_table() -> Table:
    contestants = {
        "Weir TCP": Contestant(WEIR, {"WEIR_SAME_HOST": "off"}),
        "socket loop": Contestant("socket", {}),
        "Weir same host": Contestant(WEIR, {"WEIR_SAME_HOST": "on"}),
        "memcpy": Contestant("memcpy", {}),
    }
    return Table(SHAPES, contestants, [("Weir TCP", "socket loop"), ("Weir same host", "memcpy")])


def stock_table() -> Table:
    stock = output_of("tools/stock-mooncake", "--c-api") + "/c-api.so"
    contestants = {
        "stock": Contestant(stock, {}),
        "stock tuned": Contestant(stock, {"MC_TCP_LANES_PER_PEER": "16", "MC_TCP_SLICE_SIZE": "262144"}),
        "Weir": Contestant(WEIR, {"WEIR_SAME_HOST": "off"}),
        "Weir to stock": Contestant(WEIR, {"KVBENCH_TARGET_LIB": stock}),
        "stock to Weir": Contestant(stock, {"KVBENCH_TARGET_LIB": WEIR}),
    }
    ratios = [("Weir", "stock"), ("Weir", "stock tuned"), ("Weir to stock", "stock"), ("stock to Weir", "stock")]
    return Table(SHAPES[:1], contestants, ratios)


def measure(contestant: Contestant, op: str, shape: tuple[int, int], seconds: float) -> dict[str, float]:
    command = [KVBENCH, contestant.library, "tcp", op, str(shape[0] << 10), str(shape[1]), str(seconds)]
    environment = os.environ | QUIET_LOOPBACK | contestant.variables
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    if run.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{run.stderr}")
    return {name: float(value) for name, value in (field.split("=") for field in run.stdout.split())}


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(table: Table, rounds: int, seconds: float) -> None:
    heads = ["Block × batch", "", *table.contestants, *(f"{one} ÷ {other}" for one, other in table.ratios)]
    print_row(heads)
    print("|---" * len(heads) + "|")
    memory = dict.fromkeys(table.contestants, 0.0)
    for shape in table.shapes:
        for op in ("read", "write"):
            rates: dict[str, list[float]] = {name: [] for name in table.contestants}
            for _ in range(rounds):
                for name, contestant in table.contestants.items():
                    result = measure(contestant, op, shape, seconds)
                    rates[name].append(result["gb_per_s"])
                    memory[name] = max(memory[name], result["extra_rss_mib"])
            median = {name: statistics.median(values) for name, values in rates.items()}
            figures = [*median.values(), *(median[one] / median[other] for one, other in table.ratios)]
            print_row([f"{shape[0]} KiB × {shape[1]}", op, *(f"{figure:.2f}" for figure in figures)])
    most = ", ".join(f"{name} {mib:.1f}" for name, mib in memory.items())
    print(f"\nGB/s. Most memory beyond the pools, both processes, in MiB: {most}.\n")


def main() -> None:
    tables = {"limits": limits_table, "stock": stock_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print just this table")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timed run")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero")
    output_of("cargo", "build", "--quiet", "--release", "--lib", "--target-dir", "target")
    output_of("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "tools/kvbench.c", "-o", KVBENCH, "-ldl")
    for name in [options.only] if options.only else tables:
        print_table(tables[name](), options.rounds, options.seconds)


if __name__ == "__main__":
    main()
