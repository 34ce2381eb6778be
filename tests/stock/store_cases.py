"""Weir and stock find each other through a metadata store. The wheels have no Redis client."""

import http.client
import os
import shutil
import subprocess
import sys
import tempfile

from harness import (
    KIB,
    NEWEST,
    OLDEST,
    Process,
    World,
    both_ways,
    case,
    expect,
    free_port,
    notices_both_ways,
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
    port, script = free_port(), os.path.join(world.wheels[NEWEST], "mooncake/http_metadata_server.py")
    server = world.program(python_with_aiohttp(), "-I", script, "--host=127.0.0.1", f"--port={port}")
    await_answer(server, port, "/metadata?key=absent", 404)
    return f"http://127.0.0.1:{port}/metadata"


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


STORES = {"http": start_http, "etcd": start_etcd}


@case("tcp", kind=STORES, release=(OLDEST, NEWEST))
def discovery(world: World, kind: str, release: str) -> None:
    store = STORES[kind](world)
    mine = world.weir("127.0.0.1:1", store).buffer(SIZE)
    theirs = world.stock(release, "127.0.0.1:2", store).buffer(SIZE)
    both_ways(theirs, mine)
    notices_both_ways(mine, theirs)
    both_ways(mine.node.buffer(SIZE), theirs.node.buffer(SIZE))


@case("tcp")
def cluster_id(world: World) -> None:
    store = start_etcd(world)
    mine = world.weir("127.0.0.1:1", store, MC_METADATA_CLUSTER_ID="blue").buffer(SIZE)
    theirs = world.stock(NEWEST, "127.0.0.1:2", store, MC_METADATA_CLUSTER_ID="blue").buffer(SIZE)
    notices_both_ways(mine, theirs)
    outsider = world.weir("127.0.0.1:3", store)
    expect(outsider.call("can_open", theirs.node.name), False, "opening a name in another cluster")


@case("rdma")
def discovery_over_rdma(world: World) -> None:
    store = start_etcd(world)
    for index, release in enumerate((OLDEST, NEWEST)):
        theirs = world.stock(release, f"127.0.0.1:{index}1", store, nics="rxe0").buffer(SIZE)
        dialler = world.weir(f"127.0.0.1:{index}2", store, {"rdma": ONE_NIC}).buffer(SIZE)
        dialled = world.weir(f"127.0.0.1:{index}3", store, {"rdma": ONE_NIC}).buffer(SIZE)
        notices_both_ways(dialler, theirs)
        both_ways(theirs, dialled)
