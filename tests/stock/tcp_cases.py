"""Stock peers over Mooncake's TCP protocol. Releases from 0.3.12 speak v2, and the others v1."""

import os
import re
import time
from collections.abc import Callable

from engines import Op
from harness import (
    CURRENT,
    ERR_CANCELLED,
    ERR_NOT_REGISTERED,
    ERR_PEER_LOST,
    ERR_REFUSED,
    ERR_STILL_RUNNING,
    ERR_TIMEOUT,
    ERR_UNREACHABLE,
    ERR_UNSUPPORTED,
    INITIATORS,
    KIB,
    MIB,
    OLDEST,
    OPS,
    PREVIOUS,
    RELEASES,
    TARGETS,
    Buffer,
    Move,
    World,
    allowing,
    both_ways,
    case,
    every_shape,
    expect,
    expect_said,
    notices_both_ways,
    probes_both_ways,
    scattered,
    until,
)

SMALL = 64 * KIB
# More than a connection's socket buffers hold, so a frozen peer leaves a request half done.
LARGE = 16 * MIB
# This many LARGE requests last for far longer than a case takes to cut into them.
ENDLESS = 4096
# Time for bytes that must not move to do so.
SETTLE_SECONDS = 0.1
POISON = b"poison!!"


def pair(world: World, release: str, size: int) -> tuple[Buffer, Buffer]:
    return world.weir().buffer(size), world.stock(release).buffer(size)


@case("tcp", release=RELEASES)
def weir_to_stock(world: World, release: str) -> None:
    every_shape(*pair(world, release, 7 * MIB))


@case("tcp", release=RELEASES)
def stock_to_weir(world: World, release: str) -> None:
    every_shape(*reversed(pair(world, release, 7 * MIB)))


@case("tcp", release=[CURRENT])
def nothing_counts_as_verified(world: World, release: str) -> None:
    mine, theirs = world.weir(WEIR_VERIFY="1").buffer(SMALL), world.stock(release).buffer(SMALL)
    for op in OPS:
        Move(op, mine, theirs).run()
    counts = [mine.node.counter(f"descriptors.{name}") for name in ("verified", "unverified")]
    expect(counts, [0, 2], "the verified and the unverified descriptors")
    expect(mine.node.output().count("are not verified"), 1, "the number of warnings")


@case("tcp", release=RELEASES)
def notices(world: World, release: str) -> None:
    notices_both_ways(*pair(world, release, SMALL))


@case("tcp", release=TARGETS)
def notice_follows_the_bytes(world: World, release: str) -> None:
    mine, theirs = pair(world, release, 4 * MIB)
    for turn in range(10):
        move, notice = Move("write", mine, theirs, scattered(64, SMALL, SMALL)), ("weir", str(turn))
        theirs.node.begin("await_notices", theirs.address, theirs.size)
        move.run(notice)
        arrived, held = theirs.node.finish()
        expect(arrived, [notice], "stock's notices")
        assert held == move.wanted, "the notice overtook the bytes"


@case("tcp", release=[CURRENT], version=["v2"])
@case("tcp", release=TARGETS, version=["v1"])
def write_waits_for_the_target(world: World, release: str, version: str) -> None:
    weir = world.weir(**({"MC_TCP_PROTO": "1"} if version == "v1" else {}))
    mine, theirs = weir.buffer(KIB), world.stock(release).buffer(KIB)
    Move("write", mine, theirs).run()
    move = Move("write", mine, theirs)
    with theirs.node.frozen():
        batch = weir.call("submit", *move.arguments())
        expect(weir.call("wait", batch, 200), ERR_STILL_RUNNING, "a write that only a socket has taken")
    expect(weir.call("wait", batch), 0, move.what)
    move.check()


@case("tcp", side=("weir", "stock"))
def v1_by_setting(world: World, side: str) -> None:
    settings = {"weir": {}, "stock": {}} | {side: {"MC_TCP_PROTO": "1"}}
    mine = world.weir(**settings["weir"]).buffer(3 * MIB)
    theirs = world.stock(CURRENT, **settings["stock"]).buffer(3 * MIB)
    every_shape(mine, theirs)
    every_shape(theirs, mine)


@case("tcp")
def probe(world: World) -> None:
    probes_both_ways(world.weir(), world.stock(CURRENT))


