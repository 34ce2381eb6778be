"""Mooncake Store."""

import random
import time

from caches import BLOCK_BYTES, kv_cache
from common import HOST, MIB, digest, need, pattern
from processes import Peer


def put_values(peer):
    tag = random.getrandbits(48)
    sizes = {f"value-{tag}-{i}": n for i, n in enumerate((3 * MIB + 1, 1, 4097, 70001, 5 * MIB))}
    codes = peer("put", sizes)
    need(codes == [0, 0], f"put and put_batch returned {codes}")
    return sizes


def get_values(peer, sizes):
    wanted = [digest(pattern(key, size)) for key, size in sizes.items()]
    need(peer("get", list(sizes)) == wanted, f"wrong bytes from get or get_batch in {peer.name}")
    peer.run.verified += sum(sizes.values())


def block_lists(cache, blocks):
    return [[cache.address(r, b * n) for r, n in enumerate(BLOCK_BYTES)] for b in blocks], [BLOCK_BYTES] * len(blocks)


def put_blocks(cache, blocks):
    """One key a block, one piece a region: how vllm-ascend's pool stores KV cache."""
    keys = [f"block-{b}" for b in blocks]
    codes = cache.peer("store_call", "batch_put_from_multi_buffers", keys, *block_lists(cache, blocks))
    need(set(codes) == {0}, f"batch_put_from_multi_buffers returned {codes}")
    return keys


def get_blocks(cache, blocks, source, source_blocks):
    keys = [f"block-{b}" for b in source_blocks]
    codes = cache.peer("store_call", "batch_get_into_multi_buffers", keys, *block_lists(cache, blocks))
    need(set(codes) == {sum(BLOCK_BYTES)}, f"batch_get_into_multi_buffers returned {codes}")
    for a, b in zip(blocks, source_blocks, strict=True):
        for r, n in enumerate(BLOCK_BYTES):
            cache.expect(r, a * n, source, b * n, n)
    cache.check("batch_get_into_multi_buffers")


def store(run):
    """mooncake_master and two Store clients: put, get, batches and device buffers."""
    master = run.master()
    owner, user = Peer(run, "owner", 1), Peer(run, "user", 0)
    owner("start_store", master, 256 * MIB, 32 * MIB, False)
    user("start_store", master, 0, 32 * MIB, True)  # it has no segment, so every byte crosses over
    values = put_values(user)
    get_values(user, values)
    get_values(owner, values)  # Mooncake's own local copy: a witness that skips the library
    get_values(user, put_values(owner))
    cache = kv_cache(user, ["device"])
    user("register", cache.regions)
    put_blocks(cache, [5, 0, 9])
    get_blocks(cache, [2, 11, 7], cache, [5, 0, 9])
    user.finish()
    owner.finish()


def fabric(run):
    """mooncake_client with SSD offload, and dummy clients that map memory into it, use it and unmap it."""
    (run.folder / "ssd").mkdir()
    run.env.update(
        ASCEND_ENABLE_USE_FABRIC_MEM="1", MOONCAKE_OFFLOAD_FILE_STORAGE_PATH=str(run.folder / "ssd"),
        MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR="file_per_key_storage_backend",
        MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(128 * MIB), MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS="1")
    master = run.master("--enable_offload=true")
    # Fabric segments come in whole GiB, one for each device. Untouched pages cost nothing.
    real = run.service("mooncake_client", "port", f"--host={HOST}", "--metadata_server=P2PHANDSHAKE",
                       f"--master_server_address={master}", "--protocol=ascend",
                       f"--global_segment_size={2 << 30}", "--enable_offload=true")

    def dummy(name, device):
        peer = Peer(run, name, device)
        peer("start_dummy", real)
        cache = kv_cache(peer, ["device"])
        peer("register", cache.regions)
        return peer, cache

    first, source = dummy("first-dummy", 0)
    values = put_values(first)
    get_values(first, values)
    keys = put_blocks(source, [5, 0, 9])
    get_blocks(source, [2, 11, 7], source, [5, 0, 9])
    other = Peer(run, "other-node", 1)  # a client of its own, so that bytes also cross processes
    other("start_store", master, 0, 32 * MIB, False)
    get_values(other, values)
    get_values(first, put_values(other))
    while not other("on_disk", keys):
        time.sleep(0.05)
    first("unregister", source.regions[:10])  # these one at a time, the rest when it closes
    first.finish()

    second, cache = dummy("second-dummy", 1)
    get_values(second, values)
    get_blocks(cache, [1, 3, 4], source, [5, 0, 9])
    second.finish()
    get_values(other, values)
    other.finish()
    need(run.processes["mooncake_client"].poll() is None, "mooncake_client died")
