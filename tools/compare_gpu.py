"""The GPU tables: their contestants and targets, and a way to run them that no contestant can hold up."""

import math
import sys
import time
from collections.abc import Callable
from functools import partial

import bounded
from compare_peers import MOONCAKE_ON_TCP, NIXL_ON_TCP
from compare_report import Samples, markdown
from compare_runs import EVERY_RUN, KIB, Contestant, Row, command_line, figures_in, with_variables
from compare_tables import Ratio, ShareOfRate, Table, at_least, over
from gpu_kit import Kit
from kvbench_cuda import ABSENT, Gpus

GPU_TABLES = ("gpu-pinned", "gpu-same-host", "gpu-tcp", "gpu-matmul", "gpu-pytorch", "gpu-pair")
PEERS = ("NIXL", "Mooncake")
ONE_GPU, PINNED = {"KVBENCH_MEMORY": "cuda:0,cuda:0"}, {"KVBENCH_MEMORY": "cuda:0,pinned", "KVBENCH_ALONE": "1"}


def both_ways(*shapes: tuple[int, int]) -> list[Row]:
    return [Row(size, blocks, op) for size, blocks in shapes for op in ("write", "read")]


def on(memory: dict[str, str], contestants: dict[str, Contestant]) -> dict[str, Contestant]:
    """A contestant's own variables win."""
    return {name: one._replace(variables=memory | one.variables) for name, one in contestants.items()}


