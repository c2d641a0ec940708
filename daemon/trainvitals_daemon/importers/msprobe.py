"""What msprobe's TrainerMon writes as CSV: a folder per rank, with files like grad_reduced_0-0.csv."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from trainvitals_daemon.archive.columns import BLOCK_IN_NAME
from trainvitals_daemon.archive.reader import ALL_STEPS
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.importers.file import TORN, LogFile
from trainvitals_daemon.importers.records import Record


class _Kind(NamedTuple):
    signal: str
    # msprobe counts from 0, and reads the optimizer's state before the step: the result of the one before.
    shift: int = 1
    table: str = "tensors"


_KINDS = {
    "grad_reduced": _Kind("grad"),
    "grad_unreduced": _Kind("grad_local", table="grad_local"),
    "actv": _Kind("activation"),
    "actv_grad": _Kind("activation_grad"),
    "param_updated": _Kind("param"),
    "param_origin": _Kind("param_origin"),
    "exp_avg": _Kind("exp_avg", shift=0),
    "exp_avg_sq": _Kind("exp_avg_sq", shift=0),
}
_INPUTS = {"activation": "activation_input", "activation_grad": "activation_input_grad"}
_FILE = re.compile(r"(\w+)_(\d+)-(\d+)\.csv")
_RANK = re.compile(r"(?:^|-)rank(\d+)(?:-|$)")
_FIGURES = ("norm", "min", "max", "mean", "zeros", "nans")
_SIDE = r"\.(input|output)(_\d+)?$"
_BYTES_AT_ONCE = 16 << 20


class _File(NamedTuple):
    first: int
    last: int
    rank: int
    kind: _Kind
    path: Path


def recognises(file: LogFile) -> bool:
    return bool(_rank_folders(file.path)) if file.path.is_dir() else _kind_of(file.path) is not None


class Monitor(Details):
    """Reads some steps' files at a time, so that a long run is never all in memory."""

    def __init__(self, file: LogFile) -> None:
        super().__init__()
        self._file = file
        if not file.path.is_dir():
            raise file.error(
                f"it is one of msprobe's files; give the folder, {file.path.absolute().parents[1]}"
            )
        ranks: dict[int, Path] = {}
        for folder in _rank_folders(file.path):
            if ranks.setdefault(rank := _rank_of(folder), folder) != folder:
                both = f"{ranks[rank].name} and {folder.name}"
                raise file.error(f"{both} are both of rank {rank}; keep each launch in a folder of its own")
        self._files = sorted(it for rank, folder in ranks.items() for it in self._listed(folder, rank))
        beside = _rank_folders(file.path.absolute().parent) if file.path in ranks.values() else []
        self._is_whole = sorted(ranks) == list(range(len(ranks))) and len(beside) <= 1
        self._ranks = len(ranks)
        if not self._is_whole:
            file.note("some ranks' folders are not among those given, so the figures are in partial_tensors")
        elif len(ranks) > 1:
            file.note(
                "ranks with equal figures were taken for replicas, and the others for shards or batches"
            )

    def records(self) -> Iterator[Record]:
        """msprobe may watch only some parameters, so their norm is never called the model's."""
        for rows in self._pooled(tuple({it.kind.signal for it in self._files}), ALL_STEPS):
            gradients = pl.col("norm").filter(pl.col("signal") == "grad")
            square = pl.when(gradients.count() > 0).then((gradients**2).sum())
            for step, norm in rows.group_by("step").agg(square.sqrt()).sort("step").iter_rows():
                yield step, {"attempt": 1.0} | ({} if norm is None else {"partial_grad_norm": norm})

    def signals(self, table: str) -> list[str]:
        return sorted(
            {signal for chunk in self.chunks(table, (), ALL_STEPS) for signal in chunk["signal"].unique()}
        )

    def chunks(self, table: str, signals: tuple[str, ...], span: range) -> Iterator[pl.DataFrame]:
        if table not in ("tensors", "partial_tensors", "grad_local"):
            return
        kinds = [it.signal for it in _KINDS.values() if (it.table == "grad_local") == (table == "grad_local")]
        wanted = tuple(it for it in kinds if not signals or it in signals or _INPUTS.get(it) in signals)
        for rows in self._pooled(wanted, span):
            if table != "grad_local":
                rows = rows.filter(pl.col("whole") == (table == "tensors"))
            if len(rows := rows.filter(pl.col("signal").is_in(signals)) if signals else rows):
                yield _as_ours(rows)

    def _listed(self, folder: Path, rank: int) -> Iterator[_File]:
        for path in folder.glob("*.csv"):
            if (kind := _kind_of(path)) and (match := _FILE.fullmatch(path.name)):
                yield _File(int(match[2]) + kind.shift, int(match[3]) + kind.shift, rank, kind, path)
            else:
                self._file.note("files of other kinds were left out", path.name)

    def _pooled(self, signals: tuple[str, ...], span: range) -> Iterator[pl.DataFrame]:
        files = [
            it
            for it in self._files
            if it.kind.signal in signals and it.first < span.stop and it.last >= span.start
        ]
        pending, size = [], 0
        for file, following in itertools.zip_longest(files, files[1:]):
            pending.append(self._read(file))
            size += file.path.stat().st_size
            if following is None or (size > _BYTES_AT_ONCE and following.first > file.first):
                settled = pl.col("step") < (following.first if following else ALL_STEPS.stop)
                rows = pl.concat(pending)
                pending, size = [rows.filter(~settled)], 0
                yield self._pool(rows.filter(settled))

    def _pool(self, rows: pl.DataFrame) -> pl.DataFrame:
        key = ["step", "signal", "name", "own_rank"]
        rows = rows.with_columns(own_rank=pl.when(pl.col("signal") == "grad_local").then("rank"))
        # A step that some rank has not written yet, or never will, is not whole.
        whole = pl.col("rank").n_unique().over("step", "signal") == self._ranks
        pieces = rows.with_columns(whole=whole & self._is_whole).unique(
            [*key, "micro_step", *_FIGURES, "count"], keep="first", maintain_order=True
        )
        count = pl.col("count")
        weighted = (pl.col("mean") * count).sum() / _if_all("count", count.sum())
        pooled = {
            "count": count.sum(),
            "norm": (pl.col("norm") ** 2).sum().sqrt(),
            "min": pl.col("min").min(),
            "max": pl.col("max").max(),
            "mean": pl.when(pl.len() == 1).then(pl.col("mean").first()).otherwise(weighted),
            "zeros": _if_all("count", (pl.col("zeros") * count).sum().round()),
            "nans": pl.col("nans").sum(),
        }
        figures = (_if_all(name, figure).alias(name) for name, figure in pooled.items())
        return (
            pieces.group_by(key, maintain_order=True)
            .agg(*figures, pl.col("whole").all())
            .sort("step", "signal", maintain_order=True)
        )

    def _read(self, file: _File) -> pl.DataFrame:
        log = LogFile(file.path, self._file.notes)
        text, _, torn = log.text.rpartition("\n") if file.path.stat().st_size else ("", "", "")
        try:
            rows = pl.read_csv((text or "name,step").encode(), infer_schema=False)
            rows = rows.filter(pl.any_horizontal(pl.all().is_not_null()))
            if torn.strip():
                log.note(TORN)
                # The rest of its step goes too, or a tensor would pass for whole without some micro-batch.
                cells = dict(zip(rows.columns, torn.split(",")[:-1], strict=False))
                rows = rows.filter(pl.col("step") != cells.get("step", pl.col("step").last()))
            absent = {"vpp_stage", "micro_step", "shape", "dtype", *_FIGURES} - set(rows.columns)
            rows = rows.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
            # An input without a gradient, such as token ids, has `nan` in every cell. Counts are never NaN.
            is_no_tensor = pl.any_horizontal(pl.col("zeros", "nans", "shape", "dtype") == "nan")
            return rows.filter(~is_no_tensor.fill_null(False)).select(_columns(file))
        except pl.exceptions.PolarsError as error:
            raise log.error(f"not as msprobe writes it: {str(error).splitlines()[0]}") from error


