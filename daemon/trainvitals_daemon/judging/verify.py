"""`verify`: whether a run's figures agree with each other, and with the trainer's own log."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl
from msgspec import Struct

from trainvitals.protocol.proofs import audit_verdict
from trainvitals_daemon.analysis.wording import figure
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.importers.log import Log
from trainvitals_daemon.judging.evidence import evidence_of
from trainvitals_daemon.judging.figures import paired
from trainvitals_daemon.judging.reduction import judged_means
from trainvitals_daemon.judging.tolerance import Tolerance, rounding_of
from trainvitals_daemon.merge.scalars import Row

Outcome = Literal["pass", "fail", "no data"]
EXIT_CODES: dict[Outcome, int] = {"pass": 0, "fail": 1, "no data": 2}
_LOGGED = "norm against the log"


class Check(Struct):
    name: str
    outcome: Outcome
    message: str
    checked: int = 0
    failed: int = 0
    # Of the first failure.
    step: int | None = None


class Verification(Struct):
    verdict: Outcome
    checks: list[Check]
    # From the table `audit`, over steps and ranks. One that failed has its worst result.
    operators: list[Row]


def verify(run: Run, log: Run | None, rtol: float) -> Verification:
    run, log = run.latest_course(), log and log.latest_course()
    tolerance, rebuilt, operators = Tolerance(rtol), _rebuilt_norms(run), _operators(run)
    checks = [
        *([_norms(_LOGGED, rebuilt, log, "grad_norm", tolerance)] if log else []),
        _norms("norm against the clipper", rebuilt, run, "reported_grad_norm", tolerance),
        _tally("reduction", "gradients", _reductions(run, tolerance), "it needs the signal `grad_local`"),
        _tally("replicas", "tensors", _replicas(run), "it needs the signal `evidence`, and several ranks"),
        _tally("audit", "operators", _audit(operators), "it needs the signal `audit`"),
    ]
    outcomes = {check.outcome for check in checks}
    lacks = "pass" not in outcomes or (log is not None and checks[0].outcome == "no data")
    return Verification("fail" if "fail" in outcomes else "no data" if lacks else "pass", checks, operators)


# How many were checked, how many failed, and the first of those: its step, and what is wrong.
_Part = tuple[int, int, tuple[int, str] | None]


def _tally(name: str, things: str, parts: Iterator[_Part], otherwise: str) -> Check:
    checked, failed, firsts = zip((0, 0, None), *parts, strict=True)
    if not sum(checked):
        return Check(name, "no data", otherwise)
    if not sum(failed):
        return Check(name, "pass", f"all {sum(checked):,} {things} agree", sum(checked))
    step, wrong = min(filter(None, firsts), key=lambda first: first[0])
    message = f"{sum(failed):,} of {sum(checked):,} {things}; first at step {step}: {wrong}"
    return Check(name, "fail", message, sum(checked), sum(failed), step)


def _rebuilt_norms(run: Run) -> pl.DataFrame:
    """The daemon rebuilds one at every step. A log's own is only what the trainer said."""
    if not isinstance(run, Log):
        return run.frame("steps", columns=["grad_norm"]).select("step", norm="grad_norm")
    gradients = run.frame("tensors", ("grad",), ["norm"]).group_by("attempt", "step", maintain_order=True)
    norm = pl.when(pl.col("norm").null_count() == 0).then(pl.col("norm").pow(2).sum().sqrt())
    return gradients.agg(norm).select("step", "norm")


def _norms(name: str, rebuilt: pl.DataFrame, source: Run, column: str, tolerance: Tolerance) -> Check:
    said = source.frame("steps", columns=[column]).select("step", norm=column).drop_nulls()
    steps, ours, theirs = (it.to_numpy() for it in paired(rebuilt.drop_nulls(), said).sort("step"))
    slack = rounding_of(theirs) if isinstance(source, Log) else 0
    # Either may call an overflow NaN or infinite.
    wrong = np.flatnonzero(
        tolerance.exceeded(ours, theirs, slack=slack) & (np.isfinite(ours) | np.isfinite(theirs))
    )
    firsts = (
        (int(steps[at]), f"rebuilt {figure(ours[at])}, the trainer's {figure(theirs[at])}") for at in wrong
    )
    lacking = "no step has both" if len(said) else "the trainer gave no norm"
    return _tally(name, "norms", iter([(len(steps), len(wrong), next(firsts, None))]), lacking)


def _reductions(run: Run, tolerance: Tolerance) -> Iterator[_Part]:
    for checked, wrong in judged_means(run, tolerance):
        firsts = (
            (it["step"], f"{it['name']} has mean {figure(it['mean'])}, the ranks' own {figure(it['local'])}")
            for it in wrong.sort("step", "name").head(1).to_dicts()
        )
        yield checked, len(wrong), next(firsts, None)


def _replicas(run: Run) -> Iterator[_Part]:
    for row in evidence_of(run):
        if row["replicas_equal"] is not None:
            wrong = row["step"], f"{row['stage']} of {row['name']} differs on ranks {row['differing_ranks']}"
            yield (1, 0, None) if row["replicas_equal"] else (1, 1, wrong)


def _operators(run: Run) -> list[Row]:
    keys = ("phase", "operator")
    counts = pl.col("calls", "failed", "skipped").sum()
    first_failure = pl.col("step").filter(pl.col("failed") > 0).min()
    rows = run.frame("audit").group_by(keys, maintain_order=True)
    worst: dict[tuple[str, str], Row] = {}
    for row in run.each_row("audit_details"):
        key = row["phase"], row["operator"]
        worst[key] = max(worst.get(key, row), row, key=lambda it: it["excess"])
    return [
        row
        | {
            "verdict": audit_verdict(row["calls"], row["failed"], row["skipped"]),
            "worst": worst.get((row["phase"], row["operator"])),
        }
        for row in rows.agg(counts, first_failure, pl.col("reason").drop_nulls().last()).to_dicts()
    ]


def _audit(operators: list[Row]) -> Iterator[_Part]:
    for row in operators:
        wrong = (row["step"], f"{row['operator']} in {row['phase']}") if row["failed"] else None
        yield row["verdict"] != "skipped", bool(wrong), wrong
