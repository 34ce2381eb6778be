"""Whom an engine admits, with callers on other hosts and of other users."""

import json
import random
import subprocess
from pathlib import Path

from access_cases import key_file
from descriptor_cases import DESCRIPTOR, HANDSHAKE, ask, frame
from harness import (
    CURRENT,
    ERR_UNREACHABLE,
    KIB,
    OLDEST,
    OPS,
    Buffer,
    Move,
    Node,
    World,
    case,
    expect,
    expect_said,
    notices_both_ways,
    read_and_write,
    until,
)
from hosts import NOBODY, ROOT, Network, Place, hosts, split
from rdma_cases import start_weir
from relay import Relay
from store_cases import start_http
from ways_in import LENGTH, WITH_METRICS, WRITE, Ways, connect, data_request, describe, exchange

FAMILIES = ("ipv4", "ipv6")
STRANGERS = ("host", "user")
EXPORT = "export WEIR_ALLOW="
FIN_WAIT2 = "05"


def home_and_stranger(world: World, stranger: str, family: str = "ipv4") -> tuple[Place, Place]:
    home, *away = hosts(world, 2 if stranger == "host" else 1, family)
    return home, away[0] if away else home.as_user(NOBODY)


def start_target(home: Place, **settings: str) -> Ways:
    return Ways.found_by(home, home.weir(**WITH_METRICS, **settings).buffer(KIB))


def export_line(node: Node, caller: Place) -> str:
    """The command at the end of the one line that a node has printed about a refusal."""
    until(lambda: EXPORT in node.output())
    lines = [line for line in node.output().splitlines() if EXPORT in line]
    expect(len(lines), 1, f"{node.title}'s lines about the refusal")
    assert f"the caller at {caller.address} " in lines[0], lines[0]
    return lines[0][lines[0].index(EXPORT) :]


@case("tcp", stranger=STRANGERS, family=FAMILIES)
def admission_shuts_every_way(world: World, stranger: str, family: str) -> None:
    home, away = home_and_stranger(world, stranger, family)
    ways = start_target(home)
    ways.expect_shut(away)
    ways.expect_open(home)


@case("tcp")
def admission_sees_ipv4_callers_on_an_ipv6_socket(world: World) -> None:
    home, listed, away = hosts(world, 3)
    ways = start_target(home, WEIR_BIND="::", WEIR_ALLOW=listed.address)
    for stranger in (away, home.as_user(NOBODY)):
        ways.expect_shut(stranger)
    for caller in (home, listed):
        ways.expect_open(caller)


@case("tcp")
def admission_makes_no_exception_for_root(world: World) -> None:
    home = hosts(world, 1)[0].at("127.0.0.1").as_user(NOBODY)
    ways = start_target(home)
    # A caller may take any of its host's addresses.
    for address in ("127.0.0.1", "127.0.0.9", "198.51.100.1"):
        for user in (ROOT, NOBODY - 1):
            ways.expect_shut(home.at(address).as_user(user))
        ways.expect_open(home.at(address))
    read_and_write(home.weir().buffer(KIB), ways.target, "shm")


@case("tcp", stranger=STRANGERS, family=FAMILIES, allowed=("nothing", "another"))
def admission_prints_a_line_that_admits(world: World, stranger: str, family: str, allowed: str) -> None:
    home, away = home_and_stranger(world, stranger, family)
    settings = {"WEIR_ALLOW": "203.0.113.0/24, fd00::/8"} if allowed == "another" else {}
    # A caller that went on trying would outlast the case.
    target, caller = home.weir(**settings), away.weir(MC_TRANSFER_TIMEOUT="600")
    expect(caller.call("can_open", target.name), False, "opening")
    line = export_line(target, away)
    expect(export_line(caller, away), line, "the caller's line")
    expect(caller.call("probe", target.name), ERR_UNREACHABLE, "a probe")

    script = f"{line}\nprintenv WEIR_ALLOW"
    value = subprocess.check_output(["sh", "-c", script], env=settings | {"PATH": "/usr/bin:/bin"}, text=True).strip()
    assert settings.get("WEIR_ALLOW", "") in value, f"{value} has lost what was allowed"
    target.kill()
    again = home.weir(split(target.name)[1], WEIR_ALLOW=value)
    read_and_write(caller.buffer(KIB), again.buffer(KIB), "tcp" if stranger == "host" else "shm")


