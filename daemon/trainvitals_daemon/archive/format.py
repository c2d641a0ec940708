"""The archive's names and encodings, shared by its writer, its reader and `export`."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.frames import StepSource
from trainvitals_daemon.errors import UserError

VERSION = 1
RUN_FILE = "run.json"
ATTEMPTS = "attempts"
NODES = "nodes"
# In a node's folder: the detectors' state of an attempt that is not over.
STATE_PREFIX = ".state-"
# Flat and long, so CSV, in a folder per signal. The other tables are JSONL.
CSV_TABLES = ("tensors", "partial_tensors", "grad_local", "micro_batches")
# Those of their columns that hold the user's text.
NAME_COLUMNS = ("name", "layer", "stack", "part")
# Those that a segment may lack, and which are then empty.
LATER_COLUMNS = ("stack", "part", "weight_ratio")

_TYPES = {"int": pl.Int64(), "float": pl.Float64(), "text": pl.String(), "bool": pl.Boolean()}
_SEGMENT = re.compile(r"(\d+)-(\d+)(?:\.steps-(\d+)-(\d+))?\.(?:csv|jsonl)(?:\.gz)?")
# What a spreadsheet would run as a formula, and the quote that stops it.
FORMULA = re.compile(r"^([=+\-@'\t\r])")


class RunFile(msgspec.Struct):
    format: int
    run: str = ""
    # The user whose job began it.
    owner: int | None = None


class AttemptFile(msgspec.Struct):
    """What a daemon needs to know a launch again, and a reader to trust its step numbers."""

    attempt: int
    launch: str
    rollbacks: int
    world_size: int
    step_source: StepSource
    started: float
    joined: float
    numbered_from: int = 0


class Segment(NamedTuple):
    attempt: int
    number: int
    # In the name of a closed segment only.
    first_step: int | None
    last_step: int | None
    path: Path


def segments_in(folder: Path) -> list[Segment]:
    """While one is being compressed, both copies exist; only the compressed one is listed."""
    found = {}
    for path in sorted(folder.glob("*"), key=lambda path: path.suffix == ".gz"):
        if match := _SEGMENT.fullmatch(path.name):
            key = int(match[1]), int(match[2])
            first, last = (int(it) if it else None for it in match.group(3, 4))
            found[key] = Segment(*key, first, last, path)
    return sorted(found.values(), key=lambda segment: segment[:2])


def forwarder_mark(endpoint: str) -> str:
    """Ends the folder's name for a daemon that forwards, so that it shares that folder with no other."""
    return f".node-{hashlib.sha256(endpoint.encode()).hexdigest()[:8]}"


def is_forwarder(node: Path) -> bool:
    """Its root has the whole rows."""
    return re.fullmatch(r".+\.node-\w{8}", node.name) is not None


def read_run_file(folder: Path) -> RunFile:
    """Raises OSError if there is none, and UserError if this release cannot use the run."""
    try:
        run = msgspec.json.decode((folder / RUN_FILE).read_bytes(), type=RunFile)
    except msgspec.DecodeError as error:
        raise UserError(f"{folder / RUN_FILE} is damaged: {error}") from error
    if run.format != VERSION:
        raise UserError(
            f"{folder} has archive format {run.format}, and this release knows {VERSION}; upgrade trainvitals"
        )
    return run


def read_attempts(folder: Path) -> list[AttemptFile]:
    paths = sorted((folder / ATTEMPTS).glob("[0-9]*.json"))
    try:
        return [msgspec.json.decode(data, type=AttemptFile) for data in map(Path.read_bytes, paths) if data]
    except msgspec.DecodeError as error:
        raise UserError(f"a file in {folder / ATTEMPTS} is damaged: {error}") from error


def schema(table: str) -> dict[str, pl.DataType]:
    """Of the columns that hold one value each."""
    return {name: _TYPES[column.kind] for name, column in TABLES[table].items() if column.kind in _TYPES}


def json_line(row: dict[str, Any]) -> bytes:
    return msgspec.json.encode(strict(row)) + b"\n"


def strict(value: Any) -> Any:
    """JSON has no non-finite numbers, and null means unknown."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list) else value


def quote_formulas(text: pl.Expr) -> pl.Expr:
    return text.str.replace(FORMULA.pattern, "'$1")


def unquote_formulas(text: pl.Expr) -> pl.Expr:
    return text.str.strip_prefix("'")
