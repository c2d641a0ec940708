"""Settings: one TOML file, overridden by TRAINVITALS_* variables, overridden by flags."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from trainvitals.protocol import endpoint
from trainvitals.protocol.catalogue import DEFAULT_SIGNALS, SIGNALS

SWITCH = "TRAINVITALS"
PREFIX = "TRAINVITALS_"
CONFIG_VARIABLE = "TRAINVITALS_CONFIG"
TICKET_VARIABLE = "TRAINVITALS_TICKET"
_MAX_FILE_BYTES = 1 << 20


class SettingsError(ValueError):
    """The message is one line that names the key and the value."""


class Settings(Struct, frozen=True):
    endpoint: Annotated[
        str, Meta(description="`ipc://PATH` or `tcp://127.0.0.1:PORT`. Rings lie beside an `ipc://` socket.")
    ] = msgspec.field(default_factory=endpoint.default_endpoint)
    run: Annotated[str, Meta(max_length=200, description="The run's name.")] = ""
    interval: Annotated[
        int,
        Meta(
            ge=1, le=10**9, description="Periodic signals and per-tensor rows come on steps divisible by it."
        ),
    ] = 10
    signals: Annotated[tuple[str, ...], Meta(description="A comma-separated list, or `all`.")] = (
        DEFAULT_SIGNALS
    )
    compiled_taps: Annotated[
        bool, Meta(description="Read forward values inside compiled regions. Changes rounding in bf16.")
    ] = False
    fused: Annotated[bool, Meta(description="Use the fused kernels where they are installed.")] = True
    ring_megabytes: Annotated[
        int, Meta(ge=0, le=4096, description="Size of each rank's ring. 0 uses the socket alone.")
    ] = 4
    archive: Annotated[str, Meta(description="The daemon's archive folder.")] = "vitals"
    metrics: Annotated[str, Meta(description="`HOST:PORT` for `/metrics` and `/healthz`.")] = "127.0.0.1:9877"
    wait_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="How long the daemon holds a step for a late rank.")
    ] = 5.0


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def switch(environment: Mapping[str, str] = os.environ) -> bool | None:
    """Whether TRAINVITALS says on or off; None when it is unset."""
    word = environment.get(SWITCH, "").strip()
    if word and word.lower() not in _WORDS:
        raise SettingsError(f"bad setting {SWITCH}={word!r}: expected 1, true or on, or 0, false or off")
    return _WORDS.get(word.lower())


def host_and_port(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    if parts.port is None or not parts.hostname or parts.path:
        raise ValueError("expected HOST:PORT")
    return parts.hostname, parts.port


def given(
    config: Path | None = None,
    flags: Mapping[str, object] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> dict[str, Any]:
    """The checked values that some source names. Raises SettingsError."""
    sources = list(_from_environment(environment))
    if path := config or environment.get(CONFIG_VARIABLE):
        sources[:0] = _from_file(Path(path).expanduser())
    sources += [(key, value, f"--{key}") for key, value in (flags or {}).items() if value is not None]
    values = {}
    for key, value, label in sources:
        try:
            values[key] = _convert(key, value)
        except ValueError as error:
            raise SettingsError(f"bad setting {label}={value!r}: {error}") from error
    return values


def load(
    config: Path | None = None,
    flags: Mapping[str, object] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    return Settings(**given(config, flags, environment))


def _from_file(path: Path) -> Iterator[tuple[str, object, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        table = tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {path} as a UTF-8 TOML settings file: {error}") from error
    spellings: dict[str, str] = {}
    for spelling, value in table.items():
        key = spelling.strip().lower().replace("-", "_")
        if spellings.setdefault(key, spelling) != spelling:
            raise SettingsError(f"{path} gives both {spellings[key]} and {spelling}")
        yield key, value, f"in {path}: {spelling}"


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, object, str]]:
    for variable, value in environment.items():
        key = variable.removeprefix(PREFIX).lower()
        # Kubernetes sets TRAINVITALS_PORT and the like for a Service, so only near misses are errors.
        if variable.startswith(PREFIX) and value.strip() and difflib.get_close_matches(key, _TYPES, 1, 0.85):
            yield key, value, variable


def _convert(key: str, value: object) -> object:
    if key not in _TYPES:
        raise ValueError(f"no such key{_suggestion(key, _TYPES)}")
    if isinstance(value, str):
        value = value.strip()
        if key == "signals":
            value = re.findall(r"[^\s,;]+", value)
        elif _TYPES[key].__origin__ is bool:
            value = _WORDS.get(value.lower(), value)
    converted = msgspec.convert(value, _TYPES[key], strict=False)
    return _CHECKS[key](converted) if key in _CHECKS else converted


def _signals(names: tuple[str, ...]) -> tuple[str, ...]:
    lowered = tuple(name.strip().lower().replace("-", "_") for name in names)
    for name in lowered:
        if name != "all" and name not in SIGNALS:
            raise ValueError(f"no signal is called {name!r}{_suggestion(name, SIGNALS)}")
    return tuple(SIGNALS) if "all" in lowered else lowered


def _address(address: str) -> str:
    host_and_port(address)
    return address


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else f"; there are {', '.join(known)}"


_CHECKS: dict[str, Callable[[Any], object]] = {
    "endpoint": endpoint.normalise,
    "signals": _signals,
    "metrics": _address,
}
