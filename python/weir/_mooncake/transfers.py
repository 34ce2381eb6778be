"""The transfer methods of `TransferEngine`. Most come as a read and a write, which one function makes."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import _native
from .._errors import Error, InvalidArgument
from .._native import Spans, text, unsigned
from . import values
from .session import NO_SESSION, Session, report, result_code
from .values import ScatterTransferTicket, TransferNotify

_Numbers = Sequence[int]
_Method = Callable[..., Any]
_Reader = Callable[..., Spans]


def _pair(pattern: str, make: Callable[..., _Method], *more: Any) -> tuple[_Method, _Method]:
    """The read and the write."""
    read, write = (make(pattern.format(word), word == "write", *more) for word in ("read", "write"))
    for method, word in (read, "read"), (write, "write"):
        method.__name__ = pattern.format(word)
        method.__qualname__ = f"TransferEngine.{method.__name__}"
    return read, write


def _check_hints(transport_hint: str, nic_hint: str) -> None:
    """Weir chooses the link and the NIC itself."""
    if transport_hint != "" or nic_hint != "":
        text(transport_hint)
        text(nic_hint)


def _is_write(opcode: values.TransferOpcode) -> bool:
    if not isinstance(opcode, values.TransferOpcode):
        raise TypeError(f"opcode must be TransferOpcode.Read or TransferOpcode.Write, not {opcode!r}")
    return opcode is values.TransferOpcode.Write


def _notice(notify: TransferNotify | None) -> tuple[str, str] | None:
    if notify is None:
        return None
    if not isinstance(notify, TransferNotify):
        raise TypeError(f"notify must be a TransferNotify or None, not {type(notify).__name__}")
    return notify.name, notify.msg


def _sync(
    session: Session, call: str, peer: str, is_write: bool, read: _Reader, *columns: Any, notice: Any = None
) -> int:
    try:
        spans = read(*columns)
        session.engine.transfer(peer, is_write, spans, notice, session.limit(spans))
    except Error as why:
        report(call, why, peer)
        return -1
    return 0


def _async(session: Session, call: str, peer: str, is_write: bool, read: _Reader, *columns: Any) -> int:
    try:
        return session.begin(peer, is_write, read(*columns))
    except Error as why:
        report(call, why, peer)
        return 0


def _on_cuda(session: Session, call: str, peer: str, is_write: bool, stream: int, read: _Reader, *columns: Any) -> None:
    try:
        name, spans = (stream, None), read(*columns)
        # So that a wrong name raises, as with stock, and does not end the process.
        session.engine.open(peer)
        _native.begin_on_stream(session.engine, peer, is_write, spans, None, name, None).leave_to_stream(name)
    except Error as why:
        raise RuntimeError(f"{call}: {why}") from why


def _one(call: str, is_write: bool, run: Callable[..., int]) -> _Method:
    def method(
        self: "Transfers",
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        return run(self._session, call, target_hostname, is_write, Spans.one, buffer, peer_buffer_address, length)

    return method


def _many(call: str, is_write: bool, run: Callable[..., int], read: _Reader) -> _Method:
    def method(
        self: "Transfers",
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        return run(self._session, call, target_hostname, is_write, read, buffers, peer_buffer_addresses, lengths)

    return method


def _pages(call: str, is_write: bool) -> _Method:
    def method(
        self: "Transfers",
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        # Credits bound a batch of any size, so there is nothing to split.
        unsigned(max_batch_size)
        return _sync(self._session, call, target_hostname, is_write, Spans.of_pages, src_pages, dst_pages, fields)

    return method


def _one_on_cuda(call: str, is_write: bool) -> _Method:
    def method(
        self: "Transfers",
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        _check_hints(transport_hint, nic_hint)
        columns = buffer, peer_buffer_address, length
        _on_cuda(self._session, call, target_hostname, is_write, stream_ptr, Spans.one, *columns)

    return method


def _many_on_cuda(call: str, is_write: bool) -> _Method:
    def method(
        self: "Transfers",
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        _check_hints(transport_hint, nic_hint)
        columns = buffers, peer_buffer_addresses, lengths
        _on_cuda(self._session, call, target_hostname, is_write, stream_ptr, Spans.of_sequences, *columns)

    return method


def _scatter(call: str, is_write: bool, waits: bool) -> _Method:
    def method(
        self: "Transfers",
        endpoint: str,
        local_base_addresses: _Numbers,
        local_capacities: _Numbers,
        remote_base_addresses: _Numbers,
        remote_capacities: _Numbers,
        local_offsets: Sequence[_Numbers],
        remote_offsets: Sequence[_Numbers],
        lengths: Sequence[_Numbers],
    ) -> ScatterTransferTicket:
        local, remote = (local_base_addresses, local_capacities), (remote_base_addresses, remote_capacities)
        ranges = local_offsets, remote_offsets, lengths

        def read() -> Spans:
            if len(counts := set(map(len, (*local, *remote, *ranges)))) > 1:
                raise InvalidArgument(
                    f"the lists have {min(counts)} to {max(counts)} items; give each one for each base"
                )
            if not all(hasattr(group, "__len__") for group in lengths):
                raise TypeError("lengths must hold a sequence for each base")
            return Spans.within(list(zip(zip(*local, strict=True), zip(*remote, strict=True), *ranges, strict=True)))

        if waits:
            status = _sync(self._session, call, endpoint, is_write, read)
        else:
            try:
                return self._session.ticket(call, endpoint, is_write, read())
            except Error as why:
                report(call, why, endpoint)
                status = -1
        return ScatterTransferTicket(lambda _: status)

    return method


class Transfers:
    _session: Session = NO_SESSION

    transfer_sync_read, transfer_sync_write = _pair("transfer_sync_{}", _one, _sync)
    _, transfer_submit_write = _pair("transfer_submit_{}", _one, _async)
    del _
    batch_transfer_sync_read, batch_transfer_sync_write = _pair(
        "batch_transfer_sync_{}", _many, _sync, Spans.of_sequences
    )
    batch_transfer_async_read, batch_transfer_async_write = _pair(
        "batch_transfer_async_{}", _many, _async, Spans.of_sequences
    )
    batch_transfer_sync_read_arrays, batch_transfer_sync_write_arrays = _pair(
        "batch_transfer_sync_{}_arrays", _many, _sync, Spans.of_arrays
    )
    batch_transfer_async_read_arrays, batch_transfer_async_write_arrays = _pair(
        "batch_transfer_async_{}_arrays", _many, _async, Spans.of_arrays
    )
    batch_transfer_sync_read_pages, batch_transfer_sync_write_pages = _pair("batch_transfer_sync_{}_pages", _pages)
    transfer_read_on_cuda, transfer_write_on_cuda = _pair("transfer_{}_on_cuda", _one_on_cuda)
    batch_transfer_read_on_cuda, batch_transfer_write_on_cuda = _pair("batch_transfer_{}_on_cuda", _many_on_cuda)
    submit_scatter_read, submit_scatter_write = _pair("submit_scatter_{}", _scatter, False)
    scatter_transfer_sync_read_with_ticket, scatter_transfer_sync_write_with_ticket = _pair(
        "scatter_transfer_sync_{}_with_ticket", _scatter, True
    )

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: values.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        how = Spans.one, buffer, peer_buffer_address, length
        return _sync(self._session, "transfer_sync", target_hostname, _is_write(opcode), *how, notice=_notice(notify))

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        opcode: values.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        how = _is_write(opcode), Spans.of_sequences, buffers, peer_buffer_addresses, lengths
        return _sync(self._session, "batch_transfer_sync", target_hostname, *how, notice=_notice(notify))

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        opcode: values.TransferOpcode,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        _check_hints(transport_hint, nic_hint)
        how = _is_write(opcode), Spans.of_sequences, buffers, peer_buffer_addresses, lengths
        return _async(self._session, "batch_transfer_async", target_hostname, *how)

    def transfer_check_status(self, batch_id: int, /) -> int:
        """0 while any request runs; then 1 if all completed, and else -1. Both of those free the batch."""
        try:
            return int(self._session.poll(unsigned(batch_id)))
        except Error as why:
            report("transfer_check_status", why)
            return -1

    def get_batch_transfer_status(self, batch_ids: _Numbers, /) -> int:
        """Waits for all the batches, and frees them."""
        try:
            failures = self._session.finish([unsigned(batch_id) for batch_id in batch_ids])
        except Error as why:
            failures = [why]
        for failure in failures:
            report("get_batch_transfer_status", failure)
        return -1 if failures else 0

    def get_notifies(self) -> list[TransferNotify]:
        try:
            notices = self._session.engine.take_notices()
        except Error as why:
            report("get_notifies", why)
            return []
        return [TransferNotify(name.decode(errors="replace"), msg.decode(errors="replace")) for name, msg in notices]

    def send_probe(self, peer_server_name: str) -> int:
        """0 if the peer answers now."""
        return result_code("send_probe", lambda: self._session.engine.probe(peer_server_name))
