"""The formats, and the choice between them by content."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainvitals_daemon.importers import (
    delimited,
    expert_freq,
    hugging_face,
    json_lines,
    json_lists,
    llmc,
    megatron,
    megatron_golden,
    msprobe,
    tensorboard,
)
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.log import Log
from trainvitals_daemon.importers.records import Record


class Importer(NamedTuple):
    recognises: Callable[[LogFile], bool]
    read: Callable[[LogFile], Iterator[Record]]


# Those that give more than steps. They are asked first.
DETAILED_IMPORTERS: dict[str, tuple[Callable[[LogFile], bool], Callable[[LogFile], Details]]] = {
    "msprobe": (msprobe.recognises, msprobe.Monitor),
    "expert-freq": (expert_freq.recognises, expert_freq.read),
}
# The first that recognises a file reads it. Printed logs come before JSON, which they often quote.
IMPORTERS = {
    "tensorboard": Importer(tensorboard.recognises, tensorboard.read),
    "megatron": Importer(megatron.recognises, megatron.read),
    "llmc-output": Importer(llmc.recognises_output, llmc.read_output),
    "llmc-log": Importer(llmc.recognises_log, llmc.read_log),
    "hugging-face": Importer(hugging_face.recognises, hugging_face.read),
    "megatron-golden": Importer(megatron_golden.recognises, megatron_golden.read),
    "json-lists": Importer(json_lists.recognises, json_lists.read),
    "csv": Importer(delimited.recognises, delimited.read),
    "jsonl": Importer(json_lines.recognises, json_lines.read),
}


def holds_log(folder: Path) -> bool:
    file = LogFile(folder)
    return bool(hugging_face.find_state(folder) or msprobe.recognises(file) or tensorboard.recognises(file))


def read_log(path: Path, all_attempts: bool = False) -> Log:
    """Of a file, or of a folder that `holds_log`."""
    file = LogFile(hugging_face.find_state(path) or path)
    for recognises, read in DETAILED_IMPORTERS.values():
        if recognises(file):
            return Log(path, file, (details := read(file)).records(), all_attempts, details)
    for importer in IMPORTERS.values():
        if importer.recognises(file):
            return Log(path, file, importer.read(file), all_attempts)
    if "\0" in file.text[:4096]:
        raise file.error("it is binary, and no TensorBoard event file; unpack it, or save it as CSV")
    raise file.error(
        "not a known log: it has no Megatron or llm.c step line, and no CSV header or JSON key "
        "that names a step or a loss"
    )