@case("tcp")
def shm_only_peer_is_explained(world: World) -> None:
    mine, theirs = world.weir().buffer(SMALL), world.stock(CURRENT, MC_FORCE_SHM="1").buffer(SMALL)
    for op in OPS:
        expect(mine.node.call("transfer", *Move(op, mine, theirs).arguments()), ERR_UNSUPPORTED, op)
    expect_said(mine.node, 'speaks only "shm"', "without MC_FORCE_SHM")
    mine.node.call("notify", theirs.node.name, ("weir", "still"))
    expect(theirs.node.call("notices"), [("weir", "still")], "stock's notices")


@case("tcp", release=TARGETS)
def adjacent_buffers(world: World, release: str) -> None:
    mine, theirs = world.weir().unregistered(2 * SMALL), world.stock(release).unregistered(2 * SMALL)
    for buffer in (mine, theirs):
        for offset in (0, SMALL):
            buffer.node.call("register", buffer.address + offset, SMALL)
    for op in OPS:
        Move(op, mine, theirs, [(0, SMALL - 1001, 3000)]).run()
        Move(op, theirs, mine, [(0, SMALL - 1001, 3000)]).run()
    both_ways(mine, theirs)


@case("tcp", release=TARGETS)
def bad_range_is_never_sent(world: World, release: str) -> None:
    # Only the middle third is registered. A target that checks nothing would serve the rest too.
    weir, theirs = world.weir(), world.stock(release).unregistered(3 * SMALL)
    mine, start = weir.buffer(SMALL), theirs.address + SMALL
    theirs.node.call("register", start, SMALL)
    bad = [theirs.address, start - 1, start + SMALL - KIB + 1, start + SMALL, 4096]
    for op in OPS:
        move = Move(op, mine, theirs, [(i * KIB, SMALL + i * KIB, KIB) for i in range(len(bad))])
        wrong = [(mine.address + SMALL - KIB, address, KIB) for address in bad]
        requests = [request for both in zip(wrong, move.requests(), strict=True) for request in both]
        batch = weir.call("submit", op, theirs.node.name, requests)
        expect(weir.call("wait", batch), ERR_REFUSED, move.what)
        expect([weir.call("completed", batch, i) for i in range(len(requests))], [False, True] * len(bad), "tasks")
        move.check()


@case("tcp", release=INITIATORS)
def region_registered_later(world: World, release: str) -> None:
    mine, theirs = pair(world, release, SMALL)
    both_ways(mine, theirs)
    both_ways(mine.node.buffer(SMALL), theirs.node.buffer(SMALL))


@case("tcp", release=TARGETS)
def region_unregistered_later(world: World, release: str) -> None:
    mine, theirs = pair(world, release, SMALL)
    both_ways(mine, theirs)
    theirs.node.call("unregister", theirs.address)
    # The current release refuses by itself. The others would take the bytes, so Weir must be told.
    if release != CURRENT:
        mine.node.call("sync")
    mine.scramble()
    before, move = theirs.bytes[:], Move("write", mine, theirs)
    batch = mine.node.call("submit", *move.arguments(1000))
    expect(mine.node.call("wait", batch), ERR_REFUSED, move.what)
    theirs.expect(before, "after stock unregistered it")
    both_ways(mine, theirs.node.buffer(SMALL))


@case("tcp", release=INITIATORS)
def weir_refuses_bad_ranges(world: World, release: str) -> None:
    # With its pool on, the current release fails requests unsent for a second after every fourth refusal.
    weir, stock = world.weir(), world.stock(release, MC_TCP_ENABLE_CONNECTION_POOL="0")
    mine, private, theirs = weir.unregistered(3 * SMALL), weir.buffer(SMALL, accessible=False), stock.buffer(SMALL)
    start = mine.address + SMALL
    weir.call("register", start, SMALL)
    before = {buffer: buffer.bytes[:] for buffer in (mine, private, theirs)}
    for address in (private.address, mine.address, start - 1, start + 1, start + SMALL, 4096, 2**64 - 8):
        for op in OPS:
            result = stock.call("transfer", op, weir.name, [(theirs.address, address, SMALL)])
            if op == "read" or stock.confirms_writes():
                assert result != 0, f"stock's {op} at {address:#x} succeeded"
    time.sleep(SETTLE_SECONDS)
    for buffer, held in before.items():
        buffer.expect(held, "after refused requests")
    expect(weir.counter("mooncake_tcp.served_bytes"), 0, "bytes served")
    for op in OPS:
        Move(op, theirs, mine, [(0, SMALL, SMALL)]).run()


