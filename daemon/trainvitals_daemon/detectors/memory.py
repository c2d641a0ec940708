"""Detectors' state as msgpack, so that it outlives a daemon. Only their own classes can be made from it."""

import sys
import zlib
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_OWN = (f"{__package__}.", "trainvitals.protocol.alerting")
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def dumps(state: object) -> bytes:
    return msgspec.msgpack.encode((_stamp(), _flattened(state)))


def loads(data: bytes) -> Any:
    """None for what is damaged, or was written by other code than this."""
    try:
        stamp, state = msgspec.msgpack.decode(data)
        return _restored(state) if stamp == _stamp() else None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


@cache
def _stamp() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _flattened(value: Any) -> Any:
    """Whatever is not a plain scalar becomes a list that starts with what it was."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if kind is np.ndarray:
        return ["array", value.shape, value.astype("<f8").tobytes()]
    if kind is deque:
        return ["deque", value.maxlen, *map(_flattened, value)]
    if isinstance(value, dict):
        return ["dict", *([_flattened(key), _flattened(item)] for key, item in value.items())]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_flattened, value)]
    names = getattr(kind, "_fields", None) or getattr(kind, "__slots__", None) or vars(value)
    return [
        "object",
        kind.__module__,
        kind.__name__,
        {name: _flattened(getattr(value, name)) for name in names},
    ]


def _restored(flat: Any) -> Any:
    if not isinstance(flat, list):
        return flat
    match flat:
        case ["array", shape, data]:
            return np.frombuffer(data, "<f8").reshape(shape).copy()
        case ["deque", length, *items]:
            return deque(map(_restored, items), length)
        case ["dict", *pairs]:
            return {_restored(key): _restored(item) for key, item in pairs}
        case ["object", module, name, fields]:
            return _instance(module, name, {key: _restored(item) for key, item in fields.items()})
    return _COLLECTIONS[flat[0]](map(_restored, flat[1:]))


def _instance(module: str, name: str, fields: dict[str, Any]) -> Any:
    kind = vars(sys.modules[module])[name]
    if not (isinstance(kind, type) and kind.__module__.startswith(_OWN)):
        raise TypeError(f"{name} is no part of a detector")
    if issubclass(kind, tuple | msgspec.Struct):
        return kind(**fields)
    instance: object = object.__new__(kind)
    for key, value in fields.items():
        setattr(instance, key, value)
    return instance
