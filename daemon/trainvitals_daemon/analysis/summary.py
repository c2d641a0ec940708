"""Everything that `analyze` finds, and the verdict drawn from it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl
from msgspec import Struct

from trainvitals_daemon.analysis import curves
from trainvitals_daemon.analysis.curves import GradientNorm, Loss, Throughput, Validation
from trainvitals_daemon.analysis.experts import Experts, experts_of
from trainvitals_daemon.analysis.ratios import Ratios, cycle_ratios, depth_ratios
from trainvitals_daemon.analysis.schedule import Schedule, schedule_of
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.merge.scalars import Row

# The detectors need about this many steps to know what is usual.
_FEWEST_STEPS = 20


class Verdict(Struct):
    level: Literal["healthy", "unknown", "warning", "critical"]
    message: str


class Analysis(Struct):
    """What the run does not show is None, or an empty list."""

    run: str
    verdict: Verdict
    advice: list[str]
    steps: int
    first_step: int
    last_step: int
    attempts: list[int]
    skipped_steps: int | None
    steps_lacking_ranks: int
    loss: Loss | None
    grad_norm: GradientNorm | None
    throughput: Throughput | None
    learning_rate: Schedule | None
    validation: Validation | None
    depth_ratios: list[Ratios]
    cycle_ratios: list[Ratios]
    experts: Experts | None
    # The earliest first, since what follows is often its effect.
    incidents: list[Row]


@np.errstate(all="ignore")
def analyse(run: Run, steps: pl.DataFrame) -> Analysis:
    """`steps` is from `read_curves`."""
    incidents = sorted(run.rows("alerts"), key=lambda it: (it["attempt"], it["step"], it["raised_step"] or 0))
    loss, norm = curves.loss_of(steps, incidents), curves.gradient_norm_of(steps)
    validation, experts = curves.validation_of(steps), experts_of(run, steps)
    return Analysis(
        run=run.name,
        verdict=_verdict(incidents, len(steps), loss, norm),
        advice=list(_advice(norm, validation, experts)),
        steps=len(steps),
        first_step=steps["step"][0],
        last_step=steps["step"][-1],
        attempts=steps["attempt"].unique().sort().to_list(),
        skipped_steps=int(steps["skipped"].sum()) if steps["skipped"].count() else None,
        steps_lacking_ranks=int((steps["missing_ranks"].list.len() > 0).sum()),
        loss=loss,
        grad_norm=norm,
        throughput=curves.throughput_of(steps),
        learning_rate=schedule_of(steps),
        validation=validation,
        depth_ratios=depth_ratios(run),
        cycle_ratios=cycle_ratios(run),
        experts=experts,
        incidents=incidents,
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _verdict(incidents: list[Row], steps: int, loss: Loss | None, norm: GradientNorm | None) -> Verdict:
    within = counted(steps, "step")
    if incidents:
        critical = [incident for incident in incidents if incident["severity"] == "critical"]
        first, still_open = (critical or incidents)[0], sum(it["end_step"] is None for it in incidents)
        place = f" in {first['name']}" if first["name"] else ""
        place += "" if first["rank"] is None else f" on rank {first['rank']}"
        state = f"{still_open:,} still open" if still_open else "none still open"
        lead = (
            "The first critical one is" if critical and critical[0] is not incidents[0] else "It began with"
        )
        cause = f"{lead} {first['kind']} at step {first['step']}{place}."
        message = f"{counted(len(incidents), 'incident')} in {within}, {state}. {cause}"
        return Verdict("critical" if critical else "warning", message)
    if loss and not np.isfinite(loss.last):
        return Verdict("critical", f"The last loss is {loss.last}.")
    if not loss and not norm:
        return Verdict("unknown", f"No incident in {within}, but there is no loss or gradient norm to judge.")
    if steps < _FEWEST_STEPS:
        return Verdict("unknown", f"No incident in {within}, which is too few to judge.")
    return Verdict("healthy", f"No incident in {within}.")


def _advice(
    norm: GradientNorm | None, validation: Validation | None, experts: Experts | None
) -> Iterator[str]:
    if norm and norm.clipped_share is not None and norm.clipped_share > 0.5:
        yield (
            f"{norm.clipped_share:.0%} of steps were clipped, so the clip is part of every update and no "
            "longer a guard against outliers. Raise the threshold, or lower the learning rate."
        )
    if validation and validation.overfitting:
        yield (
            f"The validation loss has risen since step {validation.best_step} while the training loss fell, "
            "which suggests overfitting."
        )
    if experts and (idle := [it for it in experts.routers if it.dead and it.load_entropy is not None]):
        yield (
            f"{counted(idle[0].dead, 'expert')} of {idle[0].name} got no token in steps "
            f"{experts.first_step} to {experts.last_step}. Check the balancing loss."
        )