@case("tcp", stranger=STRANGERS, family=["ipv4"], version=("1", "2"))
@case("tcp", stranger=["host"], family=["ipv6"], version=["2"])
def admission_refuses_stock(world: World, stranger: str, family: str, version: str) -> None:
    home, away = home_and_stranger(world, stranger, family)
    mine, theirs = home.weir().buffer(KIB), away.stock(CURRENT, MC_TCP_PROTO=version).buffer(KIB)
    weir, stock, before = mine.node, theirs.node, (mine.bytes[:], theirs.bytes[:])
    expect(stock.call("can_open", weir.name), False, "opening")
    expect(export_line(stock, away), export_line(weir, away), "stock's line")

    assert stock.call("probe", weir.name) != 0, "stock took a refusal for an answer"

    # With the descriptor, which a metadata store would give it too, stock goes straight to the data port.
    name = Relay(home, weir.name).name
    for op in OPS:
        refusals = weir.counter("access.refusals")
        result = stock.call("transfer", op, name, [(theirs.address, mine.address, KIB)])
        assert result != 0 or (op == "write" and not stock.confirms_writes()), f"stock could {op}"
        until(lambda count=refusals: weir.counter("access.refusals") > count)
    expect((mine.bytes[:], theirs.bytes[:]) == before, True, "the memory is untouched")


@case("tcp")
def admission_shuts_shared_memory(world: World) -> None:
    home, away = home_and_stranger(world, "user")
    target = home.weir().buffer(KIB)
    # The engine's own user runs the relay, so TCP is open through it, and only shared memory can refuse.
    name = Relay(home, target.node.name).name
    for place, link in ((away, "tcp"), (home, "shm")):
        move = Move("read", place.weir().buffer(KIB), target)
        expect(move.local.node.call("transfer", "read", name, move.requests()), 0, move.what)
        expect(move.local.node.counter(f"{link}.read_bytes"), KIB, f"user {place.user}'s bytes over {link}")
    export_line(target.node, away.at("127.0.0.1"))


def write_and_hang_up(source: str, address: str, port: int, request: bytes) -> None:
    with connect(source, address, port) as connection:
        connection.sendall(request)


def await_forgotten_caller(port: int) -> None:
    """Until the engine's side has acknowledged the hang-up, a kernel may still know the user."""

    def is_forgotten(row: list[str]) -> bool:
        return row[2].endswith(f":{port:04X}") and (row[3], row[7], row[9]) == (FIN_WAIT2, "0", "0")

    until(lambda: any(is_forgotten(row.split()) for row in Path("/proc/net/tcp").read_text().splitlines()))


@case("tcp")
def admission_refuses_a_writer_that_has_hung_up(world: World) -> None:
    home, listed = hosts(world, 2)
    away, ways = home.as_user(NOBODY), start_target(home, WEIR_ALLOW=listed.address)
    mine, weir, before = ways.target, ways.node, ways.target.bytes[:]
    # None of these is an old stock engine of the own user.
    old = {"protocol": "tcp", "tcp_data_port": 1}
    for caller, introduction in ((away, old), (listed, old), (home, old | {"tcp_proto_version": 2})):
        describe(caller, weir.name, introduction)
    refusals, request = weir.counter("access.refusals"), data_request(WRITE, mine.address, random.randbytes(LENGTH))
    with weir.frozen():
        away.run(write_and_hang_up, away.address, ways.address, ways.data_port, request)
        home.run(await_forgotten_caller, ways.data_port)
    until(lambda: weir.counter("access.refusals") > refusals or mine.bytes[:] != before)
    mine.expect(before, "after the write")
    until(lambda: "hung up before its user could be told" in weir.output())


