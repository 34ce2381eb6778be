"""Weir and stock find each other through a metadata store. The wheels have no Redis client."""

import http.client
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

from harness import (
    CURRENT,
    KIB,
    OLDEST,
    Move,
    Process,
    World,
    allowing,
    both_ways,
    case,
    expect,
    expect_said,
    free_port,
    notices_both_ways,
    probes_both_ways,
    until,
)
from rdma_cases import ONE_NIC

SIZE = 100 * KIB


def await_answer(server: Process, port: int, path: str, status: int) -> None:
    def answers() -> bool:
        assert server.is_running(), f"{server.title} ended"
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == status
        except OSError:
            return False
        finally:
            connection.close()

    until(answers)


def python_with_aiohttp() -> str:
    # Debian's package serves only Debian's Python.
    for python in (sys.executable, "/usr/bin/python3"):
        if subprocess.run([python, "-c", "import aiohttp"], capture_output=True, check=False).returncode == 0:
            return python
    raise AssertionError("aiohttp is missing: install the package python3-aiohttp")


def start_http(world: World) -> str:
    port, script = free_port(), os.path.join(world.wheels[CURRENT], "mooncake/http_metadata_server.py")
    server = world.program(python_with_aiohttp(), "-I", script, "--host=127.0.0.1", f"--port={port}")
    await_answer(server, port, "/metadata?key=absent", 404)
    return f"http://127.0.0.1:{port}/metadata"


def start_open_master(world: World, **settings: str) -> str:
    """Its metadata server listens on every address, whatever host it is given."""
    ports: set[int] = set()
    while len(ports) < 3:
        ports.add(free_port())
    port, rpc_port, metrics_port = ports
    server = world.program(
        os.path.join(world.wheels[CURRENT], "mooncake/mooncake_master"),
        "--enable_http_metadata_server",
        "--http_metadata_server_host=127.0.0.1",
        f"--http_metadata_server_port={port}",
        "--rpc_address=127.0.0.1",
        f"--rpc_port={rpc_port}",
        "--metrics_host=127.0.0.1",
        f"--metrics_port={metrics_port}",
        "--rpc_thread_num=1",
        **settings,
    )
    await_answer(server, port, "/metadata?key=absent", 404)
    return f"http://127.0.0.1:{port}/metadata"


def start_master(world: World) -> str:
    shim = os.path.join(world.cleanup.enter_context(tempfile.TemporaryDirectory()), "loopback.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, "tests/stores/loopback.c"], check=True)
    return start_open_master(world, LD_PRELOAD=shim)


def start_etcd(world: World) -> str:
    assert shutil.which("etcd"), "etcd is missing: install the package etcd-server"
    folder = world.cleanup.enter_context(tempfile.TemporaryDirectory())
    port = free_port()
    # Another loopback address, in case both draws give the same port.
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.2:{free_port()}"
    server = world.program(
        "etcd",
        f"--data-dir={folder}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    )
    await_answer(server, port, "/health", 200)
    return f"etcd://127.0.0.1:{port}"


STORES = {"http": start_http, "master": start_master, "etcd": start_etcd}


@case("tcp", kind=STORES, release=[CURRENT])
@case("tcp", kind=("http", "etcd"), release=[OLDEST])
def discovery(world: World, kind: str, release: str) -> None:
    store = STORES[kind](world)
    mine = world.weir("127.0.0.1:1", store, **allowing(release)).buffer(SIZE)
    theirs = world.stock(release, "127.0.0.1:2", store).buffer(SIZE)
    both_ways(theirs, mine)
    notices_both_ways(mine, theirs)
    both_ways(mine.node.buffer(SIZE), theirs.node.buffer(SIZE))
    if release == CURRENT:
        probes_both_ways(mine.node, theirs.node)


@case("tcp")
def wheel_has_no_redis(world: World) -> None:
    """Once it has, Redis belongs in STORES."""
    with suppress(AssertionError):
        world.stock(CURRENT, "127.0.0.1:1", f"redis://127.0.0.1:{free_port()}")
    stock = world.processes[-1]
    stock.kill()
    expect_said(stock, "Unable to find metadata storage plugin redis")


@case("tcp")
def cluster_id(world: World) -> None:
    store = start_etcd(world)
    mine = world.weir("127.0.0.1:1", store, MC_METADATA_CLUSTER_ID="blue").buffer(SIZE)
    theirs = world.stock(CURRENT, "127.0.0.1:2", store, MC_METADATA_CLUSTER_ID="blue").buffer(SIZE)
    notices_both_ways(mine, theirs)
    outsider = world.weir("127.0.0.1:3", store)
    expect(outsider.call("can_open", theirs.node.name), False, "opening a name in another cluster")


# The guest has no network card, and would take long to start a compiler or the Python server.
GUEST_STORES = {"master": start_open_master, "etcd": start_etcd}


@case("rdma", kind=GUEST_STORES)
def discovery_over_rdma(world: World, kind: str) -> None:
    store = GUEST_STORES[kind](world)
    theirs = world.stock(CURRENT, "127.0.0.1:1", store, nics="rxe0").buffer(SIZE)
    dialler, dialled = (world.weir(name, store, {"rdma": ONE_NIC}).buffer(SIZE) for name in ("one", "other"))
    notices_both_ways(dialler, theirs)
    probes_both_ways(dialler.node, theirs.node)
    both_ways(theirs, dialled)
    # Stock must take a changed record that has no metadata_version.
    Move("write", theirs, dialled.node.buffer(SIZE)).run()
    if kind == "etcd":
        # Each side looks the other's GID up in the store, as this release's handshake has none.
        oldest = world.stock(OLDEST, "127.0.0.1:2", store, nics="rxe0").buffer(SIZE)
        both_ways(dialler, oldest)
        both_ways(oldest, dialled)
