#!/usr/bin/env python3
"""Runs kvbench on Weir, on its peers and on this machine's limits, and prints Markdown tables.

The contestants take turns within each round, so that a noisy minute hits them all alike.
Each figure is a median over the rounds. Traffic stays on loopback, in namespaces of its own, or in a QEMU guest.
"""

import argparse
import json
import math
import re
import secrets
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
import bounded  # noqa: E402
import gpu_kit  # noqa: E402
from compare_chart import draw  # noqa: E402
from compare_gpu import GPU_TABLES, Contest, gpu_tables  # noqa: E402
from compare_peers import CACHE, MOONCAKE_RELEASE, PACKAGES, Peers  # noqa: E402
from compare_report import Samples, markdown, markdown_row  # noqa: E402
from compare_runs import EVERY_RUN, ROOT, Contestant, Row, command_line, figures_in, output_of  # noqa: E402
from compare_tables import KEY, PYTHON, Figures, Table, all_tables  # noqa: E402
from kvbench_cuda import CudaError, driver_major, find_gpus  # noqa: E402

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/speed.svg"
HOST_COST, PAGED, PYTHON_COST = "host-cost", "paged", "python-cost"


def build() -> None:
    output_of("cargo", "build", "--quiet", "--release", "--lib", "--target-dir", "target")
    (ROOT / KEY).write_text(secrets.token_urlsafe())
    for tool in ("kvbench", "delay-line"):
        output_of(*f"cc -O2 -Wall -Wextra -Werror -pthread tools/{tool}.c -o target/{tool} -ldl".split())


def build_on_weir(source: str, target: str, *flags: str) -> None:
    compiler = f"cc -O2 -Wall -Wextra -Werror -Iinclude tools/{source} -o target/{target}".split()
    output_of(*compiler, *flags, "-Ltarget/release", "-lweir", "-Wl,-rpath,$ORIGIN/release")


def build_for_python() -> None:
    output_of("tools/wheel-env", output_of("tools/build-wheel"), Path(PYTHON).parents[1])
    build_on_weir("python-cost.c", "python-cost.so", "-shared", "-fPIC")


def install_peers() -> Peers:
    """Installs them once."""
    packages = CACHE / "-".join([*PACKAGES, sys.implementation.cache_tag])
    if not packages.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as partial:
            # Their dependencies are PyTorch, CUDA and a control plane, which host memory does not need.
            output_of(sys.executable, *"-m pip install --quiet --no-deps --target".split(), f"{partial}/all", *PACKAGES)
            Path(partial, "all").rename(packages)
    c_api, mooncake = (output_of("tools/stock-mooncake", argument) for argument in ("--c-api", MOONCAKE_RELEASE))
    return Peers(f"{c_api}/c-api.so", f"{packages}:{mooncake}/python")


def measure(contestant: Contestant, row: Row, seconds: float) -> dict[str, float]:
    command = command_line(contestant, row, seconds)
    outcome = bounded.run(command, EVERY_RUN | contestant.variables, 300)
    if outcome.status != 0:
        sys.exit(f"{' '.join(command)} {'hung' if outcome.status is None else 'failed'}:\n{outcome.output}")
    return figures_in(outcome.output)


def measure_table(table: Table, rounds: int, seconds: float) -> list[Figures]:
    samples = Samples(table)
    for _ in range(rounds):
        samples.take_round(lambda _, contestant, row: measure(contestant, row, seconds))
    return samples.figures()


def compare_on_gpus(names: list[str], options: argparse.Namespace) -> None:
    try:
        gpus = find_gpus()
        if gpus.is_double:
            raise CudaError(f"this is {gpus.model}")
    except (OSError, CudaError) as why:
        print(f"SKIPPED: {', '.join(names)}, because there is no GPU: {why}")
        return
    folder = ROOT / "target/gpu-bench"
    gpu_kit.build(folder, gpu_kit.THIS_PYTHON, min(max(driver_major(), 12), 13), math.inf, list(gpu_kit.WHEELS))
    with gpu_kit.unpacked(folder) as kit, (folder / "benchmarks.log").open("w") as log:
        tables = {name: table for name, table in gpu_tables(kit, gpus).items() if name in names}
        contest = Contest(tables, log.write, {})
        for name in list(tables) * options.rounds:
            contest.take_round(name, options.seconds)
    for name in tables:
        print(f"{name}\n\n{contest.report(name)}\n")
    if not contest.has_all_of_weir():
        sys.exit(f"Weir failed on the GPU; see {log.name}")
    for name in tables if options.write else ():
        put_in_page(name, contest.markdown(name))


def print_row(cells: list[str]) -> None:
    print(markdown_row(cells), flush=True)


def put_in_page(name: str, text: str) -> None:
    """Replaces the table that follows the comment with its name. A new one goes after the last such table."""
    page, mark = PAGE.read_text(), f"<!-- {name} -->\n\n"
    if mark not in page:
        end = list(re.finditer(r"<!-- \S+ -->\n\n(\|.*\n)*", page))[-1].end()
        page = f"{page[:end]}\n### {name.capitalize()}\n\n{mark}{page[end:]}"
    PAGE.write_text(re.sub(rf"{mark}(\|.*\n)*", lambda _: f"{mark}{text}\n", page))


def measure_in_guest(name: str, rounds: int, seconds: float, peers: Peers) -> list[Figures]:
    guest = ["env", "GUEST_SECONDS=3600", "GUEST_REAL_TIME=1", "tools/rdma-guest", sys.executable, "tools/compare.py"]
    arguments = f"--only {name} --rounds {rounds} --seconds {seconds}".split()
    return json.loads(output_of(*guest, *arguments, "--guest-with-peers", *peers).splitlines()[-1])


def compare_on_host(names: list[str], options: argparse.Namespace) -> None:
    build()
    if {"python", PYTHON_COST} & set(names):
        build_for_python()
    peers = install_peers()
    tables, measured = all_tables(peers), {}
    for name in names:
        if name == HOST_COST:
            text = output_of("cargo", "bench", "--quiet", "--bench", "host_cost", "--target-dir", "target")
        elif name == PAGED:
            build_on_weir("pagedbench.c", "pagedbench")
            text = output_of("target/pagedbench", str(options.rounds))
        elif name == PYTHON_COST:
            text = output_of(PYTHON, "tools/python-cost.py", "target/python-cost.so")
        else:
            if tables[name].in_guest:
                measured[name] = measure_in_guest(name, options.rounds, options.seconds, peers)
            else:
                measured[name] = measure_table(tables[name], options.rounds, options.seconds)
            text = markdown(tables[name], measured[name])
        print(f"{name}\n\n{text}\n", flush=True)
        if options.write:
            put_in_page(name, text)
            if {"tcp", "same-host"} <= measured.keys():
                CHART.write_text(draw(tables["tcp"].rows, measured["tcp"], measured["same-host"]))


def main() -> None:
    names = [*all_tables(Peers("", "")), HOST_COST, PAGED, PYTHON_COST, *GPU_TABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=names, nargs="+", default=names, help="measure just these tables")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each timed run")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart into docs/")
    parser.add_argument("--guest-with-peers", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero")
    bounded.exit_on_signals()
    if options.guest_with_peers:
        table = all_tables(Peers(*options.guest_with_peers))[options.only[0]]
        print(json.dumps(measure_table(table, options.rounds, options.seconds)))
        return
    if on_host := [name for name in options.only if name not in GPU_TABLES]:
        compare_on_host(on_host, options)
    if on_gpus := [name for name in options.only if name in GPU_TABLES]:
        compare_on_gpus(on_gpus, options)


if __name__ == "__main__":
    main()
