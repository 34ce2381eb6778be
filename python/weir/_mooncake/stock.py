"""Hands an engine to stock Mooncake, for the protocols that Weir lacks."""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from weir_hook import find_stock

from .values import ScatterTransferTicket, TransferNotify, TransferOpcode

NVLINK_PROTOCOLS = ("nvlink", "nvlink_intra")
_OWN_PROTOCOLS = ("rdma", "tcp", "", *NVLINK_PROTOCOLS)
_VARIABLES = ("MC_FORCE_MNNVL", "MC_FORCE_SHM", "MC_USE_TENT", "MC_USE_TEV1")


def reason_for(protocol: str) -> str | None:
    """Why stock must serve this engine, if it must."""
    if protocol.strip().lower() not in _OWN_PROTOCOLS:
        return f"the protocol is {protocol!r}"
    return next((f"{name} is set" for name in _VARIABLES if name in os.environ), None)


@functools.cache
def load() -> ModuleType:
    """Stock's module, under another name. The `ImportError` reads on from "and"."""
    found = find_stock("mooncake.engine", sys.modules["mooncake"].__path__)
    if not (found and found.origin):
        raise ImportError("that is not installed; run `pip install mooncake-transfer-engine`")
    # An extension module's last name must stay.
    name = "mooncake._stock.engine"
    spec = spec_from_loader(name, ExtensionFileLoader(name, found.origin))
    assert spec and spec.loader
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as why:
        raise ImportError(f"that cannot be loaded: {why}") from None
    return module


def _for_stock(value: Any) -> Any:
    if isinstance(value, TransferOpcode):
        return load().TransferOpcode(int(value))
    return load().TransferNotify(value.name, value.msg) if isinstance(value, TransferNotify) else value


def _converting(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*values: Any, **named: Any) -> Any:
        result = method(*map(_for_stock, values), **{name: _for_stock(value) for name, value in named.items()})
        if isinstance(result, list):
            return [TransferNotify(notice.name, notice.msg) for notice in result]
        return ScatterTransferTicket(result.drain) if hasattr(result, "drain") else result

    return call


def _forward(engine: Any, name: str) -> Any:
    """Raises `AttributeError` for what stock's release lacks, since the servers test for methods by name."""
    if name.startswith("_"):
        raise AttributeError(f"{type(engine).__name__!r} object has no attribute {name!r}")
    method = getattr(engine._stock, name)
    has_our_values = "scatter" in name or name in (
        "transfer_sync",
        "batch_transfer_sync",
        "batch_transfer_async",
        "get_notifies",
    )
    return _converting(method) if has_our_values else method


@functools.cache
def _forwarding(base: type, own: type) -> type:
    """A class between `base` and a user's subclass, whose calls through `super()` must reach stock too."""
    names = [name for name in dir(base) if name.islower() and not name.startswith(("_", "initialize"))]
    members = {name: property(functools.partial(_forward, name=name)) for name in names}
    forwarding = type(base.__name__, (base,), {**members, "__getattr__": _forward, "_own_class": own})
    return forwarding if own is base else type(own.__name__, (own, forwarding), {})


def hand_over(engine: Any, base: type) -> Any:
    """Changes the object's class, so that an engine which stays Weir's pays nothing for the choice."""
    engine._stock = load().TransferEngine()
    engine.__class__ = _forwarding(base, engine.__class__)
    return engine._stock


def take_back(engine: Any) -> None:
    """Undoes `hand_over`, if that has been done."""
    engine.__class__ = getattr(engine, "_own_class", type(engine))
    engine._stock = None
