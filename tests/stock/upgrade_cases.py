"""This Weir beside the last release with another version of the stream, as in a cluster that is being upgraded."""

import itertools
from functools import partial

import engines
from access_cases import key_file
from harness import KIB, OPS, P2P, Buffer, Move, Node, World, case, expect, expect_said, scattered
from rdma_cases import ONE_NIC
from store_cases import start_etcd, start_http

SIZE = 256 * KIB
WARNING = "each treats the other as stock Mooncake"
STORES = {"p2p": lambda _: P2P, "http": start_http, "etcd": start_etcd}


def earlier(world: World, link: str, name: str = "127.0.0.1:0", store: str = P2P, **settings: str) -> Node:
    node = Node(world, None, link, settings, partial(engines.Weir, world.earlier, store, name, transports(link)))
    node.title = "the earlier Weir"
    return node


def transports(link: str) -> dict[str, str | None]:
    return {link: ONE_NIC if link == "rdma" else None}


def exchange(first: Buffer, second: Buffer, link: str) -> None:
    for (local, remote), op in itertools.product([(first, second), (second, first)], OPS):
        Move(op, local, remote, scattered(64, 4 * KIB, 4 * KIB)).run_over(link, (local.node.title, op))


def upgrade_one_at_a_time(world: World, link: str, store: str) -> None:
    """Each node comes back under its name."""
    names = ["127.0.0.1:0"] * 2 if store == P2P else ["one", "other"]
    nodes = [earlier(world, link, name, store).buffer(SIZE) for name in names]
    mixed, alike = ("rdma", "rdma") if link == "rdma" else ("mooncake_tcp", "shm")
    exchange(nodes[0], nodes[1], alike)
    for place, carrier in enumerate([mixed, alike]):
        nodes[place].node.kill()
        nodes[place] = world.weir(nodes[place].node.name, store, transports(link)).buffer(SIZE)
        # Work from before the other node knows of the restart would fail.
        nodes[1 - place].node.call("sync")
        exchange(nodes[place], nodes[1 - place], carrier)
    expect([buffer.node.output().count(WARNING) for buffer in nodes], [1, 0], "the warnings")


@case("tcp", store=STORES)
def upgrade_over_tcp(world: World, store: str) -> None:
    upgrade_one_at_a_time(world, "tcp", STORES[store](world))


@case("rdma", store=("p2p", "http"))
def upgrade_over_rdma(world: World, store: str) -> None:
    upgrade_one_at_a_time(world, "rdma", STORES[store](world))


@case("tcp")
def upgrade_with_a_key_says_that_all_go_together(world: World) -> None:
    key = key_file(world)
    old, new = earlier(world, "tcp", WEIR_KEY_FILE=key).buffer(SIZE), world.weir(WEIR_KEY_FILE=key).buffer(SIZE)
    for local, remote in [(old, new), (new, old)]:
        assert not local.node.call("can_open", remote.node.name)
        expect_said(local.node, "engines with WEIR_KEY_FILE must be upgraded together")
