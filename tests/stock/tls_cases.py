"""What a relay between two engines can see and change."""

import random

from access_cases import key_file
from engines import Op
from harness import KIB, OPS, Buffer, Move, World, case, expect, expect_said, read_and_write, until
from hosts import hosts
from rdma_cases import start_weir
from relay import DIRECTIONS, Direction, Relay

SIZE = 256 * KIB
PAYLOAD = b"a user's secret prompt, 32 bytes"
TO_TARGET, TO_CALLER = DIRECTIONS


def relayed_pair(world: World, keyed: bool) -> tuple[Buffer, Buffer, Relay]:
    near, middle, far = hosts(world, 3)
    settings = {"WEIR_KEY_FILE": key_file(world)} if keyed else {"WEIR_ALLOW": middle.address}
    # One lane, so that offsets fall on the same bytes on every machine.
    local, remote = (place.weir(WEIR_LANES="1", **settings).buffer(SIZE) for place in (near, far))
    return local, remote, Relay(middle, remote.node.name)


def fill(move: Move, payload: bytes) -> Move:
    """The sink starts as zeros."""
    move.sent = move.wanted = move.source.bytes[:] = payload
    move.sink.bytes[:] = bytes(SIZE)
    return move


def even_move(op: Op, local: Buffer, remote: Buffer) -> Move:
    """No byte has its lowest bit set, so a flipped one differs from both the old and the new."""
    return fill(Move(op, local, remote), random.randbytes(SIZE).translate(bytes(byte & ~1 for byte in range(256))))


def wrong_bits(move: Move) -> int:
    actual, wanted = (int.from_bytes(data, "little") for data in (move.sink.bytes[:], move.wanted))
    return (actual & ~wanted).bit_count()


def transfer(move: Move, relay: Relay) -> int:
    return move.local.node.call("transfer", move.op, relay.name, move.requests())


@case("tcp", key=("key", "no key"))
def tls_hides_all_from_a_relay(world: World, key: str) -> None:
    local, remote, relay = relayed_pair(world, keyed=key == "key")
    notice = ("the notice's name", "the notice's text")
    for op in OPS:
        move = fill(Move(op, local, remote), (op.encode().ljust(5) + PAYLOAD[5:]) * (SIZE // len(PAYLOAD)))
        expect(local.node.call("transfer", op, relay.name, move.requests(), notice), 0, move.what)
        move.check()
        expect(remote.node.call("await_notices")[0], [notice], "the notices")
    expect(local.node.call("probe", relay.name), 0, "a probe")
    known = {
        "the read": b"read " + PAYLOAD[5:],
        "the write": b"write" + PAYLOAD[5:],
        "the caller's name": local.node.name.encode(),
        "the target's name": remote.node.name.encode(),
        "the region's address": remote.address.to_bytes(8, "little"),
        "the greeting": b"WEIRSTRM",
    } | {text: text.encode() for text in notice}
    carried = relay.carried()
    assert len(carried) > 2 * SIZE, "the bytes went round the relay"
    expect([what for what, text in known.items() if text in carried], [] if key == "key" else list(known), "seen")


def flip_under(move: Move, relay: Relay, direction: Direction, offset: int) -> int:
    """Gives the batch once it has lost its connection. Sending again would cover a wrong byte up, so that is held."""
    node, what = move.local.node, f"a flip at {offset} {direction}"
    relay.flip(direction, offset)
    batch = node.call("submit", move.op, relay.name, move.requests())
    until(lambda: relay.board.flipped_connection_ended or node.call("completed", batch, 0))
    expect(wrong_bits(move), 0, f"wrong bits after {what}")
    assert not node.call("completed", batch, 0), f"{what} went unnoticed"
    return batch


def connected_pair(world: World) -> tuple[Buffer, Buffer, Relay]:
    local, remote, relay = relayed_pair(world, keyed=True)
    expect(transfer(Move("write", local, remote), relay), 0, "the first transfer")
    return local, remote, relay


@case("tcp", op=OPS, direction=DIRECTIONS)
def tls_sends_again_what_a_relay_changed(world: World, op: Op, direction: Direction) -> None:
    local, remote, relay = connected_pair(world)
    # In a record's version, in a frame's head, and all through the payload. A longer length would wait for a timeout.
    has_payload = (op == "write") == (direction == TO_TARGET)
    for offset in (1, 5, 30, *((200, SIZE // 2, SIZE) if has_payload else ())):
        move = even_move(op, local, remote)
        batch = flip_under(move, relay, direction, offset)
        relay.release()
        expect(local.node.call("wait", batch), 0, f"{move.what} after a flip at {offset}")
        move.check()
    expect_said(remote.node if direction == TO_TARGET else local.node, "closing a connection: TLS failed")


@case("tcp", direction=DIRECTIONS)
def tls_dials_again_after_a_changed_handshake(world: World, direction: Direction) -> None:
    local, remote, relay = connected_pair(world)
    move = even_move("write", local, remote)
    batch = flip_under(move, relay, TO_TARGET, SIZE // 2)
    # In the random bytes of the next connection's hello.
    relay.flip(direction, 20)
    relay.release()
    until(lambda: relay.board.flipped_connection_ended)
    assert not local.node.call("completed", batch, 0), "the flip went unnoticed"
    relay.release()
    expect(local.node.call("wait", batch), 0, move.what)
    move.check()


@case("tcp")
def tls_is_what_catches_a_flip(world: World) -> None:
    local, remote, relay = relayed_pair(world, keyed=False)
    for op, direction in (("write", TO_TARGET), ("read", TO_CALLER)):
        move = even_move(op, local, remote)
        relay.flip(direction, SIZE // 2)
        expect(transfer(move, relay), 0, move.what)
        expect(wrong_bits(move), 1, "wrong bits without a key")
        relay.release()


@case("rdma")
def tls_leaves_payload_on_rdma_unless_all_is_encrypted(world: World) -> None:
    settings = {"WEIR_KEY_FILE": key_file(world), "WEIR_SAME_HOST": "off"}
    first, second = (start_weir(world, **settings).buffer(4 * KIB) for _ in range(2))
    read_and_write(first, second, "rdma")
    careful = start_weir(world, WEIR_ENCRYPT="all", **settings).buffer(4 * KIB)
    read_and_write(careful, first, "tcp")
    read_and_write(second, careful, "tcp")
    for counter in ("rdma.read_bytes", "rdma.write_bytes", "rdma.handshakes"):
        expect(careful.node.counter(counter), 0, counter)
