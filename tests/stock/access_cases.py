"""Keeping stock peers out."""

import tempfile
import urllib.request

from harness import (
    CURRENT,
    ERR_UNREACHABLE,
    ERR_UNSUPPORTED,
    KIB,
    OLDEST,
    OPS,
    Buffer,
    Move,
    World,
    both_ways,
    case,
    expect,
    expect_said,
    notices_both_ways,
)
from rdma_cases import ONE_NIC
from store_cases import start_http


@case("tcp")
def fence_is_unsupported(world: World) -> None:
    weir, stock = world.weir(), world.stock(CURRENT)
    mine, theirs = weir.buffer(KIB), stock.buffer(KIB)
    Move("write", theirs, mine).run()
    with stock.frozen():
        expect(weir.call("fence", stock.name), ERR_UNREACHABLE, "a silent peer that was never opened")
    expect(weir.call("fence", stock.name), ERR_UNSUPPORTED, "a peer that answers")
    both_ways(mine, theirs)
    with stock.frozen():
        expect(weir.call("fence", stock.name), ERR_UNSUPPORTED, "a silent peer that was opened")


@case("tcp")
def fence_asks_the_store_about_silent_peers(world: World) -> None:
    store = start_http(world)
    weir, other = world.weir("one", store), world.weir("other", store)
    stock = world.stock(CURRENT, "127.0.0.1:1", store)
    stock.buffer(KIB)
    with stock.frozen(), other.frozen():
        expect(weir.call("fence", stock.name), ERR_UNSUPPORTED, "stock")
        expect(weir.call("fence", other.name), 0, "Weir")
    expect(weir.call("fence", "nobody"), ERR_UNREACHABLE, "a name that the store lacks")


def key_file(world: World) -> str:
    file = world.cleanup.enter_context(tempfile.NamedTemporaryFile("w"))  # noqa: SIM115
    print("correct-horse-battery-staple", file=file, flush=True)
    return file.name


def expect_kept_apart(mine: Buffer, theirs: Buffer) -> None:
    weir, stock = mine.node, theirs.node
    before = mine.bytes[:], theirs.bytes[:]
    for op in OPS:
        assert stock.call("transfer", op, weir.name, [(theirs.address, mine.address, KIB)]) != 0, f"stock could {op}"
    expect(weir.call("can_open", stock.name), False, "opening stock")
    expect((mine.bytes[:], theirs.bytes[:]) == before, True, "the memory is untouched")
    for node in (weir, stock):
        expect_said(node, "WEIR_KEY_FILE")


@case("tcp", release=(OLDEST, CURRENT))
def key_keeps_stock_out(world: World, release: str) -> None:
    mine = world.weir(WEIR_KEY_FILE=key_file(world)).buffer(KIB)
    expect_kept_apart(mine, world.stock(release).buffer(KIB))


@case("tcp")
def ranges_shut_out_no_stock_peer_of_the_own_user(world: World) -> None:
    notices_both_ways(world.weir(WEIR_ALLOW="127.0.0.2").buffer(KIB), world.stock(CURRENT).buffer(KIB))


@case("tcp")
def key_keeps_memory_out_of_the_store(world: World) -> None:
    store, key = start_http(world), key_file(world)
    mine, other = (world.weir(name, store, WEIR_KEY_FILE=key).buffer(KIB) for name in ("one", "other"))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{store}?key=mooncake/ram/one") as reply:
        assert str(mine.address) not in reply.read().decode(), "the store shows a region"
    expect_kept_apart(mine, world.stock(CURRENT, "127.0.0.1:1", store).buffer(KIB))
    move = Move("write", mine, other)
    expect(mine.node.call("transfer", *move.arguments()), 0, move.what)
    move.check()


@case("rdma")
def key_keeps_stock_off_the_nic(world: World) -> None:
    mine = world.weir(transports={"rdma": ONE_NIC}, WEIR_KEY_FILE=key_file(world)).buffer(KIB)
    expect_kept_apart(mine, world.stock(CURRENT, nics="rxe0").buffer(KIB))
    expect(mine.node.counter("rdma.handshakes"), 0, "handshakes")
