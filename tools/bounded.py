"""Runs a command for a limited time, and leaves none of its processes behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from compare_runs import ROOT

OUTPUT_MAX_BYTES = 128 << 10
# For a process to end once told. One that is stuck in a driver never does, and is not awaited.
GRACE_SECONDS = 2

# The process groups of all threads.
running: set[int] = set()


class Outcome(NamedTuple):
    # None if it ran out of time.
    status: int | None
    output: str
    seconds: float

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:200]


def exit_on_signals() -> None:
    """A command is in a session of its own, which the signal does not reach."""

    def leave(number: int, _: object) -> None:
        for group in running.copy():
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        sys.exit(128 + number)

    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, leave)


def run(command: Sequence[str], variables: dict[str, str], seconds: float) -> Outcome:
    began, status = time.monotonic(), None
    # Not a pipe, which a process that cannot be killed would hold open.
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            process = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True, **streams)
        except OSError as why:
            return Outcome(127, str(why), 0)
        running.add(process.pid)
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            for ending in signal.SIGTERM, signal.SIGKILL:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(GRACE_SECONDS)
            running.remove(process.pid)
        size, half = os.fstat(output.fileno()).st_size, OUTPUT_MAX_BYTES // 2
        parts = [(size, 0)] if size <= OUTPUT_MAX_BYTES else [(half, 0), (half, size - half)]
        text = b"\n[...]\n".join(os.pread(output.fileno(), *part) for part in parts)
    return Outcome(status, text.decode(errors="replace"), time.monotonic() - began)
