"""One run of compare.py: a row of a table, and the contestant that runs it."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
KIB, MIB = 1 << 10, 1 << 20
QUIET_LOOPBACK = {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2"}
EVERY_RUN = QUIET_LOOPBACK | {"KVBENCH_POOL_MIB": "512", "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1"}


class Row(NamedTuple):
    """A batch has `blocks` blocks of `size` bytes. `pattern` names the variables that lay them out for kvbench."""

    size: int
    blocks: int
    op: str
    pattern: str = ""

    @property
    def shape(self) -> str:
        unit, name = (1, "B") if self.size % KIB else (KIB, "KiB") if self.size % MIB else (MIB, "MiB")
        return f"{self.size // unit} {name} × {self.blocks}" + (f", {self.pattern}" if self.pattern else "")


class Contestant(NamedTuple):
    """Its command line is `command`, then the row and the seconds, then `after`."""

    command: list[str]
    variables: dict[str, str]
    after: tuple[str, ...] = ()


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def command_line(contestant: Contestant, row: Row, seconds: float) -> list[str]:
    return [*contestant.command, row.op, str(row.size), str(row.blocks), str(seconds), *contestant.after]


def figures_in(output: str) -> dict[str, float]:
    lines = [line for line in output.splitlines() if "gb_per_s=" in line]
    return {name: float(value) for line in lines[-1:] for name, value in re.findall(r"(\w+)=(-?[\d.]+)", line)}


def kvbench(library: str, protocol: str = "tcp", **variables: str) -> Contestant:
    return Contestant(["target/kvbench", library, protocol], variables)


def with_variables(contestant: Contestant, **variables: str) -> Contestant:
    return contestant._replace(variables=contestant.variables | variables)
