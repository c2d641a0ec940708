"""Compares what every run has: the columns of `steps`, and the statistics of its tensors."""

import math

import numpy as np
import polars as pl

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.importers.log import Log
from trainvitals_daemon.judging.departures import Departure, Findings, against
from trainvitals_daemon.judging.tolerance import ONLY_ROUNDING, Tolerance, rounding_of, rounding_of_rates

_KEYS = ("step", "signal", "name")
_FIGURES = ("nonfinite", "rms", "mean")
_FORWARD, _BACKWARD = ("activation",), ("activation_grad", "grad")
_WEIGHTS = ("update", "param")
# The keys' part of such a bias has a true gradient of 0, and Adam makes full steps of its rounding.
_ATTENTION_BIAS = r"(?i)(attn|attention|qkv).*bias$"


def paired(a: pl.DataFrame, b: pl.DataFrame, *, keys: tuple[str, ...] = ("step",)) -> pl.DataFrame:
    """Rows from two runs' `latest_course`, in which no step comes twice. B's columns end in `_b`."""
    return a.join(b, keys, suffix="_b", maintain_order="left")


def compare_steps(a: Run, b: Run, tolerance: Tolerance, findings: Findings) -> list[int]:
    """Returns the steps that both ran."""
    columns = ("loss", "grad_norm", "reported_grad_norm", "lr")
    norm = pl.coalesce("grad_norm", "reported_grad_norm")
    frames = [run.frame("steps", columns=columns).with_columns(norm) for run in (a, b)]
    starts = [frame.drop_nulls("loss").select(pl.min("step")).item() for frame in frames]
    if starts in ([0, 1], [1, 0]):
        findings.note("A counts its steps from {} and B from {}, so they may be one apart.".format(*starts))
    both = paired(*frames).sort("step")
    if not tolerance.is_exact and (factor := _loss_factor(both, tolerance)) != 1:
        findings.note(f"B's loss is divided by {factor:g}, since the first step's gradient norms agree.")
        both = both.with_columns(pl.col("loss_b") / factor)
    for name in ("loss", "grad_norm", "lr"):
        known = both.select("step", name, f"{name}_b").drop_nulls()
        steps, *values = (column.to_numpy() for column in known)
        printed = (it for it, run in zip(values, (a, b), strict=True) if isinstance(run, Log))
        slack = sum(map(rounding_of_rates if name == "lr" else rounding_of, printed))
        findings.compared[name] += len(steps)
        for at in np.flatnonzero(tolerance.exceeded(values[0], values[1], slack=slack))[:1]:
            detail = against("it is", values[0][at], values[1][at])
            findings.departures.append(Departure(int(steps[at]), name, None, detail))
        if name == "loss" and len(spoilt := steps[~np.isfinite(values).any(axis=0)]):
            findings.note(
                f"Neither run has a finite loss on {len(spoilt):,} of the steps, first on {spoilt[0]}."
            )
    return both["step"].to_list()


def _loss_factor(both: pl.DataFrame, tolerance: Tolerance) -> float:
    """Pipeline schedules and some trainers normalise the gradients, and not what backward was given."""
    for ours, theirs, *norms in both.select("loss", "loss_b", "grad_norm", "grad_norm_b").head(1).rows():
        if (
            None not in (ours, theirs, *norms)
            and 0 < ours * theirs < math.inf
            and not tolerance.exceeded(*norms)
        ):
            factor: float = round(theirs / ours) if theirs / ours > 1 else 1 / round(ours / theirs)
            return 1 if tolerance.exceeded(ours, theirs / factor) else factor
    return 1


def compare_tensors(a: Run, b: Run, tolerance: Tolerance, same_layout: bool, findings: Findings) -> None:
    """A sample, and the gradient of an activation, depend on how the batch and the model were cut."""
    signals = tuple(it for it in (*_FORWARD, *_BACKWARD, *_WEIGHTS) if same_layout or it != "activation_grad")
    columns = (*_KEYS, *_FIGURES, "cycle", "count", "sampled_fraction")
    kept = pl.col("cycle").is_null() & (pl.lit(same_layout) | (pl.col("sampled_fraction").fill_null(1) == 1))
    both = paired(*(run.frame("tensors", signals, columns).filter(kept) for run in (a, b)), keys=_KEYS)
    size = pl.max_horizontal("rms", "rms_b")
    if not tolerance.is_exact:
        gradient = size.filter(pl.col("signal") == "grad").max()
        is_noise = (gradient > 0) & (gradient.over("step", "name") < ONLY_ROUNDING * gradient.over("step"))
        drifts = pl.col("signal").is_in(_WEIGHTS) & pl.col("name").str.contains(_ATTENTION_BIAS)
        both = both.filter(~is_noise.fill_null(False) & ~drifts)
    findings.compared["tensors"] += len(both)
    # Adam steps by the gradient's sign, which rounding turns round in the few elements where it is near 0.
    stride = size.filter(pl.col("signal") == "update").max().over("step", "name")
    turned = pl.when(pl.col("signal").is_in(_WEIGHTS) & (not tolerance.is_exact)).then(
        2 * stride / pl.col("count")
    )
    slacks = (
        both.select(nonfinite=0.0, rms=turned, mean=turned * pl.col("count").sqrt()).fill_nan(0).fill_null(0)
    )
    worst = pl.Series("figure", dtype=pl.String).extend_constant(None, len(both))
    for name in reversed(_FIGURES):
        ours, theirs, sizes = both.select(name, f"{name}_b", size.alias("size"))
        allowed = Tolerance(0) if name == "nonfinite" else tolerance
        differs = allowed.exceeded(
            ours.to_numpy(), theirs.to_numpy(), sizes.fill_null(0).to_numpy(), slacks[name].to_numpy()
        )
        worst = worst.set(pl.Series(differs) & ours.is_not_null() & theirs.is_not_null(), name)
    departed = both.with_columns(worst).drop_nulls("figure")
    rows = departed.filter(pl.col("step") == pl.col("step").min()).to_dicts()
    forward = [row for row in rows if row["signal"] not in _BACKWARD]
    for row in forward + [row for row in reversed(rows) if row["signal"] in _BACKWARD]:
        detail = against(f"its {row['figure']} is", row[row["figure"]], row[f"{row['figure']}_b"])
        findings.departures.append(Departure(row["step"], row["signal"], row["name"], detail))
