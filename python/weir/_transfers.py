"""A transfer that is under way, for threads and for asyncio."""

from collections.abc import Coroutine, Generator
from typing import Any, cast

from . import _native
from ._errors import Error
from ._streams import Stream, name_of


class Transfer(Coroutine[Any, Any, None]):
    """Dropping it stops nothing. It fails once its peer has made no progress for `MC_TRANSFER_TIMEOUT` seconds.

    Any number of tasks may await it, and cancelling one of them cancels the transfer.
    """

    def __init__(self, batch: _native.Batch) -> None:
        self._batch = batch

    def wait(self, timeout: float | None = None) -> bool:
        """Gives True once every range has arrived, or False after `timeout` seconds. Raises if a range failed."""
        return self._batch.wait(timeout)

    def done(self) -> bool:
        """Whether it has ended, well or not. `wait` then says which."""
        try:
            return self._batch.wait(0)
        except Error:
            return True

    def stream_wait(self, stream: Stream) -> None:
        """Has a CUDA stream wait for a transfer that was started on one, and returns at once.

        The stream goes on even if the transfer fails, so call `wait` before you trust what it computes.
        """
        self._batch.stream_wait(name_of(stream))

    def cancel(self) -> None:
        """On return it has ended, and the local memory is free to be used again."""
        self._batch.cancel()

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Waits for it, or cancels it if the block raised."""
        if failure:
            self.cancel()
        else:
            self.wait()

    # It is a coroutine itself, since an `async def` would not hear of a task that is cancelled before its first step.

    def __await__(self) -> Generator[Any, Any, None]:
        return cast(Generator[Any, Any, None], self)

    def send(self, _: object = None) -> Any:
        if self._batch.wait(0):
            raise StopIteration
        # Importing asyncio takes longer than all of Weir.
        from ._awaiting import when_finished

        return next(iter(when_finished(self._batch)))

    __iter__, __next__ = __await__, send

    def throw(self, *failure: Any) -> Any:
        self.cancel()
        return Coroutine.throw(self, *failure)

    def close(self) -> None:
        self.cancel()
