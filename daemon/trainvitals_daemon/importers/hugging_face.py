"""The trainer_state.json of Hugging Face's Trainer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainvitals_daemon.importers.columns import tidy
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record, records_of_objects

_FILE = "trainer_state.json"


def find_state(folder: Path) -> Path | None:
    """In a checkpoint, else in the latest checkpoint of an output folder."""
    if (folder / _FILE).is_file():
        return folder / _FILE
    states = folder.glob(f"checkpoint-[0-9]*/{_FILE}")
    return max(states, key=lambda path: (len(path.parent.name), path.parent.name), default=None)


def recognises(file: LogFile) -> bool:
    return isinstance(_history(file), list)


def read(file: LogFile) -> Iterator[Record]:
    # The closing entry's train_loss is a mean over the whole run.
    return (record for record in records_of_objects(file, _history(file)) if "train_runtime" not in record[1])


def _history(file: LogFile) -> Any:
    fields = file.document.items() if isinstance(file.document, dict) else ()
    return next((value for name, value in fields if tidy(name) == "log_history"), None)
