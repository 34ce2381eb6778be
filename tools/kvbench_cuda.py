"""The few calls of NVIDIA's driver that the benchmarks make themselves."""

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple, NoReturn

# The exit status of a run that needs something which this machine lacks.
ABSENT = 77
STREAM_NON_BLOCKING, CAPTURE_MODE_RELAXED, PORTABLE_AND_MAPPED = 1, 2, 3


class CudaError(Exception):
    pass


def give_up(why: object) -> NoReturn:
    print(why, file=sys.stderr)
    sys.exit(ABSENT)


@functools.cache
def driver() -> ctypes.CDLL:
    """A process must fork before it calls this."""
    library = ctypes.CDLL("libcuda.so.1")
    if code := library.cuInit(0):
        raise CudaError(f"cuInit failed with code {code}")
    return library


def call(name: str, *arguments: object) -> None:
    if code := getattr(driver(), name)(*arguments):
        raise CudaError(f"{name} failed with code {code}")


class Gpus(NamedTuple):
    count: int
    model: str
    is_double: bool


def find_gpus() -> Gpus:
    """Raises OSError without a driver, and CudaError without a GPU."""
    count, model = c_int(), ctypes.create_string_buffer(256)
    call("cuDeviceGetCount", byref(count))
    if hasattr(driver(), "cudaDoubleCount"):
        return Gpus(count.value, "the double of the CUDA driver", True)
    call("cuDeviceGetName", model, len(model), device(0))
    return Gpus(count.value, model.value.decode(), False)


def driver_major() -> int:
    version = c_int()
    call("cuDriverGetVersion", byref(version))
    return version.value // 1000


def device(ordinal: int) -> c_int:
    handle = c_int()
    call("cuDeviceGet", byref(handle), ordinal)
    return handle


def enter(ordinal: int) -> None:
    """Gives this thread the GPU's primary context, which the libraries use too."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device(ordinal))
    call("cuCtxPushCurrent_v2", context)
    call("cuThreadExchangeStreamCaptureMode", byref(c_int(CAPTURE_MODE_RELAXED)))


def allocate(size: int) -> int:
    address = c_size_t()
    call("cuMemAlloc_v2", byref(address), c_size_t(size))
    return address.value


def pin(address: int, size: int) -> None:
    call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), PORTABLE_AND_MAPPED)


def copy(to: int, source: int, size: int) -> None:
    """Returns once the bytes are in place."""
    call("cuMemcpy", c_size_t(to), c_size_t(source), c_size_t(size))
    call("cuCtxSynchronize")


def new_stream() -> c_void_p:
    stream = c_void_p()
    call("cuStreamCreate", byref(stream), STREAM_NON_BLOCKING)
    return stream