def _columns(file: _File) -> list[pl.Expr]:
    name, signal, stage = pl.col("name"), pl.lit(file.kind.signal), pl.col("vpp_stage").cast(pl.Int64)
    if file.kind.signal in _INPUTS:
        is_input = name.str.extract(_SIDE) == "input"
        signal = pl.when(is_input).then(pl.lit(_INPUTS[file.kind.signal])).otherwise(signal)
        name = name.str.replace(r"\.(?:input|output)(?:_0)?$", "")
    sizes = pl.col("shape").str.extract_all(r"\d+").cast(pl.List(pl.Int64))
    return [
        (pl.col("step").cast(pl.Int64) + file.kind.shift),
        pl.lit(file.rank, pl.Int64).alias("rank"),
        signal.alias("signal"),
        pl.when(stage > 0).then(pl.format("stage{}/{}", stage, name)).otherwise(name).alias("name"),
        pl.col("micro_step"),
        pl.col(*_FIGURES).cast(pl.Float64),
        sizes.list.eval(pl.element().product()).list.first().alias("count"),
    ]


def _as_ours(rows: pl.DataFrame) -> pl.DataFrame:
    """Our figures leave out elements that are not finite. msprobe's do not, so they are then unknown."""
    name, norm, nans = pl.col("name"), pl.col("norm"), pl.col("nans")
    is_spoilt = pl.any_horizontal(nans > 0, ~pl.col("norm", "min", "max", "mean").is_finite()).fill_null(
        False
    )
    is_module = pl.col("signal").str.starts_with("activation")
    figures = (pl.when(~is_spoilt).then(it).name.keep() for it in map(pl.col, ("norm", "min", "max", "mean")))
    return rows.with_columns(
        *figures,
        attempt=pl.lit(1, pl.Int64),
        rank="own_rank",
        rms=pl.when(~is_spoilt, pl.col("count") > 0).then(norm / pl.col("count").sqrt()),
        nonfinite=pl.when(nans > 0).then(nans).when(norm.is_finite()).then(0),
        sampled_fraction=1.0,
        layer=pl.coalesce(
            name.str.extract(BLOCK_IN_NAME), pl.when(is_module).then(name), name.str.replace(r"\.\w+$", "")
        ),
        stack=name.str.extract(BLOCK_IN_NAME, 2),
    )


def _if_all(column: str, figure: pl.Expr) -> pl.Expr:
    return pl.when(pl.col(column).null_count() == 0).then(figure)


def _kind_of(path: Path) -> _Kind | None:
    match = _FILE.fullmatch(path.name)
    return _KINDS.get(match[1]) if match else None


def _rank_of(folder: Path) -> int:
    match = _RANK.search(folder.resolve().name)
    return int(match[1]) if match else 0


def _rank_folders(path: Path) -> list[Path]:
    """The folder itself, or those in it."""

    def has_files(folder: Path) -> bool:
        return any(map(_kind_of, folder.glob("*.csv")))

    return [path] if has_files(path) else [it for it in sorted(path.glob("*rank*")) if has_files(it)]
