"""Soft-RoCE NICs on one switch, each with a cable that a case can cut. For the guest only.

The switch is a router in a namespace of its own, because stock sends from each of its NICs to each of the peer's.
"""

import fcntl
import itertools
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import World, until
from hosts import OWN_NAMESPACE, configure, enter, new_namespace

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
SWITCH_MAC = "02:00:00:00:00:01"
# The kernel removes an earlier case's interfaces in its own time, so no name or subnet is used twice.
NUMBERS = itertools.count(1)


def set_option(interface: str, option: str, is_on: bool) -> None:
    Path(f"/proc/sys/net/ipv4/conf/{interface}/{option}").write_text(str(int(is_on)))


def rdma(*commands: str) -> None:
    subprocess.run(["rdma", "--batch", "-"], input="\n".join(commands), text=True, check=True)


@dataclass(frozen=True)
class Nic:
    """The device, its interface and its port on the switch all have one name."""

    name: str
    switch: int

    def carried(self) -> int:
        """The bytes that the kernel has seen cross the cable."""
        return sum(int(Path(f"/sys/class/net/{self.name}/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))

    def is_active(self) -> bool:
        return "ACTIVE" in Path(f"/sys/class/infiniband/{self.name}/ports/1/state").read_text()

    @contextmanager
    def _at_switch(self) -> Iterator[None]:
        with open(OWN_NAMESPACE) as home:
            enter(self.switch)
            try:
                yield
            finally:
                enter(home.fileno())

    def set_passing(self, is_passing: bool) -> None:
        """If not, every packet is dropped, and the port stays up."""
        set_option(self.name, "accept_local", is_passing)
        with self._at_switch():
            set_option(self.name, "forwarding", is_passing)

    def set_plugged(self, is_plugged: bool) -> None:
        """Without `ip`, because a transfer could end while that starts."""
        with self._at_switch(), socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", self.name.encode(), IFF_UP * is_plugged))
        until(lambda: self.is_active() == is_plugged)


def switched_nics(world: World, count: int) -> list[Nic]:
    assert os.path.ismount("/run/job"), "this changes the machine's network, so it runs only in tools/rdma-guest"
    switch = new_namespace(world)
    namespace, nics, here, there = f"/proc/{os.getpid()}/fd/{switch}", [], [], []
    for number in itertools.islice(NUMBERS, count):
        name, subnet = f"nic{number:03}", f"198.18.{number}"
        nics.append(Nic(name, switch))
        here += [
            f"link add {name} mtu 9000 type veth peer name {name} mtu 9000 address {SWITCH_MAC} netns {namespace}",
            f"link set {name} addrgenmode none",
            f"link set {name} up",
            f"addr add {subnet}.2/24 dev {name}",
            f"route add 198.18.0.0/16 via {subnet}.1 dev {name} metric {number}",
            # An answer to ARP comes so soon here that the kernel's RDMA code misses it, and waits a second.
            f"neigh add {subnet}.1 lladdr {SWITCH_MAC} dev {name}",
        ]
        there += [f"addr add {subnet}.1/24 dev {name}", f"link set {name} up"]
    with open(OWN_NAMESPACE) as home:
        configure(home.fileno(), *here)
    configure(switch, *there)
    rdma(*(f"link add {nic.name} type rxe netdev {nic.name}" for nic in nics))
    world.cleanup.callback(rdma, *(f"link del {nic.name}" for nic in nics))
    for nic in nics:
        nic.set_passing(True)
    gids = [Path(f"/sys/class/infiniband/{nic.name}/ports/1/gids/1") for nic in nics]
    until(lambda: all(nic.is_active() for nic in nics) and all("ffff" in gid.read_text() for gid in gids))
    return nics