def expect_hasty_write_lands(home: Place, theirs: Buffer, mine: Buffer) -> None:
    """Stock reports such a write as done, so it would never learn of a refusal."""
    weir, move = mine.node, Move("write", theirs, mine)
    port = describe(home, weir.call("endpoint"))["tcp_data_port"]
    with weir.frozen():
        expect(theirs.node.call("transfer", *move.arguments()), 0, move.what)
        home.run(await_forgotten_caller, port)
    until(lambda: move.has_begun() or weir.counter("access.refusals"))
    expect(weir.counter("access.refusals"), 0, "refusals of the own user")
    move.check()


@case("tcp")
def admission_takes_hasty_writes_of_old_stock(world: World) -> None:
    [home] = hosts(world, 1)
    ways, theirs = start_target(home), home.stock(OLDEST).buffer(KIB)
    assert theirs.node.call("can_open", ways.node.name)
    expect_hasty_write_lands(home, theirs, ways.target)
    until(lambda: "any user of this host" in ways.node.output())
    ways.expect_shut(home.as_user(NOBODY))


@case("tcp")
def admission_takes_hasty_writes_with_a_store_from_a_listed_host(world: World) -> None:
    """With a store, old stock never introduces itself to the engine."""
    store = start_http(world)
    mine = world.weir("127.0.0.1:1", store, WEIR_ALLOW="127.0.0.1").buffer(KIB)
    expect_hasty_write_lands(Place(world), world.stock(OLDEST, "127.0.0.1:2", store).buffer(KIB), mine)


@case("tcp", family=FAMILIES)
def admission_follows_a_dial(world: World, family: str) -> None:
    home, dialled, neighbour = hosts(world, 3, family)
    # The list limits neither whom it dials nor who may call back.
    ways, peer = start_target(home, WEIR_ALLOW="203.0.113.1"), dialled.weir(WEIR_ALLOW=home.address).buffer(KIB)
    ways.expect_shut(dialled)
    read_and_write(ways.target, peer, "tcp")
    read_and_write(peer, ways.target, "tcp")
    ways.expect_open(dialled)
    ways.expect_shut(neighbour)


@case("tcp")
def admission_follows_a_dial_to_stock(world: World) -> None:
    home, dialled, neighbour = hosts(world, 3)
    ways = start_target(home)
    notices_both_ways(ways.target, dialled.stock(CURRENT).buffer(KIB))
    ways.expect_shut(neighbour)


@case("tcp")
def admission_follows_no_dial_within_the_host(world: World) -> None:
    home = Network(world).host("198.51.100.1/24", "203.0.113.1/24")
    ways = start_target(home)
    for address in ("198.51.100.1", "203.0.113.1", "127.0.0.1"):
        other = home.at(address).as_user(NOBODY)
        read_and_write(ways.target, other.weir(WEIR_ALLOW="all").buffer(KIB), "shm")
        ways.expect_shut(other)


# For each word and family: the engine's addresses, callers that it admits, and callers that it does not.
WORDS = {
    ("subnet", "ipv4"): (
        "198.51.100.70/26 203.0.113.1/24",
        "198.51.100.65 198.51.100.126",
        "198.51.100.62 198.51.100.129 203.0.113.2 10.0.0.1",
    ),
    ("subnet", "ipv6"): (
        "2001:db8:0:2::1/64 2001:db8:1::1/64",
        "2001:db8:0:2::2 2001:db8:0:2:ffff::1",
        "2001:db8:0:3::1 2001:db8:1::2 fd00::1 fe80::7",
    ),
    ("private", "ipv4"): (
        "198.51.100.1/24",
        "10.0.0.1 10.255.255.254 172.16.0.1 172.31.255.254 192.168.0.1 192.168.255.254 169.254.7.7",
        "198.51.100.2 11.0.0.1 172.15.255.254 172.32.0.1 192.169.0.1 100.64.0.1",
    ),
    ("private", "ipv6"): ("2001:db8::1/64", "fc00::1 fdff::1 fe80::7", "2001:db8::2 fbff::1 fe00::1"),
    ("all", "ipv4"): ("198.51.100.1/24", "198.51.100.2 203.0.113.2 10.0.0.1 100.64.0.1", ""),
    ("all", "ipv6"): ("2001:db8::1/64", "2001:db8::2 2001:db8:1::2 fd00::1 fe80::7", ""),
}


