"""Runs the cases and counts them. Start it through `run`."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

import access_cases  # noqa: F401
import admission_cases  # noqa: F401
import descriptor_cases  # noqa: F401
import device_cases  # noqa: F401
import failover_cases  # noqa: F401
import pod_cases  # noqa: F401
import rdma_cases  # noqa: F401
import store_cases  # noqa: F401
import tcp_cases  # noqa: F401
import tls_cases  # noqa: F401
import upgrade_cases  # noqa: F401
from harness import CASES, Case, World, run_case

CASE_SECONDS = {"tcp": 60, "rdma": 150}
GUEST_SECONDS = 1200


def run_here(link: str, cases: list[Case], options: argparse.Namespace) -> Iterator[bool]:
    for case in cases:
        world = World(options.library, dict(options.wheel), options.acl_double, options.earlier, options.retry_limit)
        yield run_case(case, world, CASE_SECONDS[link])


def run_in_guest(cases: list[Case]) -> Iterator[bool]:
    command = ["tools/rdma-guest", sys.executable, "-B", "-S", *sys.argv, "--in-guest"]
    environment = {"GUEST_SECONDS": str(GUEST_SECONDS)} | os.environ
    reported = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, errors="replace") as guest:
        try:
            for line in guest.stdout:
                print(line, end="")
                if line.startswith(("ok ", "FAIL ")):
                    reported += 1
                    yield line.startswith("ok ")
            guest.wait()
        finally:
            guest.terminate()
    for case in cases[reported:]:
        print(f"FAIL {case.title}: not run, as the guest ended with status {guest.returncode}")
        yield False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("links", nargs="+", choices=CASES)
    parser.add_argument("--library", required=True)
    parser.add_argument("--wheel", nargs=2, action="append", required=True, metavar=("RELEASE", "FOLDER"))
    parser.add_argument("--acl-double", required=True)
    parser.add_argument("--retry-limit", default="", help="retry_limit.c, built")
    parser.add_argument("--earlier", default="", help="an earlier libweir.so; only the upgrade cases run with it")
    parser.add_argument("--filter", default="")
    parser.add_argument("--in-guest", action="store_true")
    options = parser.parse_args()
    if not __debug__:
        sys.exit("the checks are assertions: unset PYTHONOPTIMIZE")
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    results: list[bool] = []
    for link in ["rdma"] if options.in_guest else options.links:
        cases = [case for case in CASES[link] if options.filter in case.title]
        cases = [case for case in cases if (" upgrade_" in case.title) == bool(options.earlier)]
        cases = [case for case in cases if " soak_" not in case.title or "soak" in options.filter]
        if not cases:
            print(f"FAIL {link} has no case that matches '{options.filter}'")
            results.append(False)
        elif link == "rdma" and not options.in_guest:
            results += run_in_guest(cases)
        else:
            results += run_here(link, cases, options)
    if not options.in_guest:
        print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
