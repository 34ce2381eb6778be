#!/usr/bin/env python3
"""Runs every GPU test and benchmark from the kit of gpu_kit.py, with no network and within a time limit.

It goes on past failures, and exits with 1 if a step or one of Weir's benchmarks failed or was not run.
On the double of the CUDA driver it is a rehearsal, with tiny sizes and no figures.
"""

import argparse
import re
import shlex
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.dont_write_bytecode = True
import bounded  # noqa: E402
from compare_gpu import Contest, gpu_tables  # noqa: E402
from compare_report import markdown_row  # noqa: E402
from compare_tables import Table  # noqa: E402
from gpu_kit import FOLDER, TARGET, Kit, unpacked  # noqa: E402
from kvbench_cuda import CudaError, Gpus, find_gpus  # noqa: E402

ROUNDS = 3
# "Core" moves bytes in every way, and cuts into transfers. "CUDA" comes last in "all", where time may run out.
CASES = {"all": "", "core": "^(device|ranges)/|canary|killed_in", "CUDA": "^(cuda|gpu)_"}
# For c_tests/run, in which shm+gpu forbids the ring and then forces it. Unless forced, a slow kernel is not used.
SUITES = [
    *((link, {}, cases) for cases in ("all", "CUDA") for link in ("tcp+gpu", "shm+gpu")),
    *((link, {"KERNEL": use}, "core") for use in ("on", "off") for link in ("tcp+gpu", "shm+gpu")),
]
REHEARSAL_CASES = "odd_sizes"
FIGURE = re.compile(r"-?(?<![\d.])\d+\.\d+(?![\d.])( ✗)?")


class Step(NamedTuple):
    title: str
    command: list[str]
    variables: dict[str, str]
    # Of the whole limit. These add up to about half, and the tables get all that is left.
    share: float


def stages(kit: Kit, is_rehearsal: bool, cases: str | None) -> list[list[Step]]:
    """The steps of a stage run at the same time."""
    weir = shlex.join([sys.executable, "-B", "-m", "weir"])

    def command(title: str, line: str, share: float) -> list[Step]:
        variables = kit.variables("weir") | {"WEIR_LOG": "info", "MC_TE_FILTERS": "none"}
        return [Step(title, ["bash", "-o", "pipefail", "-c", line], variables, share)]

    def suite(link: str, settings: dict[str, str], usual: str) -> Step:
        folders = {"PREBUILT": "1", "CARGO_TARGET_DIR": f"{kit.folder}/weir", "WEIR_LIB_DIR": f"{kit.folder}/weir/lib"}
        title = " ".join(
            [*(f"{name}={value}" for name, value in settings.items()), f"c_tests/run {link}, {usual} cases"]
        )
        chosen = cases if cases is not None else REHEARSAL_CASES if is_rehearsal else CASES[usual]
        return Step(title, ["bash", "c_tests/run", link, "--", chosen], folders | settings, 0.33)

    size = "--model llama3-8b --tp 8 --tokens 16 --rounds 1 --op write" if is_rehearsal else "--rounds 3"
    bench = f"{weir} bench --memory cuda {size}"
    # The server's first line has its name.
    server = f"{weir} serve 127.0.0.1:0 --idle-limit 60"
    served = f'{{ read -r _ _ name _; {bench} --peer "$name"; }} < <({server})'
    machine = command("nvidia-smi", "nvidia-smi && { nvidia-smi topo -m; uname -a; lscpu; true; }", 0.04)
    return [
        command("weir doctor", f"{weir} doctor", 0.04) + ([] if is_rehearsal else machine),
        command("weir bench --memory cuda", bench, 0.05),
        command("weir bench --memory cuda --peer", served, 0.04),
        command("weir selftest", f"{weir} selftest --seconds {1 if is_rehearsal else 10}", 0.08),
        [suite(*entry) for entry in SUITES],
    ]


def shrunk(table: Table) -> Table:
    return table._replace(rows=[table.rows[0]._replace(blocks=16)])


