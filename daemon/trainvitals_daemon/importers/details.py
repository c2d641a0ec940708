"""What a log may hold besides its steps: rows of the per-layer tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from trainvitals_daemon.archive.format import CSV_TABLES
from trainvitals_daemon.importers.records import Record


@dataclass
class Details:
    """Each frame is in order of attempt and step, and has only the columns that the log gives."""

    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    steps: list[Record] = field(default_factory=list)

    def records(self) -> Iterator[Record]:
        return iter(self.steps)

    def signals(self, table: str) -> list[str]:
        return sorted(self.frames[table]["signal"].unique()) if table in self.frames else []

    def chunks(self, table: str, signals: tuple[str, ...], span: range) -> Iterator[pl.DataFrame]:
        """They may reach beyond `span`."""
        if table in self.frames:
            rows = self.frames[table]
            yield rows.filter(pl.col("signal").is_in(signals)) if signals and table in CSV_TABLES else rows
