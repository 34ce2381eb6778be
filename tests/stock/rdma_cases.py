"""Stock peers over Soft-RoCE. The guest moves about 35 MB/s, so the buffers are small."""

import json
import socket
import time
from contextlib import nullcontext

from engines import Weir, heed_memlock
from harness import (
    CURRENT,
    KIB,
    MIB,
    MIDDLE,
    OLDEST,
    OPS,
    P2P,
    PREVIOUS,
    Move,
    Node,
    World,
    both_ways,
    case,
    every_shape,
    expect,
    notices_both_ways,
    probes_both_ways,
    scattered,
    until,
)

RELEASES = (OLDEST, CURRENT)
SMALL = 100 * KIB
ONE_NIC = json.dumps({"cpu:0": [["rxe1"], []]})


def start_weir(world: World, **settings: str) -> Node:
    return world.weir(transports={"rdma": ONE_NIC}, **settings)


def each_side_dials(world: World, stock: Node, **settings: str) -> None:
    """An endpoint serves both directions, so each order needs a new Weir."""
    theirs = stock.buffer(SMALL)
    both_ways(start_weir(world, **settings).buffer(SMALL), theirs)
    both_ways(theirs, start_weir(world).buffer(SMALL))


@case("rdma", release=RELEASES)
def weir_to_stock(world: World, release: str) -> None:
    mine, theirs = start_weir(world).buffer(2 * MIB), world.stock(release, nics="rxe0").buffer(2 * MIB)
    every_shape(mine, theirs)
    Move("write", mine, theirs.node.buffer(SMALL), [(0, 0, SMALL)]).run()
    notices_both_ways(mine.node.buffer(SMALL), theirs.node.buffer(SMALL))


@case("rdma", release=RELEASES)
def stock_to_weir(world: World, release: str) -> None:
    mine, theirs = start_weir(world).buffer(2 * MIB), world.stock(release, nics="rxe0").buffer(2 * MIB)
    every_shape(theirs, mine)
    assert mine.node.counter("rdma.endpoints") > 0
    notices_both_ways(mine.node.buffer(SMALL), theirs.node.buffer(SMALL))
    if release == CURRENT:
        probes_both_ways(mine.node, theirs.node)


@case("rdma", release=[CURRENT], pairs=("1", "4"))
@case("rdma", release=[OLDEST], pairs=["4"])
def queue_pair_count(world: World, release: str, pairs: str) -> None:
    stock = world.stock(release, nics="rxe0", MC_NUM_QP_PER_EP=pairs)
    # The oldest release refuses without saying how many it wants, so Weir must be told before it dials.
    each_side_dials(world, stock, **({"MC_NUM_QP_PER_EP": pairs} if release == OLDEST else {}))


@case("rdma", release=RELEASES)
def chunked_buffer(world: World, release: str) -> None:
    chunk = 256 * KIB
    stock = world.stock(release, nics="rxe0", MC_MAX_MR_SIZE=str(chunk))
    mine, theirs = start_weir(world).buffer(3 * chunk), stock.buffer(3 * chunk)
    for op in OPS:
        Move(op, mine, theirs, [(0, chunk - 1001, 3000)]).run()
        Move(op, mine, theirs, [(5, 3, 3 * chunk - 7)]).run()


@case("rdma", release=RELEASES)
def a_nic_refuses_the_buffer(world: World, release: str) -> None:
    """Stock must take the other NIC, though by itself it would number them in the order of the last entry."""
    matrix = json.dumps({"cpu:0": [["rxe0", "rxe1"], []], "cpu:1": [["rxe1"], ["rxe0"]]})

    def start() -> Weir:
        heed_memlock()
        return Weir(world.library, P2P, "127.0.0.1:0", {"rdma": matrix})

    weir = Node(world, None, "rdma", {}, start)
    mine = weir.unregistered(4 * SMALL)
    weir.call("register_on_first_nic", mine.address, mine.size)
    assert "rxe1 cannot pin" in weir.output()
    theirs = world.stock(release, nics="rxe0").buffer(mine.size)
    both_ways(theirs, mine)
    # Stock would get over a void key, on new queue pairs.
    assert "@rxe1" not in theirs.node.output(), "stock tried the NIC that has no key"
    expect(weir.counter("rdma.endpoints"), 1, "endpoints")


