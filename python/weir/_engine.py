"""The engine, for new programs."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from . import _native
from ._errors import InvalidArgument
from ._layouts import Layer, Layout, Numbers
from ._lending import locate
from ._native import Spans
from ._regions import Region, RemoteRegion, keeper_of
from ._streams import Stream, start_on
from ._transfers import Transfer

#: Byte offsets into the local region, byte offsets into the remote one, and lengths or one length for all.
#: Offsets that are `range` objects make a strided transfer.
Ranges = tuple[Numbers, Numbers, Numbers | int]


class Notice(NamedTuple):
    #: What the sender calls itself.
    sender: str
    message: bytes


class Engine:
    """Reads and writes its peers' regions, and serves its own. Any thread may call it.

    `name` is "host" or "host:port", as peers reach this process; with a `metadata` store it is any text.
    It uses RDMA on `nics`, or on all NICs if none is named, and else TCP and shared memory.
    """

    def __init__(self, name: str, *, metadata: str = "P2PHANDSHAKE", nics: Iterable[str] = ()) -> None:
        self._native = _native.Engine(name, metadata, nics if isinstance(nics, str) else ",".join(nics), True)

    @property
    def name(self) -> str:
        """What peers call this engine. Without a store, it has the port that the engine took."""
        return self._native.name

    def register(self, memory: Any, *, remote_accessible: bool = True) -> Region:
        """Takes a contiguous torch tensor on any device, or a writable buffer such as a numpy array."""
        return Region(self._native.lend(*locate(memory), bool(remote_accessible)))

    def regions_of(self, peer: str) -> list[RemoteRegion]:
        """Asks a peer for its regions, which come in order of registration."""
        return [RemoteRegion(peer, address, nbytes) for address, nbytes in self._native.regions_of(peer)]

    def read(
        self,
        local: Region,
        remote: RemoteRegion,
        ranges: Ranges | None = None,
        *,
        notice: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies `ranges`, or else the whole region, from `remote` to `local`.

        The peer then gets `notice`. After `timeout` seconds the transfer is cancelled, and this raises `Timeout`.
        """
        self._move(self._native.transfer, False, local, remote, ranges, notice, timeout)

    def write(
        self,
        local: Region,
        remote: RemoteRegion,
        ranges: Ranges | None = None,
        *,
        notice: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `read`, but from `local` to `remote`."""
        self._move(self._native.transfer, True, local, remote, ranges, notice, timeout)

    def start_read(
        self,
        local: Region,
        remote: RemoteRegion,
        ranges: Ranges | None = None,
        *,
        notice: bytes | None = None,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """As `read`, but returns at once.

        With a CUDA `stream`, no byte moves until that has finished the work that it has now, and there can be a
        `timeout`, which counts from this call.
        """
        return Transfer(self._move(self._starter(stream, timeout), False, local, remote, ranges, notice))

    def start_write(
        self,
        local: Region,
        remote: RemoteRegion,
        ranges: Ranges | None = None,
        *,
        notice: bytes | None = None,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """As `start_read`, but from `local` to `remote`."""
        return Transfer(self._move(self._starter(stream, timeout), True, local, remote, ranges, notice))

    def layout(self, layers: Iterable[Layer]) -> Layout:
        """Checks the layers of a paged cache, here and at one peer. Its transfers then take only page numbers."""
        return Layout(self._native, layers)

    def notify(self, peer: str, message: bytes) -> None:
        """Returns once the notice is in the peer's inbox."""
        self._native.notify(peer, self.name, message)

    def take_notices(self) -> list[Notice]:
        """Those that have arrived, in order."""
        return [Notice(sender.decode(errors="replace"), message) for sender, message in self._native.take_notices()]

    def fence(self, peer: str) -> None:
        """On return, no write that this Weir peer had already started can land here."""
        self._native.fence(peer)

    def metrics(self) -> dict[str, Any]:
        """The figures of each link, NIC and peer."""
        report: dict[str, Any] = json.loads(self._native.metrics(False))
        return report

    def prometheus_metrics(self) -> str:
        return self._native.metrics(True)

    def close(self) -> None:
        """Fails every transfer, and closes every region."""
        self._native.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weir.Engine {self.name}{', closed' if self._native.is_closed else ''}>"

    def _starter(self, stream: Stream | None, timeout: float | None) -> Callable[..., _native.Batch]:
        name = start_on(stream, timeout)
        if name is None:
            return self._native.begin
        return lambda peer, is_write, spans, notice: _native.begin_on_stream(
            self._native, peer, is_write, spans, notice, name, timeout
        )

    def _move(
        self,
        call: Any,
        is_write: bool,
        local: Region,
        remote: RemoteRegion,
        ranges: Ranges | None,
        notice: bytes | None,
        *timeout: float | None,
    ) -> Any:
        _keeper, loan = keeper_of(local, self._native), local._loan
        peer, address, nbytes = remote
        if ranges is not None:
            spans = Spans.within([((loan.address, loan.nbytes), (address, nbytes), *ranges)])
        elif nbytes == loan.nbytes:
            spans = Spans.one(loan.address, address, nbytes)
        else:
            raise InvalidArgument(f"the local region has {loan.nbytes} bytes and the remote one {nbytes}; pass ranges")
        return call(peer, is_write, spans, None if notice is None else (self.name, notice), *timeout)
