"""Keeping stock peers out."""

from harness import (
    ERR_UNREACHABLE,
    ERR_UNSUPPORTED,
    KIB,
    NEWEST,
    Move,
    World,
    both_ways,
    case,
    expect,
)
from store_cases import start_http


@case("tcp")
def fence_is_unsupported(world: World) -> None:
    weir, stock = world.weir(), world.stock(NEWEST)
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
    stock = world.stock(NEWEST, "127.0.0.1:1", store)
    stock.buffer(KIB)
    with stock.frozen(), other.frozen():
        expect(weir.call("fence", stock.name), ERR_UNSUPPORTED, "stock")
        expect(weir.call("fence", other.name), 0, "Weir")
    expect(weir.call("fence", "nobody"), ERR_UNREACHABLE, "a name that the store lacks")
