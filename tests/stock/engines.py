"""What runs inside a node's process: one engine, Weir or stock, behind the same few methods."""

import ctypes
import importlib
import mmap
import os
import resource
import socket
import sys
import time
from ctypes import c_char_p, c_int, c_int32, c_long, c_size_t, c_uint64, c_void_p
from types import ModuleType
from typing import Literal

Op = Literal["read", "write"]
# A local address, a remote address and a length.
Request = tuple[int, int, int]
Notice = tuple[str, str]

OPCODES = {"read": 0, "write": 1}
COMPLETED = 4
MAP_FIXED = 0x10
CAPABILITY_VERSION_3, CAP_IPC_LOCK = 0x20080522, 14

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = c_long
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]


def heed_memlock() -> None:
    """Gives up CAP_IPC_LOCK. Verbs refuses a thread whose credentials have changed since it opened the device."""
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << CAP_IPC_LOCK)
    assert libc.capset(header, sets) == 0


class Engine:
    name: str

    def notices(self) -> list[Notice]:
        raise NotImplementedError

    def register(self, address: int, size: int) -> None:
        raise NotImplementedError

    def register_each(self, addresses: range) -> None:
        """A region at each address, up to the next."""
        for address in addresses:
            self.register(address, addresses.step)

    def map(self, path: str, size: int, over: int | None = None) -> int:
        """Maps a file. Doing so `over` an address unmaps what was there, and reuses the address."""
        with open(path, "r+b") as file:
            flags = mmap.MAP_SHARED | (MAP_FIXED if over else 0)
            address = libc.mmap(over, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0)
        assert address != -1, os.strerror(ctypes.get_errno())
        return address

    def map_passed(self, channel: int, size: int) -> int:
        """Maps the file that comes next on a Unix socket. Another user could not open it by its path."""
        with socket.socket(fileno=os.dup(channel)) as receiver:
            [descriptor] = socket.recv_fds(receiver, 1, 1)[1]
        with open(descriptor, "rb"):
            return self.map(f"/proc/self/fd/{descriptor}", size)

    def await_notices(self, address: int = 0, size: int = 0) -> tuple[list[Notice], bytes]:
        """Gives the next notices, and what a range held when they came."""
        while not (notices := self.notices()):
            time.sleep(0.0002)
        return notices, ctypes.string_at(address, size)


def load_stock(wheel: str) -> ModuleType:
    sys.path.insert(0, wheel)
    return importlib.import_module("mooncake.engine")


class Stock(Engine):
    def __init__(self, wheel: str, store: str, name: str, nics: str) -> None:
        self.module = load_stock(wheel)
        self.engine = self.module.TransferEngine()
        assert self.engine.initialize(name, store, "rdma" if nics else "tcp", nics) == 0, "stock did not start"
        host = name.rpartition(":")[0]
        self.name = f"{host}:{self.engine.get_rpc_port()}" if store == "P2PHANDSHAKE" else name

    def register(self, address: int, size: int) -> None:
        assert self.engine.register_memory(address, size) == 0

    def register_each(self, addresses: range) -> None:
        # One by one, each would copy the whole descriptor.
        assert self.engine.batch_register_memory(list(addresses), [addresses.step] * len(addresses)) == 0

    def unregister(self, address: int) -> None:
        assert self.engine.unregister_memory(address) == 0

    def transfer(self, op: Op, peer: str, requests: list[Request], notice: Notice | None = None) -> int:
        opcode = self.module.TransferOpcode.Read if op == "read" else self.module.TransferOpcode.Write
        local, remote, lengths = map(list, zip(*requests, strict=True))
        notify = notice and self.module.TransferNotify(*notice)
        return self.engine.batch_transfer_sync(peer, local, remote, lengths, opcode, notify)

    def transfer_until_it_fails(self, op: Op, peer: str, requests: list[Request]) -> None:
        while self.transfer(op, peer, requests) == 0:
            pass

    def can_open(self, peer: str) -> bool:
        """The peer must have a buffer."""
        return self.engine.get_first_buffer_address(peer) != 0

    def probe(self, peer: str) -> int:
        return self.engine.send_probe(peer)

    def notices(self) -> list[Notice]:
        return [(notice.name, notice.msg) for notice in self.engine.get_notifies()]


