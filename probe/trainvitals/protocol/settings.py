"""Settings: one TOML file, overridden by TRAINVITALS_* variables, overridden by flags."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from trainvitals.protocol import alerting, endpoint
from trainvitals.protocol.catalogue.signals import (
    DEFAULT_SIGNALS,
    HISTOGRAM_SOURCES,
    ON_CHOSEN_STEPS,
    SIGNALS,
)
from trainvitals.protocol.proofs import STAGES
from trainvitals.protocol.selection import DEFAULT, MAX_RANKS, Bins, Selection
from trainvitals.protocol.spelling import plain_key, suggestion

SWITCH = "TRAINVITALS"
PREFIX = "TRAINVITALS_"
CONFIG_VARIABLE = "TRAINVITALS_CONFIG"
TICKET_VARIABLE = "TRAINVITALS_TICKET"
_MAX_FILE_BYTES = 1 << 20


class SettingsError(ValueError):
    """The message is one line that names the key and the value."""


class Settings(Selection, frozen=True):
    endpoint: Annotated[
        str, Meta(description="`ipc://PATH` or `tcp://HOST:PORT`. Rings lie beside an `ipc://` socket.")
    ] = msgspec.field(default_factory=endpoint.default_endpoint)
    run: Annotated[str, Meta(max_length=200, description="The run's name.")] = ""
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
    listen: Annotated[str, Meta(description="`tcp://HOST:PORT` on which to take other nodes' daemons.")] = ""
    upstream: Annotated[str, Meta(description="The `listen` address of the daemon to forward to.")] = ""
    keys: Annotated[str, Meta(description="The folder from `keygen`. TCP beyond loopback needs it.")] = ""
    backlog_megabytes: Annotated[
        int,
        Meta(
            ge=1, le=1 << 20, description="Disk for steps that wait for the root, or at the root for a node."
        ),
    ] = 1024
    shared: Annotated[
        bool, Meta(description="Let the socket's group use this daemon, each user for their own runs.")
    ] = False
    retention_days: Annotated[
        float,
        Meta(
            ge=0, le=1e5, description="Delete archive files this long after their last write. 0 never does."
        ),
    ] = 0.0
    max_series: Annotated[int, Meta(ge=500, le=10**7, description="The most series in `/metrics`.")] = 10_000
    grafana: Annotated[str, Meta(description="Grafana's URL, for `grafana push` and for annotations.")] = ""
    grafana_token_file: Annotated[
        str, Meta(description="A file with a service-account token. Else it is read from `GRAFANA_TOKEN`.")
    ] = ""
    alertmanager: Annotated[
        tuple[str, ...], Meta(description="URLs of Alertmanagers to tell of incidents.")
    ] = ()
    webhook: Annotated[tuple[str, ...], Meta(description="URLs to post incidents to, such as Slack's.")] = ()
    hang_seconds: Annotated[
        float, Meta(gt=0, le=1e6, description="How long an idle rank may stand still within a step.")
    ] = 20.0
    incident_signals: Annotated[
        tuple[str, ...], Meta(description="Signals that come on for 5 steps after a numerical incident.")
    ] = ("grad_local", "attention")

    def selection(self) -> Selection:
        return Selection(**{key: getattr(self, key) for key in Selection.__struct_fields__})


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
    return checked(sources)


def checked(sources: Iterable[tuple[str, object, str]]) -> dict[str, Any]:
    """Takes each key, its value, and what to call it in a message."""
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
    loaded = Settings(**given(config, flags, environment))
    if loaded.first_step > loaded.last_step > 0:
        raise SettingsError(f"bad setting last_step={loaded.last_step}: it is before first_step")
    for key in ("endpoint", "listen", "upstream"):
        if endpoint.leaves_the_host(address := getattr(loaded, key)) and not loaded.keys:
            raise SettingsError(
                f"bad setting {key}={address!r}: TCP beyond 127.0.0.1 needs keys; "
                "make them with `trainvitals keygen DIR` and give --keys DIR or TRAINVITALS_KEYS"
            )
    try:
        alerting.check_silences(loaded.silence, loaded.rules)
    except ValueError as error:
        raise SettingsError(f"bad setting silence: {error}") from error
    return loaded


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
        key = plain_key(spelling)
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
        raise ValueError(f"no such key{suggestion(key, _TYPES)}")
    kind = _TYPES[key].__origin__
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), value) if kind is bool else value.strip()
    if get_origin(kind) is tuple:
        value = _ITEMS.get(key, list)(_listed(value))
    converted = msgspec.convert(value, _TYPES[key], strict=False)
    return _CHECKS[key](converted) if key in _CHECKS else converted


def _listed(value: object) -> list[Any]:
    if isinstance(value, str):
        # A comma within a glob's brackets, or a space beside a range's dash, separates nothing.
        return re.findall(r"(?:\[[^\]]*\]|[^\s,;])+", re.sub(r"\s*([-:])\s*", r"\1", value))
    items = value if isinstance(value, list | tuple) else [value]
    return [item.strip() if isinstance(item, str) else item for item in items]


def _spans(items: list[Any], limit: int = alerting.LAST_STEP) -> list[tuple[int, int]]:
    spans = []
    for item in items:
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", str(item))
        if span is None or not int(span[1]) <= int(span[2] or span[1]) < limit:
            raise ValueError(f"expected numbers or ranges under {limit}, such as 0,4-7")
        spans.append((int(span[1]), int(span[2] or span[1])))
    return spans


def _ranks(items: list[Any]) -> list[int]:
    spans = [] if list(map(str.lower, map(str, items))) == ["all"] else _spans(items, MAX_RANKS)
    return sorted({rank for first, last in spans for rank in range(first, last + 1)})


def _watch(item: Any) -> dict[str, Any]:
    """A bare glob takes every stage."""
    table = (
        {plain_key(key): value for key, value in item.items()} if isinstance(item, dict) else {"glob": item}
    )
    if "stages" in table:
        table["stages"] = [plain_key(str(stage)) for stage in _listed(table["stages"])]
        for stage in set(table["stages"]).difference(STAGES):
            raise ValueError(f"no stage is called {stage!r}{suggestion(stage, STAGES)}")
    return table | ({"compare": plain_key(str(table["compare"]))} if "compare" in table else {})


def _split_bins(items: list[Any]) -> list[Any]:
    split = [item.split(":") if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, list | tuple) and len(item) in (3, 4) for item in split):
        raise ValueError("expected SIGNAL:LOW:HIGH[:BINS], such as grad:-0.01:0.01:30")
    return [[plain_key(str(name)), float(low), float(high), *rest] for name, low, high, *rest in split]


def _histograms(all_bins: tuple[Bins, ...]) -> tuple[Bins, ...]:
    for bins in all_bins:
        if bins.signal not in HISTOGRAM_SOURCES:
            raise ValueError(f"{bins.signal!r} has no histogram{suggestion(bins.signal, HISTOGRAM_SOURCES)}")
        if not 0 < bins.high - bins.low < math.inf:
            raise ValueError(f"the range of {bins.signal} must be finite, and rise")
    if len({bins.signal for bins in all_bins}) < len(all_bins):
        raise ValueError("a signal can have only one histogram")
    return all_bins


def _signals(names: tuple[str, ...]) -> tuple[str, ...]:
    sets = {
        "all": tuple(it for it in SIGNALS if it not in ON_CHOSEN_STEPS),
        "none": (),
        DEFAULT: DEFAULT_SIGNALS,
    }
    expanded = dict.fromkeys(each for name in map(plain_key, names) for each in sets.get(name, (name,)))
    for name in expanded:
        if name not in SIGNALS:
            raise ValueError(f"no signal is called {name!r}{suggestion(name, SIGNALS)}")
    return tuple(expanded)


def _address(address: str) -> str:
    host_and_port(address)
    return address


_ITEMS: dict[str, Callable[[list[Any]], list[Any]]] = {
    "ranks": _ranks,
    **dict.fromkeys(("evidence_steps", "audit_steps"), _spans),
    "watch": lambda items: list(map(_watch, items)),
    "histograms": _split_bins,
    "rules": lambda items: list(map(alerting.typed_rule, items)),
    "silence": lambda items: list(map(alerting.typed_silence, items)),
}
_CHECKS: dict[str, Callable[[Any], object]] = {
    "endpoint": endpoint.normalise,
    **dict.fromkeys(("listen", "upstream"), lambda address: address and endpoint.normalise_tcp(address)),
    "signals": _signals,
    "histograms": _histograms,
    "incident_signals": _signals,
    "rules": alerting.checked_rules,
    "metrics": _address,
}
