"""What an earlier daemon has archived of an attempt, so that replayed frames are not written twice."""

import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.reader import _whole_lines
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.scalars import Row

MAX_STEPS = 1 << 16

# A row that is `apart` has something that the old one lacks, but too little else to take its place.
Novelty: TypeAlias = Literal["new", "same", "less", "apart"]

_log = logging.getLogger(__name__)


class Extent(NamedTuple):
    """How much a row of `steps` knows."""

    missing_ranks: frozenset[int]
    columns: frozenset[str]

    @classmethod
    def of(cls, row: Row) -> "Extent":
        known = (
            name for name, value in row.items() if value is not None and name not in ("attempt", "revision")
        )
        return cls(frozenset(row["missing_ranks"]), frozenset(known))

    def against(self, old: "Extent") -> Novelty:
        if self.missing_ranks != old.missing_ranks and len(self.missing_ranks) <= len(old.missing_ranks):
            return "new"
        if self.missing_ranks == old.missing_ranks and self.columns >= old.columns:
            return "new" if self.columns > old.columns else "same"
        whole = {name for name in self.columns if not name.startswith("partial_")}
        return "less" if self.missing_ranks >= old.missing_ranks and whole <= old.columns else "apart"


def read_tail(node_folder: Path, attempt: int) -> dict[int, tuple[int, Extent]]:
    """The latest steps, each with its revision."""
    tail: dict[int, tuple[int, Extent]] = {}
    extents: dict[Extent, Extent] = {}
    segments = [it for it in format.segments_in(node_folder / "steps") if it.attempt == attempt]
    for segment in reversed(segments):
        try:
            lines = _whole_lines(segment)
            for row in reversed(msgspec.json.Decoder(dict[str, Any]).decode_lines(lines)):
                extent = Extent.of(row)
                tail.setdefault(row["step"], (row["revision"], extents.setdefault(extent, extent)))
            if (
                segment is segments[-1]
                and segment.first_step is None
                and segment.path.stat().st_size > len(lines)
            ):
                _log.warning("%s ends in a torn line, which readers ignore", segment.path)
        except (UserError, OSError, ValueError, KeyError, TypeError) as error:
            _log.warning("cannot tell what %s holds: %s", segment.path, error)
        if len(tail) >= MAX_STEPS:
            break
    return tail
