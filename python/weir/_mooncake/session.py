"""An initialized engine, with Mooncake's time limit and its table of batches."""

from collections.abc import Callable, Iterable
from typing import cast

from .. import _native
from .._errors import Error, InvalidArgument
from .._native import Spans
from .managed import ManagedBuffers
from .values import ScatterTransferCompletionStatus, ScatterTransferTicket

_STALL_MIN_SECONDS = 5.0
#: 1 ns a byte, in whole milliseconds, which read better in an error.
_BYTES_PER_MILLISECOND = 1_000_000


def report(call: str, why: Error, peer: str | None = None) -> None:
    """The servers print only a result code, so the log must have the cause."""
    call = call if peer is None else f"{call} with {_native.text(peer)}"
    _native.warn(f"{call}: {why}")


def result_code(call: str, work: Callable[[], None]) -> int:
    try:
        work()
    except Error as why:
        report(call, why)
        return why.code
    return 0


class Session:
    def __init__(self, name: str, metadata: str, nics: str) -> None:
        self.engine = _native.Engine(name, metadata, nics, False)
        self.nics = [name.strip() for name in nics.split(",") if name.strip()]
        self.managed = ManagedBuffers(self.engine)
        self._stall_seconds = max(self.engine.timeout, _STALL_MIN_SECONDS)
        #: Each with its time limit. The engine bounds their number.
        self._batches: dict[int, tuple[_native.Batch, float]] = {}

    def limit(self, spans: Spans) -> float:
        return self._stall_seconds + spans.nbytes // _BYTES_PER_MILLISECOND / 1000

    def begin(self, peer: str, is_write: bool, spans: Spans) -> int:
        batch = self.engine.begin(peer, is_write, spans, None)
        self._batches[batch.id] = batch, self.limit(spans)
        return batch.id

    def poll(self, batch_id: int) -> bool:
        """Frees a batch that has ended."""
        try:
            is_done = self._find(batch_id)[0].wait(0)
        except Error:
            self._batches.pop(batch_id, None)
            raise
        if is_done:
            self._batches.pop(batch_id, None)
        return is_done

    def finish(self, batch_ids: Iterable[int]) -> list[Error]:
        """Frees them all. However it ends, none of them touches local memory afterwards."""
        batch_ids, failures = dict.fromkeys(batch_ids), []
        try:
            for batch_id in batch_ids:
                try:
                    batch, limit = self._find(batch_id)
                    batch.finish(limit)
                except Error as why:
                    failures.append(why)
        finally:
            batches = [entry[0] for batch_id in batch_ids if (entry := self._batches.pop(batch_id, None))]
            # All at once, so that their waits for the peer overlap.
            for batch in batches:
                batch.begin_cancel()
            for batch in batches:
                batch.cancel()
        return failures

    def ticket(self, call: str, peer: str, is_write: bool, spans: Spans) -> ScatterTransferTicket:
        batch = self.engine.begin(peer, is_write, spans, None)

        def wait(timeout_ms: int) -> ScatterTransferCompletionStatus:
            try:
                is_done = batch.wait(timeout_ms / 1000)
            except Error as why:
                report(call, why, peer)
                return ScatterTransferCompletionStatus.FAILED_DRAINED
            return ScatterTransferCompletionStatus(0 if is_done else -2)

        return ScatterTransferTicket(wait)

    def _find(self, batch_id: int) -> tuple[_native.Batch, float]:
        try:
            return self._batches[batch_id]
        except KeyError:
            raise InvalidArgument(f"{batch_id} is not a batch of this engine: it has ended, or never began") from None


class _NoSession:
    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidArgument("the engine has not started; call initialize first, and see that it gives 0")


NO_SESSION = cast(Session, _NoSession())