def gpu_tables(kit: Kit, gpus: Gpus) -> dict[str, Table]:
    def script(name: str, way: str, part: str, **variables: str) -> Contestant:
        command = [sys.executable, f"tools/kvbench-{name}.py", way] if kit.has(part) else []
        return Contestant(command, kit.variables(part) | variables)

    # Its log says which paths it chose. The filter keeps it off any RDMA NIC.
    weir = script("python", "arrays", "weir", WEIR_LOG="info", MC_TE_FILTERS="none")
    weir_on_tcp = with_variables(weir, WEIR_SAME_HOST="off")
    memcpy = script("cumemcpy", "whole", "weir", KVBENCH_ALONE="1")
    # UCX_PROTO_INFO shows in the log which transport carried the bytes.
    ucx = {"KVBENCH_NIXL": f"nixl_cu{kit.cuda}", "UCX_PROTO_INFO": "y", "UCX_TLS": "cuda_ipc,cuda_copy,sysv,self"}
    # Without NVLink, UCX would not read through CUDA IPC.
    nixl = script("nixl", "same-host", "nixl", **ucx, UCX_CUDA_IPC_ENABLE_GET_ZCOPY="on")
    nixl_on_tcp = script("nixl", "tcp", "nixl", **ucx | NIXL_ON_TCP | {"UCX_TLS": "cuda_copy,tcp,self"})
    mooncake = script("python", "nvlink_intra", "mooncake", WEIR_PYTHON="off", MC_INTRANODE_NVLINK="1")
    on_tcp = {
        "NIXL": nixl_on_tcp,
        "NIXL, pipelined": with_variables(nixl_on_tcp, UCX_RMA_PPLN_ENABLE="y"),
        "Mooncake": script("python", "arrays", "mooncake", WEIR_PYTHON="off", MC_FORCE_TCP="1", **MOONCAKE_ON_TCP),
    }
    # SGL writes a batch in one call. It fails where no transport has that, so NIXL runs both with and without it.
    both_nixls = {"NIXL": nixl, "NIXL, SGL": with_variables(nixl, NIXL_UCX_SGL_ENABLE="1")}
    on_one_host = {
        "Weir": weir,
        "no ring": with_variables(weir, WEIR_GPU_RING="off"),
        **both_nixls,
        "Mooncake": mooncake,
    }
    over_peers = [Ratio("Weir ÷ better NIXL", "Weir", tuple(both_nixls), at_least(2)), over("Weir", "Mooncake")]
    pages, unit = both_ways((16 * KIB, 8192)), f"GB/s on {gpus.model}"
    beside_matmul = {
        "to pinned": with_variables(weir, **PINNED),
        # The other end stands for another host, which would take no time from this GPU.
        "TCP": with_variables(weir_on_tcp, KVBENCH_MEMORY="cuda:0,host"),
        "same host": weir,
        "NIXL": nixl,
        "Mooncake": mooncake,
    }
    by_torch = {
        name: with_variables(weir, WEIR_GPU_RING="on", PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{is_expandable}")
        for name, is_expandable in (("default allocator", False), ("expandable segments", True))
    }
    to_pinned = {
        "Weir": weir,
        "no kernel": with_variables(weir, WEIR_GPU_KERNEL="off"),
        "NIXL": nixl,
        "cuMemcpy": memcpy,
    }
    from_host = with_variables(weir_on_tcp, KVBENCH_MEMORY="host,host")
    # Mooncake's TCP fails batches of over 2,048.
    fewer_pages = both_ways((16 * KIB, 1024))
    tables = {
        "gpu-pinned": Table(
            both_ways((576, 32768), (4 * KIB, 8192), (16 * KIB, 4096)),
            on(PINNED, to_pinned),
            [over("Weir", "cuMemcpy", at_least(0.8)), over("Weir", "NIXL")],
            unit=unit,
        ),
        "gpu-same-host": Table(
            pages,
            on(ONE_GPU, on_one_host | {"cuMemcpy": memcpy}),
            [ShareOfRate("Weir", 200), *over_peers, over("Weir", "cuMemcpy")],
            unit=unit,
        ),
        "gpu-tcp": Table(
            fewer_pages,
            on(ONE_GPU, {"Weir": weir_on_tcp, "from host": from_host, **on_tcp}),
            [over("Weir", "from host", at_least(0.9)), Ratio("Weir ÷ best peer", "Weir", tuple(on_tcp), at_least(4))],
            unit=unit,
        ),
        "gpu-matmul": Table(
            fewer_pages,
            on({"KVBENCH_MEMORY": f"cuda:0,cuda:{min(gpus.count - 1, 1)}", "KVBENCH_MATMUL": "8192"}, beside_matmul),
            [],
            field="slowdown_percent",
            unit=f"Slowdown on {gpus.model}, %",
            decimals=1,
            under=5,
            with_rates=True,
        ),
        "gpu-pytorch": Table(pages[:1], on({"KVBENCH_MEMORY": "torch:0,torch:0"}, by_torch), [], unit=unit),
    }
    if gpus.count > 1:
        contestants = on({"KVBENCH_MEMORY": "cuda:0,cuda:1"}, on_one_host)
        tables["gpu-pair"] = Table(pages, contestants, over_peers, unit=unit)
    return tables


class Contest:
    """Each round goes through all the tables, so that time runs out on repeats first."""

    def __init__(
        self, tables: dict[str, Table], log: Callable[[str], object], overrides: dict[str, str], run_limit: float = 30
    ) -> None:
        """`overrides` replace variables that a run has. The limit is in seconds, beyond those that are timed."""
        self.samples = {name: Samples(table) for name, table in tables.items()}
        self.log, self.overrides, self.run_limit = log, overrides, run_limit
        self.hung: set[tuple[str, str]] = set()
        # Why a cell has no figure, by table and contestant.
        self.notes: dict[tuple[str, str], str] = {}

    def measure(
        self, table: str, seconds: float, deadline: float, name: str, contestant: Contestant, row: Row
    ) -> dict[str, float] | str | None:
        left = deadline - time.monotonic()
        if not contestant.command:
            return "left out"
        if (table, name) in self.hung or left < 1:
            return None
        command, variables = command_line(contestant, row, seconds), EVERY_RUN | contestant.variables
        variables |= {key: value for key, value in self.overrides.items() if key in variables}
        limit = self.run_limit + 6 * seconds
        outcome = bounded.run(command, variables, min(limit, left))
        title = f"{table}, {name}, {row.shape} {row.op}"
        self.log(f"=== {title}: status {outcome.status} after {outcome.seconds:.0f} s\n{outcome.output}\n")
        if outcome.status == 0 and (figures := figures_in(outcome.output)):
            return figures
        if outcome.status is None and left < limit:
            return None
        word = {None: "hung", ABSENT: "absent"}.get(outcome.status, "failed")
        if word == "hung":
            self.hung.add((table, name))
        self.notes.setdefault((table, name), f"{row.shape} {row.op}, {word}: {outcome.last_line}")
        return word

    def take_round(self, table: str, seconds: float, deadline: float = math.inf) -> None:
        self.samples[table].take_round(partial(self.measure, table, seconds, deadline))

    def has_all_of_weir(self) -> bool:
        """Whether every cell has a figure, but for the peers' and those that need what this machine lacks."""
        cells = [cell for samples in self.samples.values() for row in samples.figures() for cell in row.items()]
        return all(
            head.startswith(PEERS) or figure == "absent" or not isinstance(figure, str) for head, figure in cells
        )

    def markdown(self, table: str) -> str:
        return markdown(self.samples[table].table, self.samples[table].figures())

    def report(self, table: str) -> str:
        notes = [f"- {name}, {note}\n" for (owner, name), note in self.notes.items() if owner == table]
        return f"{self.markdown(table)}\n\n{''.join(notes)}".rstrip()
