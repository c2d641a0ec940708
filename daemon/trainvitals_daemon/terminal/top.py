"""`trainvitals top`: runs, and one run's open incidents, worst layers and ranks."""

import contextlib
import os
import re
import select
import sys
import termios
import tty
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from trainvitals.protocol.frames import Phases
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.analysis.wording import figure
from trainvitals_daemon.archive.format import RUN_FILE
from trainvitals_daemon.archive.reader import Run, last_change, runs_in
from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.status import AttemptStatus, daemons
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.source import open_source
from trainvitals_daemon.terminal.console import STYLES, plain_console
from trainvitals_daemon.terminal.glance import Glance, glance_at, latest_ranks, worst_layers
from trainvitals_daemon.text import printable

_MOST_RUNS, _MOST_INCIDENTS = 6, 4
_KEY = re.compile(rb"\x1b\[[0-9;]*.|\x1bO?.|.", re.DOTALL)
_MOVES = {b"j": 1, b"\x1b[B": 1, b"\t": 1, b"k": -1, b"\x1b[A": -1}


class _Watched(NamedTuple):
    path: Path
    # What its daemon says, while it is live.
    status: AttemptStatus | None = None


class Top:
    def __init__(self, source: Path | None, loaded: Settings) -> None:
        self._source, self._loaded = source, loaded
        self._chosen: Path | None = None
        self._paths: list[Path] = []
        self._logs: dict[Path, tuple[float, Run]] = {}
        if source is not None and not runs_in(source):
            self._open(source)

    def move(self, by: int) -> None:
        if self._chosen in self._paths:
            self._chosen = self._paths[(self._paths.index(self._chosen) + by) % len(self._paths)]

    def screen(self, height: int) -> RenderableType:
        watched = self._watched()
        self._paths = [it.path for it in watched]
        if not watched:
            return Text(
                f"No live run on {self._loaded.endpoint}, and none in {self._source or self._loaded.archive}."
            )
        self._chosen = self._chosen if self._chosen in self._paths else self._paths[0]
        at = self._paths.index(self._chosen)
        runs = _table("run", "step", "loss", "", "grad norm", "lr", "tokens/s", "last step", "open")
        details: list[RenderableType] = []
        shown = watched[max(at + 1 - _MOST_RUNS, 0) :][:_MOST_RUNS]
        for path, status in shown:
            try:
                glance = glance_at(run := self._open(path))
                runs.add_row(
                    *_run_row(glance, status),
                    style="reverse" if path == self._chosen and len(watched) > 1 else None,
                )
                if path == self._chosen:
                    details = list(_details(run, glance, status, height - len(shown) - 3)) + details
            except UserError as error:
                details.append(Text(printable(str(error)), "dim"))
        return Group(runs, *details)

    def _watched(self) -> list[_Watched]:
        """Live runs first. Without a source, those of every daemon here and of the archive."""
        answers = daemons(self._loaded.endpoint, self._loaded.keys).values()
        attempts = [it for answer in answers for it in answer.attempts if it.folder]
        live = {Path(it.folder).resolve(): it for it in attempts if not it.finished}
        served = [
            Path(it.folder) for it in attempts if self._source is None and os.access(it.folder, os.R_OK)
        ]
        archive = self._source or Path(self._loaded.archive).expanduser()
        stored = sorted([*runs_in(archive), *served], key=last_change, reverse=True)
        paths = [*live, *stored] if self._source is None else stored or [self._source]
        watched = [_Watched(path, live.get(path)) for path in dict.fromkeys(map(Path.resolve, paths))]
        return sorted(watched, key=lambda it: it.status is None)

    def _open(self, path: Path) -> Run:
        """A log is read whole, so only when it has changed."""
        if (path / RUN_FILE).exists() or not path.exists():
            return Run(path)
        path, changed = path.resolve(), last_change(path)
        if path not in self._logs or self._logs[path][0] != changed:
            self._logs[path] = changed, open_source(path)
        return self._logs[path][1]


