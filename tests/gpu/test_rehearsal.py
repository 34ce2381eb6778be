"""`make gpu` and the GPU tables of `make bench`, without a GPU."""

import os
import re
import sys
from pathlib import Path

import bounded
import gpu_kit
import pytest
from compare_gpu import GPU_TABLES, Contest
from compare_runs import ROOT, Contestant, Row, output_of
from compare_tables import Table, over

KIT = gpu_kit.TARGET / "gpu-rehearsal"
ON_DOUBLE = {"LD_LIBRARY_PATH": f"{gpu_kit.TARGET}/c_tests/cuda-13000:{KIT}"}
ROWS = [Row(4096, 8, "read"), Row(4096, 8, "write")]


@pytest.fixture(scope="module")
def kit() -> Path:
    """Without the peers, which the double cannot serve. This interpreter has NumPy."""
    gpu_kit.build(KIT, gpu_kit.THIS_PYTHON, 13, 1000, [])
    output_of("cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "tests/gpu/cublas.c", f"-o{KIT}/libcublas.so.13")
    return KIT


def run(script: str, *arguments: object, **variables: str) -> bounded.Outcome:
    return bounded.run([sys.executable, f"tools/{script}", *map(str, arguments)], ON_DOUBLE | variables, 300)


def test_steps_and_tables_run_and_leave_no_figure(kit: Path, tmp_path: Path) -> None:
    tables = GPU_TABLES if os.environ.get("WHOLE") else ("gpu-pinned", "gpu-matmul")
    steps = ("weir", "c_tests") if os.environ.get("WHOLE") else ("doctor", "cuda --peer", "on c_tests/run tcp")
    outcome = run("gpu.py", "--kit", kit, "--out", tmp_path, "--only", *steps, *tables)
    assert outcome.status == 0, outcome.output
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    summary = files["summary.md"]
    assert "REHEARSAL" in summary and "LEFT OUT: nixl" in summary and summary in outcome.output
    assert all(f"## {name}\n" in summary for name in tables)
    assert re.search(r"\| KERNEL=on c_tests/run tcp\+gpu, core cases \| ok, \d+ passed", summary)
    assert "Every byte was checked" in files["steps.log"]
    assert "slowdown_percent=ran" in files["benchmarks.log"]
    assert not re.search(r"\d\.\d", summary) and not re.search(r"gb_per_s=\d", files["benchmarks.log"])


def test_a_step_that_fails_does_not_stop_the_run(kit: Path, tmp_path: Path) -> None:
    outcome = run("gpu.py", "--kit", kit, "--out", tmp_path, "--cases", "no_such", "--only", "tcp+gpu, all", "pytorch")
    assert outcome.status == 1, outcome.output
    assert "has no case that matches" in outcome.output and "| absent | absent |" in outcome.output


def test_a_byte_that_the_gpu_loses_fails_the_benchmark(kit: Path) -> None:
    with gpu_kit.unpacked(kit) as parts:
        variables = {"PYTHONPATH": parts.variables("weir")["PYTHONPATH"], "CUDA_DOUBLE_FAULTS": "lose"}
        variables |= {"KVBENCH_POOL_MIB": "1", "KVBENCH_MEMORY": "host,cuda:1", "WEIR_GPU_KERNEL": "off"}
        outcome = run("kvbench-python.py", "arrays", "write", 4096, 8, 0.001, **variables)
    assert outcome.status == 1 and "wrong bytes" in outcome.output, outcome.output


def test_make_bench_writes_nothing_from_the_double(kit: Path) -> None:
    page = (ROOT / "docs/performance.md").read_text()
    outcome = run("compare.py", "--write", "--only", *GPU_TABLES)
    assert outcome.status == 0 and outcome.output.startswith("SKIPPED: gpu-pinned"), outcome.output
    assert (ROOT / "docs/performance.md").read_text() == page


def contest_of(run_limit: float, **scripts: str) -> tuple[Contest, list[str]]:
    contestants = {name: Contestant(["sh", "-c", script], {}) for name, script in scripts.items()}
    log: list[str] = []
    ratios = [over("Weir", name) for name in scripts if name != "Weir"]
    contest = Contest({"table": Table(ROWS, contestants, ratios)}, log.append, {}, run_limit)
    for _ in range(2):
        contest.take_round("table", 0)
    return contest, log


def test_a_peer_that_fails_has_a_cell_that_says_so() -> None:
    contest, log = contest_of(60, Weir="echo gb_per_s=6", NIXL="echo gb_per_s=2", Mooncake="echo broken; false")
    assert "| 4 KiB × 8 | write | 6.00 | 2.00 | failed | 3.00 |  |" in contest.report("table")
    assert "- Mooncake, 4 KiB × 8 read, failed: broken" in contest.report("table")
    assert len(log) == 10 and contest.has_all_of_weir()


def test_a_contestant_that_hangs_is_run_once() -> None:
    contest, log = contest_of(0.1, Weir="sleep 60")
    assert "| read | hung |\n| 4 KiB × 8 | write | not run |" in contest.report("table")
    assert len(log) == 1 and not contest.has_all_of_weir()
