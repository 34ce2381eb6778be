"""`mooncake.engine.TransferEngine`: starting it, and its memory."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from .. import _native
from .._errors import Error, InvalidArgument
from .._native import text, unsigned
from . import stock, values
from .session import NO_SESSION, Session, report, result_code
from .transfers import Transfers

_NO_STORE = "P2PHANDSHAKE"


def _bytes_at(address: int, length: int) -> "ctypes.Array[ctypes.c_char]":
    if address == 0:
        raise InvalidArgument("the address is 0; check that allocate_managed_buffer succeeded")
    return (ctypes.c_char * length).from_address(address)


class TransferEngine(Transfers):
    """Mooncake's engine, on Weir. A failure gives Mooncake's result code, and its cause goes to the log."""

    TransferOpcode = values.TransferOpcode
    _has_explained_sharing = False
    #: Managed buffers outlast a second `initialize`, as in stock.
    _earlier_buffers: tuple[object, ...] = ()

    def initialize(self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, /) -> int:
        return self._start("initialize", local_hostname, metadata_server, protocol, device_name)

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, metadata_type: str, /
    ) -> int:
        return self._start("initialize_ext", local_hostname, metadata_server, protocol, device_name, metadata_type)

    def _start(self, call: str, name: str, metadata: str, protocol: str, nics: str | None, *store_type: str) -> int:
        arguments = [text(value) for value in (name, metadata, protocol, "" if nics is None else nics, *store_type)]
        name, metadata, protocol, nics, *kinds = arguments
        if self._session is not NO_SESSION:
            self._earlier_buffers += tuple(self._session.engine.close())
        self._session = NO_SESSION
        stock.take_back(self)
        if reason := stock.reason_for(protocol):
            return self._hand_over(call, reason, arguments)
        if kinds and kinds[0] and metadata != _NO_STORE and "://" not in metadata:
            metadata = f"{kinds[0]}://{metadata}"
        try:
            self._session = Session(name, metadata, nics)
            if protocol.strip().lower() in stock.NVLINK_PROTOCOLS:
                self._session.engine.install_nvlink()
        except Error as why:
            report(call, why)
            return -1
        return 0

    def _hand_over(self, call: str, reason: str, arguments: list[str]) -> int:
        try:
            engine = stock.hand_over(self, TransferEngine)
        except ImportError as why:
            report(call, Error(f"{reason}, for which Weir has no link. It needs stock Mooncake, and {why}"))
            return -1
        _native.warn(f"stock Mooncake serves the engine {arguments[0]}, and not Weir, because {reason}")
        return int(getattr(engine, call)(*arguments))

    def get_rpc_port(self) -> int:
        try:
            return self._session.engine.rpc_port
        except Error as why:
            report("get_rpc_port", why)
            return 0

    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        if remote_accessible is not None and not hasattr(remote_accessible, "__bool__"):
            raise TypeError(f"remote_accessible must be True or False, not {remote_accessible!r}")
        region = [buffer_addr], [capacity], location, bool(remote_accessible)
        return result_code("register_memory", lambda: self._session.engine.register(*region))

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Registers all the ranges, or none."""
        regions = buffer_addresses, capacities, location, True
        return result_code("batch_register_memory", lambda: self._session.engine.register(*regions))

    def unregister_memory(self, buffer_addr: int, /) -> int:
        """A fence: on return nothing touches the region again."""
        return result_code("unregister_memory", lambda: self._session.engine.unregister([buffer_addr]))

    def batch_unregister_memory(self, buffer_addresses: Sequence[int], /) -> int:
        return result_code("batch_unregister_memory", lambda: self._session.engine.unregister(buffer_addresses))

    def allocate_managed_buffer(self, length: int, /) -> int:
        try:
            return self._session.managed.allocate(unsigned(length))
        except Error as why:
            report("allocate_managed_buffer", why)
            return 0

    def free_managed_buffer(self, user_tensor: int, length: int, /) -> int:
        unsigned(length)
        return result_code("free_managed_buffer", lambda: self._session.managed.free(unsigned(user_tensor)))

    def write_bytes_to_buffer(self, dest_address: int, src_ptr: bytes | str, length: int, /) -> int:
        data, address, length = _native.as_bytes(src_ptr), unsigned(dest_address), unsigned(length)

        def write() -> None:
            if length > len(data):
                raise InvalidArgument(f"the length is {length}, but the data has {len(data)} bytes")
            _bytes_at(address, length).raw = data[:length]

        return result_code("write_bytes_to_buffer", write)

    def read_bytes_from_buffer(self, source_address: int, length: int, /) -> bytes:
        return _bytes_at(unsigned(source_address), unsigned(length)).raw

    def get_first_buffer_address(self, segment_name: str, /) -> int:
        try:
            return next((address for address, _ in self._session.engine.regions_of(segment_name)), 0)
        except Error as why:
            report("get_first_buffer_address", why)
            return 0

    def get_local_topology(self, device_name: str | None = None) -> str:
        try:
            return _native.find_nics("" if device_name is None else device_name)
        except Error as why:
            report("get_local_topology", why)
            return "{}"

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Does nothing, as in stock on any other protocol."""
        text(segment_name)
        return 0

    def get_engine(self) -> Any:
        """`None`, with which Mooncake Store starts an engine of its own."""
        if not self._has_explained_sharing:
            self._has_explained_sharing = True
            _native.warn(
                "get_engine: Mooncake Store cannot share Weir's engine, and will start a stock one of its own. vLLM's "
                "reuse_pd_transfer_engine cannot work that way: turn it off, or set WEIR_PYTHON=off",
            )
        return None

    def get_engine_ptr(self) -> int:
        """0, since callers take any other number for the address of stock's C++ engine."""
        # PG asks this in `set_transfer_engine`. Given 0, it would start its own engine on 127.0.0.1 and on every NIC.
        if (pg := sys.modules.get("mooncake.pg")) and self._session is not NO_SESSION:
            pg.set_host_ip(self._session.engine.address.rpartition(":")[0].strip("[]"))
            if self._session.nics:
                pg.set_device_filter(self._session.nics)
        return 0
