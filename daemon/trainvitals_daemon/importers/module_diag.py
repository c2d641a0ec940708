"""The module-diag layout: the per-layer columns of a wide table, such as H/L00/attn/cH03/act_norm."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from trainvitals_daemon.importers.attempts import Attempt
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.importers.file import LogFile

# The layout's word for each column of ours, by where that is.
RESIDUAL = {"act_norm": "token_norm", "act_var": "var"}
GRADIENT = {"grad_norm": "norm"}
LAYER_MEANS = {f"{word}_mean": column for word, column in RESIDUAL.items()}
COLLAPSE = {"eff_rank": "effective_rank", "top1_sv": "top_singular_share", "mean_cos": "mean_cosine"}

_COLUMN = re.compile(
    rf"(?P<stack>[HL])/(?:L(?P<depth>\d{{1,6}})/)?(?P<part>(?:attn|mlp|moe)\d*)/(?:c[HL](?P<cycle>\d{{1,6}})/)?"
    rf"(?P<word>{'|'.join([*RESIDUAL, *GRADIENT, *LAYER_MEANS, *COLLAPSE]).replace('_', '[_ ]')})",
    re.IGNORECASE,
)
_STEP = ["attempt", "step"]
_SIZES = {"token_norm": "norm", "var": "var"}


def take_layers(file: LogFile, names: dict[str, None], attempts: list[Attempt]) -> Details:
    """Moves the layout's columns out of `names` and of the attempts' steps, and into tables."""
    matches = [match for name in names if (match := _COLUMN.fullmatch(name))]
    matches = [it for it in matches if (it["depth"] is None) == (it["word"].lower().endswith("mean"))]
    if not matches:
        return Details()
    cells = _cells(attempts, [match.string for match in matches]).join(
        _places(matches), "column", maintain_order="left"
    )
    for match in matches:
        del names[match.string]
    residual, gradient, collapse = (_spread(cells, words) for words in (RESIDUAL, GRADIENT, COLLAPSE))
    if collapse["mean_cosine"].count():
        file.note("older files hold a mean_cos of centred rows, which says nothing, so it raises no alert")
    tensors = pl.concat(
        [gradient.with_columns(signal=pl.lit("grad")), residual.with_columns(signal=pl.lit("residual"))],
        how="diagonal",
    )
    stacks = _stacks(residual, _spread(cells, LAYER_MEANS))
    frames = {
        # A figure of ours covers the finite elements, so a NaN here leaves it unknown.
        "tensors": tensors.with_columns(_finite(pl.col("norm", *_SIZES)), sampled_fraction=1.0),
        "groups": gradient.with_columns(name="layer", grad_norm="norm"),
        "collapse": collapse.with_columns(_finite(pl.col(*COLLAPSE.values()))),
        "stacks": stacks,
        "cycles": pl.concat(_cycles(stacks, residual)),
    }
    return Details(
        {table: rows.sort(_STEP, maintain_order=True) for table, rows in frames.items() if len(rows)}
    )


def _places(matches: list[re.Match[str]]) -> pl.DataFrame:
    stack, part, cycle = (
        pl.col("stack").str.to_uppercase(),
        pl.col("part").str.to_lowercase(),
        pl.col("cycle"),
    )
    layer = stack + "/L" + pl.col("depth").cast(pl.String).str.zfill(2)
    places = pl.DataFrame(
        [match.groupdict() for match in matches], dict.fromkeys(_COLUMN.groupindex, pl.String)
    )
    places = places.with_row_index("column").with_columns(
        stack,
        part,
        pl.col("word").str.to_lowercase().str.replace_all(" ", "_"),
        pl.col("depth", "cycle").cast(pl.Int64),
    )
    # What runs once has only the row that pools its calls.
    runs_once = cycle.max().over("stack") == 0
    return places.with_columns(cycle=pl.when(~runs_once).then(cycle), layer=layer, name=layer + "/" + part)


def _cells(attempts: list[Attempt], names: list[str]) -> pl.DataFrame:
    """A row for each value: its attempt, step and the number of its column."""
    keys = [(attempt.number, step) for attempt in attempts for step in attempt.steps]
    held = [values for attempt in attempts for values in attempt.steps.values()]
    numbers = {name: number for number, name in enumerate(names)}
    columns = [[name for name in values if name in numbers] for values in held]
    rows = np.repeat(np.array(keys), list(map(len, columns)), axis=0)
    return pl.DataFrame(
        {
            "attempt": rows[:, 0],
            "step": rows[:, 1],
            "column": np.fromiter((numbers[name] for names in columns for name in names), np.uint32),
            "value": np.fromiter(
                (it.pop(name) for it, own in zip(held, columns, strict=True) for name in own), float
            ),
        }
    )


def _spread(cells: pl.DataFrame, words: dict[str, str]) -> pl.DataFrame:
    value, word = pl.col("value"), pl.col("word")
    key = [*_STEP, "stack", "depth", "part", "cycle", "layer", "name"]
    return (
        cells.filter(word.is_in(list(words)))
        .group_by(key, maintain_order=True)
        .agg(value.filter(word == given).first().alias(column) for given, column in words.items())
    )


def _stacks(residual: pl.DataFrame, given_means: pl.DataFrame) -> pl.DataFrame:
    key = [*_STEP, "stack", "part", "cycle"]
    computed = (
        residual.sort("depth", maintain_order=True)
        .group_by(key, maintain_order=True)
        .agg(
            *(pl.when(pl.col(size).null_count() == 0).then(pl.col(size).mean()) for size in _SIZES),
            *(_ratio(size).alias(f"{word}_ratio") for size, word in _SIZES.items()),
            layers=pl.len(),
        )
    )
    both = computed.join(
        given_means, key, "full", coalesce=True, nulls_equal=True, maintain_order="left_right"
    )
    means = (_finite(pl.coalesce(f"{size}_right", size)).alias(size) for size in _SIZES)
    return both.select(*key, "layers", "norm_ratio", "var_ratio", *means)


def _cycles(stacks: pl.DataFrame, residual: pl.DataFrame) -> Iterator[pl.DataFrame]:
    for rows in (stacks.with_columns(name=pl.lit(None, pl.String)), residual):
        calls = rows.drop_nulls("cycle").sort("cycle", maintain_order=True)
        yield calls.group_by(*_STEP, "stack", "part", "name", maintain_order=True).agg(
            *(_ratio(size).alias(f"{word}_ratio") for size, word in _SIZES.items()),
            *(_spread_of(size).alias(f"{word}_spread") for size, word in _SIZES.items()),
            cycles=pl.len(),
        )


def _ratio(size: str) -> pl.Expr:
    return pl.when(pl.len() > 1).then(_finite(pl.col(size).last() / pl.col(size).first()))


def _spread_of(size: str) -> pl.Expr:
    values = pl.col(size)
    return pl.when(values.is_finite().fill_null(False).all()).then(_finite(values.max() / values.min()))


def _finite(values: pl.Expr) -> pl.Expr:
    return pl.when(values.is_finite()).then(values)
