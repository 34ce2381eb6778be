#!/usr/bin/env python3
"""Runs kvbench on Weir, on stock Mooncake, on NIXL and on this machine's limits, and prints Markdown tables.

The contestants take turns within each round, so that a noisy minute hits them all alike.
Each figure is a median over the rounds. Traffic stays on loopback, in namespaces of its own, or in a QEMU guest.
"""

import argparse
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
from pathlib import Path

sys.dont_write_bytecode = True
from compare_chart import draw  # noqa: E402
from compare_tables import KEY, PYTHON, Contestant, Figures, Row, Table, all_tables  # noqa: E402

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/speed.svg"
NIXL = ROOT / "target/nixl"
NIXL_RELEASE = "1.5.2"
HOST_COST, PYTHON_COST = "host-cost", "python-cost"
QUIET_LOOPBACK = {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2"}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def prepare() -> None:
    output_of("cargo", "build", "--quiet", "--release", "--lib", "--target-dir", "target")
    (ROOT / KEY).write_text(secrets.token_urlsafe())
    for tool in ("kvbench", "delay-line"):
        output_of(*f"cc -O2 -Wall -Wextra -Werror -pthread tools/{tool}.c -o target/{tool} -ldl".split())
    output_of("tools/wheel-env", output_of("tools/build-wheel"), Path(PYTHON).parents[1])
    loop = "cc -O2 -Wall -Wextra -Werror -shared -fPIC -Iinclude tools/python-cost.c -o target/python-cost.so"
    output_of(*loop.split(), "-Ltarget/release", "-lweir", "-Wl,-rpath,$ORIGIN/release")
    if not (NIXL / f"nixl_cu12-{NIXL_RELEASE}.dist-info").exists():
        # Its dependencies are PyTorch and CUDA, which host memory does not need.
        packages = [f"nixl-cu12=={NIXL_RELEASE}", "numpy"]
        output_of(sys.executable, *"-m pip install --quiet --upgrade --no-deps --target".split(), NIXL, *packages)


def measure(contestant: Contestant, row: Row, seconds: float) -> dict[str, float]:
    command = [*contestant.command, row.op, str(row.kib << 10), str(row.blocks), str(seconds), *contestant.after]
    environment = os.environ | QUIET_LOOPBACK | {"PYTHONPATH": str(NIXL)} | contestant.variables
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300, check=False)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr}")
    return {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", run.stdout.splitlines()[-1])}


def measure_table(table: Table, rounds: int, seconds: float) -> list[Figures]:
    runs: list[dict[str, list[float]]] = [{name: [] for name in table.contestants} for _ in table.rows]
    for _ in range(rounds):
        for row, values in zip(table.rows, runs, strict=True):
            for name, contestant in table.contestants.items():
                values[name].append(measure(contestant, row, seconds)[table.field] * table.scale)
    return [{name: statistics.median(values) for name, values in row.items()} for row in runs]


def markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def print_row(cells: list[str]) -> None:
    print(markdown_row(cells), flush=True)


def markdown(table: Table, figures: list[Figures]) -> str:
    heads = [table.unit, "", *table.contestants, *(ratio.head for ratio in table.ratios)]
    lines = [markdown_row(heads), "|---" * len(heads) + "|"]
    for row, medians in zip(table.rows, figures, strict=True):
        cells = [table.cell(figure) for figure in medians.values()]
        lines.append(markdown_row([row.shape, row.op, *cells, *(ratio.cell(row, medians) for ratio in table.ratios)]))
    return "\n".join(lines)


def put_in_page(name: str, text: str) -> None:
    """Replaces the table that follows the comment with its name. A new one goes after the last such table."""
    page, mark = PAGE.read_text(), f"<!-- {name} -->\n\n"
    if mark not in page:
        end = list(re.finditer(r"<!-- \S+ -->\n\n(\|.*\n)*", page))[-1].end()
        page = f"{page[:end]}\n### {name.capitalize()}\n\n{mark}{page[end:]}"
    PAGE.write_text(re.sub(rf"{mark}(\|.*\n)*", lambda _: f"{mark}{text}\n", page))


def measure_in_guest(name: str, rounds: int, seconds: float, stock: str) -> list[Figures]:
    guest = ["env", "GUEST_SECONDS=3600", "GUEST_REAL_TIME=1", "tools/rdma-guest", sys.executable, "tools/compare.py"]
    arguments = f"--only {name} --rounds {rounds} --seconds {seconds}".split()
    return json.loads(output_of(*guest, *arguments, "--guest-with-stock", stock).splitlines()[-1])


def main() -> None:
    names = [*all_tables(""), HOST_COST, PYTHON_COST]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=names, nargs="+", default=names, help="measure just these tables")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timed run")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart into docs/")
    parser.add_argument("--guest-with-stock", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero")
    if options.guest_with_stock:
        table = all_tables(options.guest_with_stock)[options.only[0]]
        print(json.dumps(measure_table(table, options.rounds, options.seconds)))
        return
    prepare()
    stock = output_of("tools/stock-mooncake", "--c-api") + "/c-api.so"
    tables, measured = all_tables(stock), {}
    for name in options.only:
        if name == HOST_COST:
            text = output_of("cargo", "bench", "--quiet", "--bench", "host_cost", "--target-dir", "target")
        elif name == PYTHON_COST:
            text = output_of(PYTHON, "tools/python-cost.py", "target/python-cost.so")
        else:
            if tables[name].in_guest:
                measured[name] = measure_in_guest(name, options.rounds, options.seconds, stock)
            else:
                measured[name] = measure_table(tables[name], options.rounds, options.seconds)
            text = markdown(tables[name], measured[name])
        print(f"{name}\n\n{text}\n", flush=True)
        if options.write:
            put_in_page(name, text)
            if {"tcp", "same-host"} <= measured.keys():
                CHART.write_text(draw(tables["tcp"].rows, measured["tcp"], measured["same-host"]))


if __name__ == "__main__":
    main()