class Folder:
    """Complete after every step, in case the run is cut off."""

    def __init__(self, path: Path, kit: Kit, gpus: Gpus) -> None:
        self.path, self.is_rehearsal = path, gpus.is_double
        self.head = [f"# Weir {kit.commit} on {gpus.count} × {gpus.model}"]
        self.head += ["REHEARSAL: nothing here was measured on a GPU."] * gpus.is_double
        self.head += [f"LEFT OUT: {part}, because {why}." for part, why in kit.left_out.items()]
        self.steps = ["| Step | Result | Seconds |", "|---|---|---|"]
        self.failures: list[str] = []
        self.tables: dict[str, str] = {}
        path.mkdir(parents=True, exist_ok=True)
        for name in "steps.log", "benchmarks.log":
            (path / name).write_text("")
        self.save()

    def masked(self, text: str) -> str:
        return FIGURE.sub("ran", text) if self.is_rehearsal else text

    def log(self, name: str, text: str) -> None:
        with (self.path / name).open("a") as file:
            file.write(self.masked(text))

    def add(self, step: Step, outcome: bounded.Outcome) -> None:
        result = {0: "ok", None: "OUT OF TIME"}.get(outcome.status, f"FAILED with status {outcome.status}")
        lines = outcome.output.splitlines()
        passed = sum(line.startswith("ok ") for line in lines) if "c_tests/run" in step.command else 0
        row = markdown_row([step.title, result + f", {passed} passed" * bool(passed), f"{outcome.seconds:.0f}"])
        print(row, flush=True)
        self.steps.append(row)
        if outcome.status != 0:
            causes = [line for line in lines if line.startswith("FAIL")][:5] or [outcome.last_line]
            self.failures += [f"- {step.title}: {self.masked(cause)}" for cause in causes]
        self.log("steps.log", f"=== {step.title}: {result}\n{outcome.output}\n")
        self.save()

    def save(self) -> str:
        tables = [f"## {name}\n\n{self.masked(text)}" for name, text in self.tables.items()]
        text = "\n\n".join(filter(None, [*self.head, "\n".join(self.steps), "\n".join(self.failures), *tables])) + "\n"
        (self.path / "summary.md").write_text(text)
        return text


def find_gpus_within(seconds: float) -> Gpus:
    """In this process, which then keeps the driver loaded. Each later process would otherwise wait for that."""
    answer: Future[Gpus] = Future()

    def ask() -> None:
        try:
            answer.set_result(find_gpus())
        except (OSError, CudaError) as why:
            answer.set_exception(SystemExit(f"There is no GPU to test: {why}"))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answer.result() if answer.done() else sys.exit(f"The CUDA driver did not start in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kit", type=Path, default=FOLDER)
    parser.add_argument("--out", type=Path, default=TARGET / "gpu", help="the folder for the summary and the logs")
    parser.add_argument("--limit", type=float, default=540, help="seconds for the whole run")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="just the steps and tables so named")
    parser.add_argument("--cases", metavar="FILTER", help="just these cases of the C suite")
    options = parser.parse_args()
    bounded.exit_on_signals()
    deadline = time.monotonic() + options.limit

    def is_chosen(name: str) -> bool:
        return any(text in name for text in options.only)

    def run(step: Step) -> bounded.Outcome:
        return bounded.run(step.command, step.variables, min(step.share * options.limit, deadline - time.monotonic()))

    gpus = find_gpus_within(options.limit / 10)
    with unpacked(options.kit) as kit:
        folder = Folder(options.out, kit, gpus)
        for stage in stages(kit, gpus.is_double, options.cases):
            steps = [step for step in stage if is_chosen(step.title)]
            with ThreadPoolExecutor(len(stage)) as threads:
                for step, outcome in zip(steps, threads.map(run, steps), strict=True):
                    folder.add(step, outcome)

        tables = {name: table for name, table in gpu_tables(kit, gpus).items() if is_chosen(name)}
        rounds, seconds, overrides = ROUNDS, 0.4, {}
        if gpus.is_double:
            tables = {name: shrunk(table) for name, table in tables.items()}
            rounds, seconds, overrides = 1, 0.005, {"KVBENCH_POOL_MIB": "4", "KVBENCH_MATMUL": "64"}
        contest = Contest(tables, lambda text: folder.log("benchmarks.log", text), overrides, options.limit / 20)
        for name in list(tables) * rounds:
            contest.take_round(name, seconds, deadline)
            folder.tables[name] = contest.report(name)
            folder.save()
    if not tables and len(folder.steps) == 2:
        parser.error("--only matches no step and no table")
    print(f"\n{folder.save()}\nThe logs are in {folder.path}.")
    sys.exit(bool(folder.failures) or not contest.has_all_of_weir())


if __name__ == "__main__":
    main()
