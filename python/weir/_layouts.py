"""A paged cache, here and at one peer, described once for all its transfers."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, cast

from . import _native
from ._errors import InvalidArgument
from ._native import unsigned
from ._regions import Region, RemoteRegion, keeper_of
from ._streams import Stream, start_on
from ._transfers import Transfer

#: A list, a numpy array or any other sequence of whole numbers.
Numbers = Collection[int]
#: One layer, a range of them, or None for all.
Layers = int | range | None


class Pool(NamedTuple):
    """One side of a layer. Piece i of page n is at `offset + n * page_stride + i * piece_stride` in the region."""

    region: Region | RemoteRegion
    page_count: int
    page_stride: int
    offset: int = 0
    piece_stride: int = 0


class Layer(NamedTuple):
    """Moving one of its pages moves `piece_count` pieces of `piece_bytes` bytes."""

    local: Pool
    remote: Pool
    piece_bytes: int
    piece_count: int = 1


def _place(name: str, pool: Pool, region: RemoteRegion, layer: Layer) -> tuple[int, int, int, int]:
    """Gives the pool by its address, once it is known to lie inside its region."""
    # As Python's own numbers, because numpy's can wrap around.
    numbers = *pool[1:], *layer[2:], *region[1:]
    pages, page_stride, offset, piece_stride, piece_bytes, pieces, address, nbytes = map(unsigned, numbers)
    end = offset + (pages - 1) * page_stride + (pieces - 1) * piece_stride + piece_bytes
    if end > nbytes:
        raise InvalidArgument(f"{name} pages end at byte {end}, but their region has only {nbytes}; check page_count")
    return address + offset, pages, page_stride, piece_stride


class Layout:
    """`Engine.layout` makes it. It stops working once one of its local regions is closed."""

    def __init__(self, engine: _native.Engine, layers: Iterable[Layer]) -> None:
        rows, peers, keepers = [], set(), []
        for number, layer in enumerate(layers):
            here, there = cast(Region, layer.local.region), layer.remote.region
            keepers.append(keeper_of(here, engine))
            if isinstance(there, Region):
                raise TypeError(f"layer {number}: the remote pool needs a RemoteRegion; pass the region's `remote`")
            there = RemoteRegion(*there)
            peers.add(there.peer)
            local = _place(f"layer {number}: the local", layer.local, here.remote, layer)
            remote = _place(f"layer {number}: the remote", layer.remote, there, layer)
            rows.append((local, remote, layer.piece_bytes, layer.piece_count))
        if len(peers) != 1:
            raise InvalidArgument(f"the layers name {len(peers)} peers; give a layout one or more layers of one peer")
        self._native = _native.Layout(engine, peers.pop(), rows)
        self._sender, self._layer_count = engine.name, len(rows)

    def read(
        self,
        local_pages: Numbers,
        remote_pages: Numbers,
        *,
        layers: Layers = None,
        notice: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies each of `remote_pages` to its partner in `local_pages`. The rest is as in `Engine.read`."""
        self._native.transfer(False, *self._request(local_pages, remote_pages, layers, notice), timeout)

    def write(
        self,
        local_pages: Numbers,
        remote_pages: Numbers,
        *,
        layers: Layers = None,
        notice: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `read`, but from the local pages to the remote ones."""
        self._native.transfer(True, *self._request(local_pages, remote_pages, layers, notice), timeout)

    def start_read(
        self,
        local_pages: Numbers,
        remote_pages: Numbers,
        *,
        layers: Layers = None,
        notice: bytes | None = None,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """As `read`, but returns at once. `stream` and `timeout` are as in `Engine.start_read`."""
        request = self._request(local_pages, remote_pages, layers, notice)
        return Transfer(self._native.begin(False, *request, start_on(stream, timeout), timeout))

    def start_write(
        self,
        local_pages: Numbers,
        remote_pages: Numbers,
        *,
        layers: Layers = None,
        notice: bytes | None = None,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """As `write`, but returns at once. `stream` and `timeout` are as in `Engine.start_read`."""
        request = self._request(local_pages, remote_pages, layers, notice)
        return Transfer(self._native.begin(True, *request, start_on(stream, timeout), timeout))

    def close(self) -> None:
        """Dropping it does the same. Transfers that have started go on."""
        self._native.close()

    def __enter__(self) -> "Layout":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(
        self, local: Numbers, remote: Numbers, layers: Layers, notice: bytes | None
    ) -> tuple[tuple[Numbers, Numbers, int, int], tuple[str, bytes] | None]:
        if not isinstance(layers, range):
            layers = range(self._layer_count) if layers is None else range(layers, layers + 1)
        if layers.step != 1 or not 0 <= layers.start < layers.stop <= self._layer_count:
            raise InvalidArgument(f"cannot move the layers {layers}; choose a run of range(0, {self._layer_count})")
        return (local, remote, layers.start, len(layers)), None if notice is None else (self._sender, notice)
