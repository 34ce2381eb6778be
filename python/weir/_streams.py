"""CUDA streams, as callers name them."""

from typing import Any, Protocol

from ._errors import InvalidArgument


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


#: A `torch.cuda.Stream`, or the handle of a live stream. 0 is the default stream of the calling thread's GPU.
Stream = _TorchStream | int


def name_of(stream: Stream) -> tuple[int, int | None]:
    """Gives the handle and the GPU. All of torch's default streams have the handle 0."""
    handle: Any = getattr(stream, "cuda_stream", stream)
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"stream must be a torch.cuda.Stream or a stream's handle, not {type(stream).__name__}")
    return handle, getattr(stream, "device_index", None)


def start_on(stream: Stream | None, timeout: float | None) -> tuple[int, int | None] | None:
    if stream is None and timeout is not None:
        raise InvalidArgument("only a transfer on a stream starts with a timeout; pass a stream, or call read or write")
    return None if stream is None else name_of(stream)
