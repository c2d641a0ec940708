"""A console that takes names for text, and the progress of a long read."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from trainvitals_daemon.archive.reader import Run

STYLES = {"healthy": "green", "unknown": "bold", "warning": "yellow", "critical": "bold red"}
_QUIET_SECONDS = 5
_WIDTH_OF_A_FILE = 160


def plain_console(stderr: bool = False, soft_wrap: bool = True) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=soft_wrap)


def wide_console() -> Console:
    console = plain_console(soft_wrap=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    return console


@contextlib.contextmanager
def progress(runs: Sequence[Run], spinner: bool = True) -> Iterator[None]:
    """On standard error: a spinner in a terminal, and elsewhere a line every few seconds."""
    console, files, told = plain_console(stderr=True), 0, time.monotonic()
    status = console.status("reading")
    spins = spinner and console.is_terminal

    def on_segment(table: str, step: int | None) -> None:
        nonlocal files, told
        files += 1
        words = f"reading {table}{'' if step is None else f' from step {step:,}'} ({files:,} files so far)"
        if spins:
            status.update(Text(words))
        elif time.monotonic() - told > _QUIET_SECONDS:
            told = time.monotonic()
            console.print(words)

    for run in runs:
        run.on_segment = on_segment
    with status if spins else contextlib.nullcontext():
        yield
