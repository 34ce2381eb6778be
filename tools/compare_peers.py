"""The libraries that compare.py sets beside Weir, each with the best settings that were found for a row."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from compare_runs import KIB, Contestant, Row, kvbench, with_variables

MOONCAKE_RELEASE, NIXL_RELEASE, NUMPY = "0.3.14", "1.5.2", "numpy==2.4.6"
PACKAGES = (f"nixl-cu12=={NIXL_RELEASE}", "dlslime==0.1.23", NUMPY)
# All checkouts share it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "weir-peers"
NIXL_ON_TCP = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
MOONCAKE_ON_TCP = {"MC_TCP_LANES_PER_PEER": "16", "MC_TCP_SLICE_SIZE": "1048576", "MC_NUM_TCP_IO_THREADS": "2"}
IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Peers(NamedTuple):
    """Where they are installed. Only an earlier release of Mooncake has a wheel with the C API."""

    mooncake_c_api: str
    python_path: str

    def script(self, name: str, way: str, **variables: str) -> Contestant:
        return Contestant([sys.executable, f"tools/kvbench-{name}.py", way], {"PYTHONPATH": self.python_path} | variables)

    def mooncake_on_tcp(self, row: Row) -> Contestant:
        if row.size > 16 * KIB:
            return self.script("python", "arrays", **MOONCAKE_ON_TCP)
        # Python's calls spin on one of the cores, which Mooncake's threads need for small blocks.
        earlier = kvbench(self.mooncake_c_api)
        return with_variables(earlier, **MOONCAKE_ON_TCP) if row.blocks > 1 else earlier

    def mooncake_on_one_host(self, _: Row) -> Contestant:
        return self.script("python", "shm")

    def nixl_on_tcp(self, row: Row) -> Contestant:
        settings = dict(NIXL_ON_TCP)
        if row.op == "write" and row.size <= 16 * KIB:
            settings |= {"UCX_TCP_PUT_ENABLE": "n", "UCX_ZCOPY_THRESH": "inf"}
        elif 16 * KIB <= row.size <= 128 * KIB:
            settings |= {"UCX_TCP_SNDBUF": "4m", "UCX_TCP_RCVBUF": "4m"}
        return self.script("nixl", "tcp", **settings)

    def nixl_on_one_host(self, row: Row) -> Contestant:
        # A block and its header fit in one element of the queue, or in one segment. Segments of 66k corrupt data.
        if row.size <= 4 * KIB:
            settings = {"UCX_MM_FIFO_ELEM_SIZE": "4224", "UCX_MM_FIFO_SIZE": "1024"}
        else:
            settings = {"UCX_MM_SEG_SIZE": "17k"}
        # Left to itself, UCX takes CMA, which costs a system call for each block and uses one core.
        return self.script("nixl", "same-host", UCX_TLS="sysv,self", **settings)

    def dlslime_on_tcp(self, _: Row) -> Contestant:
        contestant = self.script("dlslime", "tcp")
        return contestant._replace(command=IN_OWN_NETWORK + contestant.command)