class TransferRequest(ctypes.Structure):
    _fields_ = (
        ("opcode", c_int),
        ("source", c_void_p),
        ("target_id", c_int32),
        ("target_offset", c_uint64),
        ("length", c_uint64),
    )


class TransferStatus(ctypes.Structure):
    _fields_ = (("status", c_int), ("transferred_bytes", c_uint64))


class NotifyMsg(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("msg", c_char_p))


SIGNATURES = {
    "createTransferEngine": (c_void_p, c_char_p, c_char_p, c_char_p, c_uint64, c_int),
    "destroyTransferEngine": (None, c_void_p),
    "installTransport": (c_void_p, c_void_p, c_char_p, c_void_p),
    "getLocalIpAndPort": (c_int, c_void_p, c_char_p, c_size_t),
    "openSegment": (c_int32, c_void_p, c_char_p),
    "registerLocalMemory": (c_int, c_void_p, c_void_p, c_size_t, c_char_p, c_int),
    "unregisterLocalMemory": (c_int, c_void_p, c_void_p),
    "allocateBatchID": (c_uint64, c_void_p, c_size_t),
    "submitTransfer": (c_int, c_void_p, c_uint64, c_void_p, c_size_t),
    "submitTransferWithNotify": (c_int, c_void_p, c_uint64, c_void_p, c_size_t, NotifyMsg),
    "getTransferStatus": (c_int, c_void_p, c_uint64, c_size_t, c_void_p),
    "freeBatchID": (c_int, c_void_p, c_uint64),
    "genNotifyInEngine": (c_int, c_void_p, c_uint64, NotifyMsg),
    "getNotifsFromEngine": (ctypes.POINTER(NotifyMsg), c_void_p, c_void_p),
    "freeNotifsMsgBuf": (c_int, c_void_p, c_int),
    "syncSegmentCache": (c_int, c_void_p),
    "weir_wait": (c_int, c_void_p, c_uint64, c_int32),
    "weir_cancel": (c_int, c_void_p, c_uint64),
    "weir_fence": (c_int, c_void_p, c_char_p),
    "weir_republish": (c_int, c_void_p),
    "weir_probe": (c_int, c_void_p, c_char_p),
    "weir_counter": (c_int, c_void_p, c_char_p, c_void_p),
    "weir_last_error": (c_char_p,),
}