@case("tcp", word=("subnet", "private", "all"), family=FAMILIES)
def admission_by_word(world: World, word: str, family: str) -> None:
    own, inside, outside = map(str.split, WORDS[word, family])
    network = Network(world)
    home, away = network.host(*own), network.host(*inside, *outside)
    ways = start_target(home, WEIR_ALLOW=word)
    for address in inside:
        ways.expect_open(away.at(address))
    for address in outside:
        ways.expect_shut(away.at(address))
    ways.expect_open(home)
    local = home.as_user(NOBODY).at("::1" if family == "ipv6" else "127.0.0.1")
    (ways.expect_open if word == "all" else ways.expect_shut)(local)


def expect_turned_away(caller: Node, target: Buffer, why: str) -> None:
    expect(caller.call("can_open", target.node.name), False, "opening")
    expect_said(caller, why)
    until(lambda: why in target.node.output())


@case("tcp")
def admission_by_key(world: World) -> None:
    (home, away), key = hosts(world, 2), key_file(world)
    Path(key).chmod(0o644)
    # With a key, the data port's number is told to no plain socket. A range of two ports leaves no choice.
    ports = {"MC_MIN_PRC_PORT": "21000", "MC_MAX_PRC_PORT": "21001"}
    ways = Ways(home.weir(21000, WEIR_KEY_FILE=key, **WITH_METRICS, **ports).buffer(KIB), 21001)
    for holder, link in ((away, "tcp"), (home.as_user(NOBODY), "shm")):
        read_and_write(holder.weir(WEIR_KEY_FILE=key).buffer(KIB), ways.target, link)
        expect(ways.served(holder), [], f"open without the key to user {holder.user} at {holder.address}")
    expect(ways.served(home), ["metrics"], "open without the key to the own user")
    expect_turned_away(away.weir(), ways.target, "the caller proved no key")


@case("tcp")
def admission_by_key_and_address(world: World) -> None:
    (home, listed, away), key = hosts(world, 3), key_file(world)
    Path(key).chmod(0o644)
    target = home.weir(WEIR_KEY_FILE=key, WEIR_ALLOW=listed.address).buffer(KIB)
    for holder, link in ((listed, "tcp"), (home, "shm")):
        read_and_write(holder.weir(WEIR_KEY_FILE=key).buffer(KIB), target, link)
    expect_turned_away(listed.weir(), target, "the caller proved no key")
    for stranger in (away, home.as_user(NOBODY)):
        expect_turned_away(stranger.weir(WEIR_KEY_FILE=key), target, f'{EXPORT}"{stranger.address},$WEIR_ALLOW"')


@case("rdma")
def admission_by_the_subnet_of_a_nic(world: World) -> None:
    # The engines advertise loopback, so only their NIC is in this caller's subnet.
    caller = Place(world, "192.0.2.1", user=NOBODY)
    closed, opened = start_weir(world), start_weir(world, WEIR_ALLOW="subnet")
    gid = json.loads(ask(closed, DESCRIPTOR, {}))["devices"][0]["gid"]
    for weir, handshakes in ((closed, 0), (opened, 1)):
        paths = {"local_nic_path": "127.0.0.1:1@rxe0", "peer_nic_path": f"{weir.name}@rxe1"}
        request = frame(HANDSHAKE, paths | {"qp_num": [9], "local_gid": gid})
        reply = caller.run(exchange, caller.address, *split(weir.name), request)
        expect(weir.counter("rdma.handshakes"), handshakes, f"handshakes after {reply!r}")
    export_line(closed, caller)
    without_nic = world.weir(WEIR_ALLOW="subnet")
    assert "weir_refusal" in describe(caller, without_nic.name), "the subnet of a NIC that is not in use is open"
