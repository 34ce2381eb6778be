"""One process of Mooncake's wheel: worker.py REPLY_FD WHEEL_DIR LIB_DIR DEVICE."""

import ctypes as C
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HOST, MIB, digest, need, pattern


class Worker:
    """The driver calls its methods over a pipe."""

    def __init__(self, wheel, lib, device):
        sys.path.insert(0, wheel)
        self.wheel, self.lib, self.device = wheel, lib, int(device)
        self.acl = C.CDLL("libascendcl.so")
        self.acl.aclDoubleCount.restype = C.c_long
        self.engine = self.store = None
        self.on_device, self.pageable, self.own_copies = set(), [], 0
        self.set_device()

    def set_device(self):
        need(self.acl.aclrtSetDevice(self.device) == 0, "aclrtSetDevice failed")

    def check_loaded(self):
        loaded = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        for path in (f"{self.wheel}/mooncake/ascend_transport.so", f"{self.lib}/libllm_datadist.so"):
            need(os.path.realpath(path) in loaded, f"{path} is not what was loaded")

    def alloc(self, kind, size, seed):
        p, n = C.c_void_p(), C.c_size_t(size)
        if kind == "device":
            need(self.acl.aclrtMalloc(C.byref(p), n, 0) == 0, "aclrtMalloc failed")
            self.on_device.add(p.value)
        elif kind == "pinned":
            need(self.acl.aclrtMallocHost(C.byref(p), n) == 0, "aclrtMallocHost failed")
        else:
            self.pageable.append(C.create_string_buffer(size))
            p = C.c_void_p(C.addressof(self.pageable[-1]))
        self.copy(p, pattern(seed, size), size, 1 if kind == "device" else 0)
        return p.value

    def copy(self, dst, src, size, direction):
        self.own_copies += 1
        n = C.c_size_t(size)
        need(self.acl.aclrtMemcpy(dst, n, src, n, direction) == 0, "aclrtMemcpy failed")

    def digests(self, regions):
        out = []
        for addr, size in regions:
            data = C.create_string_buffer(size)
            self.copy(data, C.c_void_p(addr), size, 2 if addr in self.on_device else 0)
            out.append(digest(data))
        return out

    def start_engine(self):
        from mooncake.engine import TransferEngine

        self.check_loaded()
        self.engine = TransferEngine()
        need(self.engine.initialize(HOST, "P2PHANDSHAKE", "ascend", "") == 0, "initialize failed")
        return f"{HOST}:{self.engine.get_rpc_port()}"

    def register(self, regions):
        call = self.engine.register_memory if self.engine else self.store.register_buffer
        for addr, size in regions:
            need(call(addr, size) == 0, "registration failed")

    def unregister(self, regions):
        call = self.engine.unregister_memory if self.engine else self.store.unregister_buffer
        for addr, _ in regions:
            need(call(addr) == 0, "unregistration failed")

    def transfer(self, op, peer, calls, threads):
        send = getattr(self.engine, f"batch_transfer_sync_{op}")
        with ThreadPoolExecutor(threads, initializer=self.set_device) as pool:
            return list(pool.map(lambda call: send(peer, *call), calls))

    def start_store(self, master, segment, buffer, share_engine):
        from mooncake.store import MooncakeDistributedStore

        self.check_loaded()
        name = self.start_engine() if share_engine else HOST
        shared = self.engine.get_engine() if share_engine else None
        self.store = MooncakeDistributedStore()
        code = self.store.setup(name, "P2PHANDSHAKE", segment, buffer, "ascend", "", master, shared)
        need(code == 0, f"Store setup returned {code}")

    def start_dummy(self, real_client):
        from mooncake.store import MooncakeDistributedStore

        self.check_loaded()
        self.store = MooncakeDistributedStore()
        need(self.store.setup_dummy(0, 32 * MIB, real_client) == 0, "setup_dummy failed")

    def put(self, sizes):
        """The first value goes through put, the others through put_batch."""
        keys, values = list(sizes), [pattern(key, size) for key, size in sizes.items()]
        return [self.store.put(keys[0], values[0]), self.store.put_batch(keys[1:], values[1:])]

    def get(self, keys):
        return [digest(v or b"") for v in [self.store.get(keys[0]), *self.store.get_batch(keys[1:])]]

    def on_disk(self, keys):
        found = self.store.batch_get_replica_desc(keys)
        return all(any(r.is_local_disk_replica() for r in found.get(key, [])) for key in keys)

    def store_call(self, method, *args):
        return getattr(self.store, method)(*args)

    def stop(self):
        if self.store:
            need(self.store.close() == 0, "Store close failed")
        self.store = self.engine = None

    def copy_calls(self):
        """The aclrtMemcpy* calls of this process, less the worker's own."""
        return self.acl.aclDoubleCount(b"copy_calls") - self.own_copies

    def fail_copies(self, count):
        self.acl.aclDoubleFailCopies(C.c_long(count))


def serve(reply_fd, *args):
    replies, worker = os.fdopen(int(reply_fd), "w"), Worker(*args)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