def opposite_writes(world: World, stock: Node) -> tuple[Node, Move, Move]:
    """A new Weir, its write and stock's. Each side has the other's descriptor, and neither has dialled."""
    weir = start_weir(world)
    outward = Move("write", weir.buffer(SMALL), stock.buffer(SMALL))
    inward = Move("write", stock.buffer(SMALL), weir.buffer(SMALL))
    assert weir.call("can_open", stock.name)
    assert stock.call("can_open", weir.name)
    return weir, outward, inward


@case("rdma", release=(MIDDLE, CURRENT))
def both_dial_at_once(world: World, release: str) -> None:
    stock = world.stock(release, nics="rxe0")
    for late in ("neither", "weir", "stock"):
        weir, outward, inward = opposite_writes(world, stock)
        # A side that thaws finds the other's request and its own transfer waiting together.
        with {"neither": nullcontext, "weir": weir.frozen, "stock": stock.frozen}[late]():
            weir.begin("transfer", *outward.arguments())
            stock.begin("transfer", *inward.arguments())
            time.sleep(0.2)
        expect((weir.finish(), stock.finish()), (0, 0), "Weir's and stock's results")
        outward.check()
        inward.check()
        both_ways(outward.local, outward.remote)


@case("rdma", release=[OLDEST])
def both_dial_and_requests_cross(world: World, release: str) -> None:
    """This release gives up its pairs at each request, and on Soft-RoCE never finds out that a pair is dead.

    So its own transfer may time out, and the order is fixed: after a free race it can stay stuck.
    """
    stock = world.stock(release, nics="rxe0", MC_TRANSFER_TIMEOUT="5")
    weir, outward, inward = opposite_writes(world, stock)
    # Stock serves one caller at a time, so Weir's request waits behind a silent one.
    with socket.create_connection(("127.0.0.1", int(stock.name.rpartition(":")[2]))):
        batch = weir.call("submit", *outward.arguments())
        until(lambda: weir.counter("rdma.endpoints"))
        if stock.call("transfer", *inward.arguments()) == 0:
            inward.check()
    expect(weir.call("wait", batch), 0, outward.what)
    outward.check()
    # Stock picks one of its pairs at random for each transfer.
    for _ in range(4):
        both_ways(outward.local, outward.remote)


@case("rdma")
def two_sided_notices_fall_back(world: World) -> None:
    stock = world.stock(CURRENT, nics="rxe0", MC_USE_RDMA_TWOSIDED="1")
    notices_both_ways(start_weir(world).buffer(SMALL), stock.buffer(SMALL))


@case("rdma")
def handshake_without_a_notice_pair(world: World) -> None:
    stock = world.stock(PREVIOUS, nics="rxe0")
    theirs = stock.buffer(SMALL)
    notices_both_ways(start_weir(world).buffer(SMALL), theirs)
    both_ways(theirs, start_weir(world).buffer(SMALL))


@case("rdma")
def two_nics_and_two_locations(world: World) -> None:
    # Stock numbers NICs by their order in the matrix, which here is not their order by name.
    matrix = json.dumps({"cpu:0": [["rxe1"], ["rxe0"]], "cpu:1": [["rxe0"], ["rxe1"]]})
    weir, stock = world.weir(transports={"rdma": matrix}), world.stock(CURRENT, nics="rxe0,rxe1")
    theirs = stock.buffer(SMALL)
    for location in ("cpu:0", "cpu:1", "*"):
        mine = weir.buffer(SMALL, location=location)
        for op in OPS:
            # Stock picks a NIC for each request.
            Move(op, theirs, mine, scattered(25, 4000, 4 * KIB)).run()
            Move(op, mine, theirs, scattered(25, 4000, 4 * KIB)).run()


@case("rdma")
def one_engine_serves_both_kinds(world: World) -> None:
    mine = world.weir(transports={"tcp": None, "rdma": ONE_NIC}).buffer(SMALL)
    callers = [world.stock(CURRENT).buffer(SMALL), world.stock(CURRENT, nics="rxe0").buffer(SMALL)]
    for theirs in callers * 2:
        both_ways(theirs, mine)