class Weir(Engine):
    def __init__(self, library: str, store: str, name: str, transports: dict[str, str | None]) -> None:
        self.api = ctypes.CDLL(library)
        for symbol, (result, *arguments) in SIGNATURES.items():
            function = getattr(self.api, symbol)
            function.restype, function.argtypes = result, arguments
        self.engine = self.api.createTransferEngine(store.encode(), name.encode(), b"", 0, 0)
        self._require(self.engine)
        for protocol, matrix in transports.items():
            arguments = (c_char_p * 2)(matrix and matrix.encode(), None)
            self._require(self.api.installTransport(self.engine, protocol.encode(), arguments))
        self.name = self.endpoint() if store == "P2PHANDSHAKE" else name

    def endpoint(self) -> str:
        address = ctypes.create_string_buffer(512)
        self._require(self.api.getLocalIpAndPort(self.engine, address, len(address)) == 0)
        return address.value.decode()

    def _require(self, condition: object) -> None:
        assert condition, self.api.weir_last_error().decode()

    def _open(self, peer: str) -> int:
        segment = self.api.openSegment(self.engine, peer.encode())
        self._require(segment >= 0)
        return segment

    def can_open(self, peer: str) -> bool:
        return self.api.openSegment(self.engine, peer.encode()) >= 0

    def probe(self, peer: str) -> int:
        return self.api.weir_probe(self.engine, peer.encode())

    def fence(self, peer: str) -> int:
        return self.api.weir_fence(self.engine, peer.encode())

    def sync(self) -> None:
        self._require(self.api.syncSegmentCache(self.engine) == 0)

    def publish(self) -> None:
        self._require(self.api.weir_republish(self.engine) == 0)

    def destroy(self) -> None:
        self.api.destroyTransferEngine(self.engine)

    def register(self, address: int, size: int, location: str = "cpu:0", accessible: bool = True) -> None:
        self._require(self.api.registerLocalMemory(self.engine, address, size, location.encode(), accessible) == 0)

    def register_on_first_nic(self, address: int, size: int) -> None:
        """Each NIC's pin counts against the limit on locked memory, after `heed_memlock`."""
        with open("/proc/self/status") as status:
            [pinned_kib] = [int(line.split()[1]) for line in status if line.startswith("VmPin:")]
        limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (pinned_kib * 1024 + size * 3 // 2, limits[1]))
        self.register(address, size)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)

    def allocate_on_device(self, double: str, size: int) -> tuple[int, str]:
        """Gives the address, and the file that the double keeps the bytes in."""
        acl, address, key = ctypes.CDLL(double), c_void_p(), ctypes.create_string_buffer(128)
        assert acl.aclrtSetDevice(0) == acl.aclrtMalloc(ctypes.byref(address), c_size_t(size), 0) == 0
        assert acl.aclrtIpcMemGetExportKey(address, c_size_t(size), key, c_size_t(len(key)), c_uint64(0)) == 0
        return address.value, f"/proc/{os.getpid()}/fd/{int(key.value.split()[1], 16)}"

    def unregister(self, address: int) -> None:
        self._require(self.api.unregisterLocalMemory(self.engine, address) == 0)

    def unregister_and_reuse(self, address: int, path: str, size: int) -> None:
        self.unregister(address)
        self.map(path, size, over=address)

    def submit(self, op: Op, peer: str, requests: list[Request], notice: Notice | None = None) -> int:
        segment, count = self._open(peer), len(requests)
        entries = (TransferRequest * count)(*((OPCODES[op], a, segment, b, size) for a, b, size in requests))
        batch = self.api.allocateBatchID(self.engine, count)
        if notice:
            message = NotifyMsg(*map(str.encode, notice))
            self._require(self.api.submitTransferWithNotify(self.engine, batch, entries, count, message) == 0)
        else:
            self._require(self.api.submitTransfer(self.engine, batch, entries, count) == 0)
        return batch

    def wait(self, batch: int, timeout_ms: int = -1) -> int:
        code = self.api.weir_wait(self.engine, batch, timeout_ms)
        if code:
            print(f"weir_wait gave {code}: {self.api.weir_last_error().decode()}", flush=True)
        return code

    def cancel(self, batch: int) -> None:
        self._require(self.api.weir_cancel(self.engine, batch) == 0)

    def completed(self, batch: int, task: int) -> bool:
        status = TransferStatus()
        self._require(self.api.getTransferStatus(self.engine, batch, task, ctypes.byref(status)) == 0)
        return status.status == COMPLETED

    def transfer(self, op: Op, peer: str, requests: list[Request], notice: Notice | None = None) -> int:
        batch = self.submit(op, peer, requests, notice)
        code = self.wait(batch)
        self._require(self.api.freeBatchID(self.engine, batch) == 0)
        return code

    def notify(self, peer: str, notice: Notice) -> None:
        message = NotifyMsg(*map(str.encode, notice))
        self._require(self.api.genNotifyInEngine(self.engine, self._open(peer), message) == 0)

    def notices(self) -> list[Notice]:
        count = c_int()
        array = self.api.getNotifsFromEngine(self.engine, ctypes.byref(count))
        notices = [(array[i].name.decode(), array[i].msg.decode()) for i in range(count.value)]
        self.api.freeNotifsMsgBuf(array, count)
        return notices

    def counter(self, name: str) -> int:
        value = c_uint64()
        self._require(self.api.weir_counter(self.engine, name.encode(), ctypes.byref(value)) == 0)
        return value.value
