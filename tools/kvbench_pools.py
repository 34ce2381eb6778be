"""The memory that kvbench_harness moves, and what it should hold.

KVBENCH_POOL_MIB sets a pool's size (1024). KVBENCH_MEMORY names the initiator's memory and the target's, with a comma
between: host (the default), pinned, cuda:N, or torch:N, which PyTorch allocates on that GPU.
"""

import mmap
import os

import kvbench_cuda as cuda

# OpenBLAS's idle threads would spin on the cores that are being measured.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np  # noqa: E402

POOL_BYTES = int(os.environ.get("KVBENCH_POOL_MIB", "1024")) << 20
# Word n of the source holds n + 1 times this, so that all of its bytes count.
SPREAD = np.uint64(0x9E3779B97F4A7C15)
# Filling and checking go in steps that fit in a core's cache.
STEP_WORDS = 1 << 15


def source_words(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * SPREAD


class Pool:
    """Starts as zeros."""

    gpu: int | None = None

    def __init__(self, buffer: object = None) -> None:
        # NumPy's own allocation would ask for huge pages, which kvbench.c does not.
        buffer = buffer or mmap.mmap(-1, POOL_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        self.words = np.frombuffer(buffer, np.uint64)
        self.address: int = self.words.ctypes.data

    def store(self) -> None:
        """Makes the memory hold `words`."""

    def load(self) -> None:
        """Makes `words` show the memory."""

    def clear(self) -> None:
        self.words.fill(0)
        self.store()

    def fill(self) -> None:
        steps = np.arange(0, self.words.size, STEP_WORDS, dtype=np.uint64) * SPREAD
        np.add(steps[:, None], source_words(STEP_WORDS), out=self.words.reshape(-1, STEP_WORDS))
        self.store()

    def holds(self, sources: np.ndarray, destinations: np.ndarray, block: int) -> bool:
        """Turns what those blocks should have delivered to zero, and tells whether that leaves only zeros."""
        self.load()
        count = block // 8
        blocks, first = self.words[: self.words.size // count * count].reshape(-1, count), source_words(count)
        step = max(1, STEP_WORDS // count)
        for at in range(0, sources.size, step):
            blocks[destinations[at : at + step] // block] ^= sources[at : at + step, None] // 8 * SPREAD + first
        return not self.words.max()


class PinnedPool(Pool):
    def __init__(self) -> None:
        super().__init__()
        cuda.enter(0)
        cuda.pin(self.address, POOL_BYTES)


class GpuPool(Pool):
    def __init__(self, gpu: int) -> None:
        super().__init__()
        cuda.enter(gpu)
        self.gpu = gpu
        self.address = self.allocate()
        self.store()

    def allocate(self) -> int:
        return cuda.allocate(POOL_BYTES)

    def store(self) -> None:
        cuda.copy(self.address, self.words.ctypes.data, POOL_BYTES)

    def load(self) -> None:
        cuda.copy(self.words.ctypes.data, self.address, POOL_BYTES)


class TorchPool(GpuPool):
    def allocate(self) -> int:
        try:
            import torch
        except ImportError as why:
            cuda.give_up(why)
        if not torch.cuda.is_available():
            cuda.give_up("PyTorch sees no GPU")
        self.tensor = torch.empty(POOL_BYTES, dtype=torch.uint8, device=f"cuda:{self.gpu}")
        return self.tensor.data_ptr()


def new_pool(is_target: bool) -> Pool:
    kind, _, gpu = os.environ.get("KVBENCH_MEMORY", "host,host").split(",")[is_target].partition(":")
    if gpu:
        return {"cuda": GpuPool, "torch": TorchPool}[kind](int(gpu))
    return {"host": Pool, "pinned": PinnedPool}[kind]()
