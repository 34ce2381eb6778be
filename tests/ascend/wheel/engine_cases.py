"""Two TransferEngine processes."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from caches import BLOCK_BYTES, BLOCKS, LAYERS, Cache
from common import Failed, need
from processes import Peer

DESCRIPTORS_PER_COPY_CALL = 64


class Pair:
    """Each call of a transfer is a list of (region, local offset, remote offset, size)."""

    def __init__(self, run, kinds, block_bytes=BLOCK_BYTES):
        self.run, self.kinds, self.sizes = run, kinds, [BLOCKS * size for size in block_bytes]
        # With a target on any other device, Mooncake logs a warning for each descriptor.
        self.near, self.far = Peer(run, "initiator", 1), Peer(run, "target", 0)
        _, self.local = self.start(self.near)
        self.target, self.remote = self.start(self.far)

    def start(self, peer):
        name, cache = peer("start_engine"), Cache(peer, self.kinds, self.sizes)
        peer("register", cache.regions)
        return name, cache

    def send(self, op, calls, threads=1):
        lists = [[[self.local.address(r, a) for r, a, _, _ in call],
                  [self.remote.address(r, b) for r, _, b, _ in call], [n for _, _, _, n in call]] for call in calls]
        return min(self.near("transfer", op, self.target, lists, threads))

    def move(self, what, op, calls, threads=1):
        code = self.send(op, calls, threads)
        need(code == 0, f"{what}: batch_transfer_sync_{op} returned {code}")
        for r, a, b, n in (piece for call in calls for piece in call):
            if op == "read":
                self.local.expect(r, a, self.remote, b, n)
            else:
                self.remote.expect(r, b, self.local, a, n)

    def check(self, when):
        self.local.check(when)
        self.remote.check(when)

    def copy_calls(self):
        return [self.near("copy_calls"), self.far("copy_calls")]

    def finish(self):
        for peer, cache in ((self.near, self.local), (self.far, self.remote)):
            peer("unregister", cache.regions)
            peer.finish()


def blocks(regions, pairs):
    return [(r, a * BLOCK_BYTES[r], b * BLOCK_BYTES[r], BLOCK_BYTES[r]) for r in regions for a, b in pairs]


def long_prompt(a, b):
    """124,928 pieces, as for 128K tokens, but small, unaligned and with gaps."""
    return [(r, a * n + i * (n // 1024) + 1, b * n + (1023 - i) * (n // 1024) + 2, n // 1024 - 3)
            for r, n in enumerate(BLOCK_BYTES) for i in range(1024)]


def engine(run, kinds):
    """Concurrent pulls of scattered blocks, one push for each layer, then one long pull and one long push."""
    pair, every = Pair(run, kinds), range(len(BLOCK_BYTES))
    places = list(zip(random.sample(range(BLOCKS), BLOCKS), random.sample(range(BLOCKS), BLOCKS), strict=True))
    pair.move("concurrent pulls", "read", [blocks(every, places[i : i + 2]) for i in (0, 2, 4, 6)], threads=4)
    pair.move("per-layer pushes", "write", [blocks((2 * i, 2 * i + 1), places[8:10]) for i in range(LAYERS)])
    is_weirs = "WEIR_ADXL_VENDOR" not in run.env
    for op, place in zip(("read", "write"), places[10:], strict=True):
        pieces, before = long_prompt(*place), pair.copy_calls()
        pair.move(f"one {op} of {len(pieces)} descriptors", op, [pieces])
        calls = [after - earlier for earlier, after in zip(before, pair.copy_calls(), strict=True)]
        if is_weirs and kinds == ["device"] and "ACL_DOUBLE_NO_BATCH" not in run.env:
            need(min(calls) > 0 and max(calls) * DESCRIPTORS_PER_COPY_CALL <= len(pieces), f"copy calls: {calls}")
            run.notes.append(f"{op} copy calls {calls[0]}+{calls[1]}")
    # No block is used twice, so one look at the end sees every transfer.
    pair.check("the transfers")
    pair.finish()
    if is_weirs:
        link = "tcp" if run.env.get("WEIR_SAME_HOST") == "off" else "shm"
        carried = sum(map(int, re.findall(rf" {link}\.(?:read|write)_bytes=(\d+)", "\n".join(run.log("initiator")))))
        need(carried == run.verified, f"{link} carried {carried} of {run.verified} bytes")


def engine_host(run):
    engine(run, ["pinned", "pageable"])


def engine_device(run):
    engine(run, ["device"])


def engine_async(run):
    run.env["ASCEND_USE_ASYNC_TRANSFER"] = "1"
    engine(run, ["device"])


def faults(run):
    """Mooncake hides the status and repeats each call, so the face's own tests look closer."""
    run.env["ASCEND_TRANSFER_TIMEOUT"] = "1000"
    pair = Pair(run, ["device"], BLOCK_BYTES[:2])

    def pull(block):
        return [blocks((0, 1), [(block, block)])]

    def works_again(block, after):
        pair.move(f"the pull after {after}", "read", pull(block))
        pair.check(after)

    works_again(0, "the start")
    pair.near("fail_copies", -1)
    need(pair.send("read", pull(1)) != 0, "a pull succeeded though no device copy did")
    pair.near("fail_copies", 0)
    works_again(1, "a failed device copy")
    # Mooncake's repeat waits for the target with no limit, so the target thaws once the first call has ended.
    with ThreadPoolExecutor(1) as caller, pair.far.frozen():
        caller.submit(pair.send, "read", pull(2))
        while not any(run.lines_with(text) for text in ("frozen", "answered 103901", "Transfer timeout to")):
            time.sleep(0.02)
    works_again(2, "a frozen peer")
    pair.far.kill()
    need(pair.send("read", pull(3)) != 0, "a pull from a dead peer succeeded")
    pair.far = Peer(run, "new-target", 0)
    pair.target, pair.remote = pair.start(pair.far)
    works_again(3, "a dead peer")
    pair.finish()


def buffer_pool(run):
    run.env["ASCEND_BUFFER_POOL"] = "4:8"
    with suppress(Failed):
        Peer(run, "refused", 0)("start_engine")
    need(run.lines_with("unset ASCEND_BUFFER_POOL"), "no refusal named the cure")
    del run.env["ASCEND_BUFFER_POOL"]
    pair = Pair(run, ["pinned"], BLOCK_BYTES[:1])
    pair.move("a pull after the cure", "read", [blocks([0], [(0, 1)])])
    pair.check("the cure")


def overrun(run):
    """The control for guard mode: the vendor's double, with nothing in front of it."""
    run.lib, run.env["ASCEND_TRANSFER_TIMEOUT"] = f"{run.doubles}/vendor", "1000"
    pair = Pair(run, ["device"])
    pair.move("a short pull", "read", [blocks(range(len(BLOCK_BYTES)), [(0, 1)])])
    pair.local.check("a short pull")
    need(pair.send("read", [long_prompt(2, 3)]) != 0, "the long pull succeeded")
    need(run.lines_with("vendor_double: overrun"), "the completion queue was not overrun")
    # Mooncake says this for 103901 alone.
    need(run.lines_with("Transfer timeout to"), "Mooncake did not get 103901")
