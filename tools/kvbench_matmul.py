"""A stream of matrix multiplications in cuBLAS, which stands for a model that runs beside a transfer."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_float, c_void_p
from pathlib import Path
from threading import Event
from typing import TypeVar

import kvbench_cuda as cuda
from kvbench_pools import np

T = TypeVar("T")
AS_IT_IS, BFLOAT16, COMPUTE_IN_FLOAT, ANY_ALGORITHM = 0, 14, 68, -1
# Between two waits. Enough to keep the GPU busy while this thread waits for the interpreter.
GROUP = 32


def load_cublas() -> ctypes.CDLL:
    """From the system, or else from NVIDIA's wheel, which comes with PyTorch."""
    in_wheels = [str(file) for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libcublas.so.*")]
    for file in ["libcublas.so.13", "libcublas.so.12", *in_wheels]:
        with suppress(OSError):
            return ctypes.CDLL(file)
    cuda.give_up("there is no cuBLAS; install it, or PyTorch")


class Matmul:
    """Of square bfloat16 matrices, on a stream of its own."""

    def __init__(self, gpu: int, size: int) -> None:
        self.cublas, self.gpu, self.size = load_cublas(), gpu, size
        self.handle, self.stream = c_void_p(), cuda.new_stream()
        self.call("cublasCreate_v2", byref(self.handle))
        self.call("cublasSetStream_v2", self.handle, self.stream)
        # Zeros would draw less power, and so run faster than a model's values.
        values = (np.random.default_rng(0).standard_normal(size * 16, np.float32).view(np.uint32) >> 16).astype(
            np.uint16
        )
        matrix = np.resize(values, size * size)
        self.matrices = [cuda.allocate(matrix.nbytes) for _ in range(3)]
        for address in self.matrices:
            cuda.copy(address, matrix.ctypes.data, matrix.nbytes)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.cublas, name)(*arguments):
            raise cuda.CudaError(f"{name} failed with code {code}")

    def time_groups(self, stop: Event) -> list[float]:
        cuda.enter(self.gpu)
        a, b, c = ((c_void_p(address), BFLOAT16, self.size) for address in self.matrices)
        shape = AS_IT_IS, AS_IT_IS, self.size, self.size, self.size
        arguments = *shape, byref(c_float(1)), *a, *b, byref(c_float(0)), *c, COMPUTE_IN_FLOAT, ANY_ALGORITHM
        times: list[float] = []
        while not (times and stop.is_set()):
            start = time.perf_counter()
            for _ in range(GROUP):
                self.call("cublasGemmEx", self.handle, *arguments)
            cuda.call("cuStreamSynchronize", self.stream)
            times.append(time.perf_counter() - start)
        # The last one ran partly alone.
        return times[:-1] or times

    def beside(self, work: Callable[[], T]) -> tuple[T, float]:
        """Gives the work's result, and the mean time of a group."""
        stop = Event()
        with ThreadPoolExecutor(1) as thread:
            times = thread.submit(self.time_groups, stop)
            try:
                result = work()
            finally:
                stop.set()
            return result, statistics.mean(times.result())

    def slowdown_beside(self, work: Callable[[], T], seconds: float) -> tuple[T, float]:
        """In percent. It runs alone both before and after, because a GPU slows as it warms."""
        # A library that polls from Python would otherwise hold the interpreter for 5 ms at a time.
        sys.setswitchinterval(1e-4)

        def alone() -> float:
            return self.beside(lambda: time.sleep(seconds))[1]

        alone()
        before, (result, busy), after = alone(), self.beside(work), alone()
        return result, (2 * busy / (before + after) - 1) * 100