def unregister_under(move: Move, mine: Buffer, stock_is: str, await_end: Callable[[], None]) -> None:
    """Gives `mine`'s address to other memory in mid-transfer. Nothing may read or write that."""
    theirs = move.remote if move.local is mine else move.local
    successor, poison = Buffer(mine.node, mine.size), POISON * (mine.size // len(POISON))
    successor.bytes[:] = poison
    until(move.has_begun)
    if stock_is == "frozen":
        with theirs.node.frozen():
            mine.node.call("unregister_and_reuse", mine.address, successor.path, mine.size)
    else:
        mine.node.call("unregister_and_reuse", mine.address, successor.path, mine.size)
    await_end()
    time.sleep(SETTLE_SECONDS)
    successor.expect(poison, "after unregistering")
    assert theirs.bytes.find(POISON) < 0, "memory was read after it was unregistered"


@case("tcp", release=INITIATORS, op=OPS, stock_is=("running", "frozen"))
def unregister_as_target(world: World, release: str, op: Op, stock_is: str) -> None:
    mine, theirs = pair(world, release, LARGE)
    move = Move(op, theirs, mine)
    theirs.node.begin("transfer_until_it_fails", *move.arguments())
    unregister_under(move, mine, stock_is, theirs.node.finish)
    both_ways(theirs.node.buffer(SMALL), mine.node.buffer(SMALL))


def cut_into_one_of_two(world: World, release: str, op: Op, cut: Callable[[Move, int], None]) -> None:
    """Weir has two batches for one peer. `cut` ends the first, and the second must not notice."""
    mine, theirs = pair(world, release, LARGE)
    weir = mine.node
    doomed = Move(op, mine, theirs)
    others = [Move(kind, weir.buffer(MIB), theirs.node.buffer(MIB), scattered(16, SMALL, SMALL)) for kind in OPS]
    batch = weir.call("submit", *doomed.arguments(ENDLESS))
    until(doomed.has_begun)
    other_batches = [weir.call("submit", *other.arguments(50)) for other in others]
    cut(doomed, batch)
    for other, other_batch in zip(others, other_batches, strict=True):
        expect(weir.call("wait", other_batch), 0, other.what)
        other.check()


@case("tcp", release=TARGETS, op=OPS, stock_is=("running", "frozen"))
def unregister_as_initiator(world: World, release: str, op: Op, stock_is: str) -> None:
    def cut(move: Move, batch: int) -> None:
        def await_end() -> None:
            expect(move.local.node.call("wait", batch), ERR_NOT_REGISTERED, move.what)

        unregister_under(move, move.local, stock_is, await_end)

    cut_into_one_of_two(world, release, op, cut)


@case("tcp", release=TARGETS, op=OPS)
def cancel(world: World, release: str, op: Op) -> None:
    def cut(move: Move, batch: int) -> None:
        weir, poison = move.local.node, POISON * (LARGE // len(POISON))
        with move.remote.node.frozen():
            weir.call("cancel", batch)
            expect(weir.call("wait", batch, 0), ERR_CANCELLED, move.what)
            move.local.bytes[:] = poison
        time.sleep(SETTLE_SECONDS)
        move.local.expect(poison, "after cancelling")
        assert move.remote.bytes.find(POISON) < 0, "memory was read after the cancel"

    cut_into_one_of_two(world, release, op, cut)


def start_endless(world: World, release: str) -> tuple[Buffer, Buffer, list[int]]:
    weir, stock = world.weir(MC_TRANSFER_TIMEOUT="2"), world.stock(release)
    moves = [Move(op, weir.buffer(LARGE), stock.buffer(LARGE)) for op in OPS]
    batches = [weir.call("submit", *move.arguments(ENDLESS)) for move in moves]
    until(lambda: all(move.has_begun() for move in moves))
    return weir.buffer(SMALL), stock.buffer(SMALL), batches


@case("tcp", release=TARGETS)
def killed_stock(world: World, release: str) -> None:
    mine, theirs, batches = start_endless(world, release)
    theirs.node.kill()
    for batch in batches:
        code = mine.node.call("wait", batch)
        assert code in (ERR_PEER_LOST, ERR_UNREACHABLE, ERR_TIMEOUT), f"a batch to a dead peer gave {code}"
    both_ways(mine, world.stock(release).buffer(SMALL))


@case("tcp", release=TARGETS)
def frozen_stock(world: World, release: str) -> None:
    mine, theirs, batches = start_endless(world, release)
    healthy = world.stock(release).buffer(SMALL)
    with theirs.node.frozen():
        # Not `run`, as the counters may still rise for what the frozen peer had sent.
        move = Move("write", mine, healthy)
        expect(mine.node.call("transfer", *move.arguments()), 0, move.what)
        move.check()
        for batch in batches:
            expect(mine.node.call("wait", batch), ERR_TIMEOUT, "a batch to a frozen peer")
        expect(mine.node.counter("slices.replayed"), 0, "slices kept for a second deadline")
    both_ways(mine, theirs)


@case("tcp", release=(*INITIATORS, PREVIOUS))
def weir_restarts(world: World, release: str) -> None:
    mine, theirs = pair(world, release, SMALL)
    both_ways(theirs, mine)
    mine.node.kill()
    again = world.weir(mine.node.name, **allowing(release)).buffer(SMALL)
    expect(again.node.name, mine.node.name, "the name after a restart")
    if release == PREVIOUS:
        # It fails a request on each of up to four kept connections, and one more if that was all of them.
        for _ in range(5):
            theirs.node.call("transfer", *Move("read", theirs, again).arguments())
    both_ways(theirs, again)


@case("tcp")
def ipv6(world: World) -> None:
    settings = {"MC_USE_IPV6": "1", "MC_TCP_BIND_ADDRESS": "::1"}
    mine = world.weir("[::1]:0", **settings).buffer(SMALL)
    notices_both_ways(mine, world.stock(CURRENT, "[::1]:0", **settings).buffer(SMALL))


@case("tcp", release=TARGETS)
def huge_batch(world: World, release: str) -> None:
    # The oldest release takes a connection for each request, and each lingers in TIME_WAIT.
    count = 5_000 if release == OLDEST else 200_000
    mine, theirs = pair(world, release, count * 128)
    for op in OPS:
        Move(op, mine, theirs, scattered(count, 100, 128)).run()


@case("tcp", release=[PREVIOUS])
def stock_to_stock_fails_a_large_batch(world: World, release: str) -> None:
    local, remote = (world.stock(release).buffer(500 * SMALL) for _ in range(2))
    move = Move("read", local, remote, scattered(500, SMALL, SMALL))
    expect(local.node.call("transfer", *move.arguments()), 0, "500 requests")
    move.check()
    expect(local.node.call("transfer", *move.arguments(16)), -1, "8,000 requests")


@case("tcp", release=INITIATORS, op=OPS)
def transfer_engine_bench(world: World, release: str, op: Op) -> None:
    threads, batch_size, block = 2, 16, SMALL
    size = threads * batch_size * block
    weir = world.weir()
    # The program expects a buffer for each NUMA node, and each thread uses every other block of one.
    buffers = [weir.buffer(size) for _ in range(threads)]
    before = [buffer.bytes[:] for buffer in buffers]
    bench = world.program(
        os.path.join(world.wheels[release], "mooncake/transfer_engine_bench"),
        "--mode=initiator",
        "--protocol=tcp",
        "--metadata_server=P2PHANDSHAKE",
        "--local_server_name=127.0.0.1:0",
        f"--segment_id={weir.name}",
        f"--operation={op}",
        f"--threads={threads}",
        f"--batch_size={batch_size}",
        f"--block_size={block}",
        f"--buffer_size={size}",
        "--duration=1",
        # Only a CUDA build has this option.
        *(["--use_vram=false"] if release == CURRENT else []),
    )
    until(lambda: not bench.is_running())
    expect(bench.status, 0, "the program's status")
    moved = int(re.findall(r"batch count (\d+)", bench.output())[0]) * batch_size * block
    assert moved > 0
    until(lambda: weir.counter("mooncake_tcp.served_bytes") >= moved)
    expect(weir.counter("mooncake_tcp.served_bytes"), moved, "bytes served")
    # It does not say what it wrote, so only the number of changed blocks can be checked.
    changed = sum(
        buffer.bytes[start : start + block] != held[start : start + block]
        for buffer, held in zip(buffers, before, strict=True)
        for start in range(0, size, block)
    )
    expect(changed, threads * batch_size if op == "write" else 0, "changed blocks")