def watch(source: Path | None, loaded: Settings, seconds: float, once: bool) -> None:
    top, console = Top(source, loaded), plain_console(soft_wrap=False)
    if once or not console.is_terminal:
        console.width = console.width if console.is_terminal else 130
        console.print(top.screen(max(console.height, 40)))
        return
    keys = Text("trainvitals top    q quits, ↑ and ↓ choose a run", "dim")
    with (
        _single_keys(),
        Live(console=console, screen=True, auto_refresh=False) as live,
        contextlib.suppress(KeyboardInterrupt),
    ):
        while True:
            live.update(Group(keys, top.screen(console.height)), refresh=True)
            if select.select([sys.stdin] * sys.stdin.isatty(), [], [], seconds)[0]:
                for pressed in _KEY.findall(os.read(sys.stdin.fileno(), 1024)) or [b"q"]:
                    if pressed in (b"q", b"Q", b"\x1b"):
                        return
                    top.move(_MOVES.get(pressed, 0))


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.stdin.isatty():
            stack.callback(termios.tcsetattr, sys.stdin, termios.TCSADRAIN, termios.tcgetattr(sys.stdin))
            tty.setcbreak(sys.stdin)
        yield


def _run_row(glance: Glance, status: AttemptStatus | None) -> list[Text]:
    severities = {incident["severity"] for incident in glance.open_incidents}
    name = glance.name + f" #{glance.attempt}" * (glance.attempt > 1) + " (live)" * (status is not None)
    figures = (glance.loss, glance.trend, glance.grad_norm, glance.lr, glance.speed, glance.age)
    count = Text(str(len(glance.open_incidents)), STYLES[min(severities, default="healthy")])
    return [*_cells([name, glance.step, *figures]), count]


def _details(run: Run, glance: Glance, status: AttemptStatus | None, height: int) -> Iterator[RenderableType]:
    incidents = glance.open_incidents
    yield _heading(f"Open incidents: {len(incidents)}, and {len(glance.incidents) - len(incidents)} ended")
    listed = incidents[:_MOST_INCIDENTS] or glance.incidents[-1:]
    for incident in listed:
        style = STYLES[incident["severity"]] if incidents else "dim"
        yield Text(
            printable("ended: " * (not incidents) + describe(incident)),
            style,
            no_wrap=True,
            overflow="ellipsis",
        )
    layers, ranks = worst_layers(run), _ranks(latest_ranks(run), status)
    # Each table has a blank line, a heading and a row of names.
    room = max(height - len(listed) - 8, 2)
    rank_rows = min(len(ranks), max(room // 2, room - len(layers)))
    if layers:
        table = _table("layer", "figure", "step", "now", "against usual")
        for it in layers[: room - rank_rows]:
            value, ratio = "not finite" if it.value is None else figure(it.value), it.ratio
            cells = _cells([it.name, it.what, it.step, value, None if ratio is None else f"{ratio:.3g}x"])
            table.add_row(*cells, style=STYLES["critical"] if it.value is None else None)
        yield from (_heading("Worst layers"), table)
    if ranks:
        table = _table("rank", "host", "now", "at step", "loss", *Phases._fields, "GiB")
        for cells in ranks[:rank_rows]:
            table.add_row(*cells)
        yield from (
            _heading(f"Ranks, the slowest first: {rank_rows} of {len(ranks)}; times in seconds"),
            table,
        )


def _ranks(rows: list[Row], status: AttemptStatus | None) -> list[list[Text]]:
    """`now` is from each rank's ring, so it shows where a rank hangs."""
    now = {it.rank: f"{it.step} {it.phase}" for it in (status.live_ranks if status else ()) if it.phase}
    table = []
    for row in rows:
        times = (None if (it := row[f"{phase}_seconds"]) is None else f"{it:.3f}" for phase in Phases._fields)
        loss, memory = None if row["loss"] is None else figure(row["loss"]), row["peak_memory_bytes"]
        cells = [row["rank"], row["host"], now.pop(row["rank"], None), row["step"], loss, *times]
        table.append(_cells([*cells, None if memory is None else f"{memory / (1 << 30):.1f}"]))
    return table + [_cells([rank, None, phase]) for rank, phase in now.items()]


def _table(*names: str) -> Table:
    text = ("run", "layer", "figure", "host", "now", "")
    columns = (Column(name, no_wrap=True, justify="left" if name in text else "right") for name in names)
    return Table(*columns, box=None, header_style="dim", pad_edge=False, padding=(0, 1, 0, 0))


def _heading(text: str) -> Text:
    return Text(f"\n{text}", "bold")


def _cells(values: Iterable[object]) -> list[Text]:
    return [Text("" if value is None else printable(str(value))) for value in values]
