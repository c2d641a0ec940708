"""An analysis in words, for the terminal and for the page."""

from collections.abc import Iterator, Sequence

from trainvitals_daemon.analysis.curves import JUMP_RATIO, GradientNorm, Loss, Spread, Validation
from trainvitals_daemon.analysis.experts import Experts
from trainvitals_daemon.analysis.ratios import Ratios
from trainvitals_daemon.analysis.schedule import Schedule
from trainvitals_daemon.analysis.summary import Analysis, counted
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.text import printable

# A label and its text.
Facts = Iterator[tuple[str, str]]
SOURCES = {"merged": "", "reported": " (as the clipper reported it)", "partial": " (partial)"}
_MOST_LISTED = 12
_MOST_ROUTERS = 5
_DECAYS = {
    "constant": "none",
    "rising": "none yet",
    "step": "in steps",
    "inverse_sqrt": "inverse square root",
    "other": "of no shape that is known here",
}


def figure(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def extent(analysis: Analysis) -> str:
    parts = [f"steps {analysis.first_step} to {analysis.last_step}"]
    if len(analysis.attempts) > 1:
        parts.append(counted(len(analysis.attempts), "attempt"))
    if analysis.skipped_steps:
        parts.append(f"{analysis.skipped_steps:,} skipped")
    if analysis.steps_lacking_ranks:
        parts.append(f"{analysis.steps_lacking_ranks:,} without some ranks")
    return ", ".join(parts)


def sections(analysis: Analysis) -> dict[str, list[tuple[str, str]]]:
    """By title, those for which the run has data."""
    found: dict[str, Facts] = {}
    if analysis.loss:
        found[f"Loss{SOURCES[analysis.loss.source]}"] = _loss(analysis.loss)
    if analysis.grad_norm:
        found[f"Gradient norm{SOURCES[analysis.grad_norm.source]}"] = _gradient_norm(analysis.grad_norm)
    if analysis.learning_rate:
        found["Learning rate"] = _schedule(analysis.learning_rate)
    if speed := analysis.throughput:
        found["Throughput"] = _throughput({"tokens/s": speed.tokens_per_second, "s/step": speed.step_seconds})
    if analysis.validation:
        found["Validation loss"] = _validation(analysis.validation)
    if analysis.depth_ratios:
        found["Depth: last layer over first"] = _ratios(analysis.depth_ratios)
    if analysis.cycle_ratios:
        found["Cycles: last call over first"] = _ratios(analysis.cycle_ratios)
    if experts := analysis.experts:
        found[f"Experts, steps {experts.first_step} to {experts.last_step}"] = _experts(experts)
    return {title: [(printable(label), text) for label, text in facts] for title, facts in found.items()}


def diagnosis(incident: Row) -> list[tuple[str, str]]:
    """What is known of an incident besides its message."""
    shares = (f"{name} {share:.0%}" for name, share in (incident["shares"] or {}).items() if share > 0.005)
    facts = {
        "ended": "still open" if incident["end_step"] is None else f"step {incident['end_step']}",
        "last healthy step": incident["last_healthy_step"],
        "where": incident["name"],
        **{name.replace("_", "-"): incident[name] for name in ("rank", "phase", "micro_batch", "cycle")},
        "then came": ", ".join(incident["symptoms"] or ()),
        "share of the rise": ", ".join(shares),
        "samples": _listed(incident["sample_ids"]) if incident["sample_ids"] else None,
    }
    return [(label, printable(str(value))) for label, value in facts.items() if value not in (None, "")]


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more or "none"


def _nonfinite(steps: int) -> Facts:
    if steps:
        yield "not finite", f"on {counted(steps, 'step')}"


def _loss(loss: Loss) -> Facts:
    yield "first, last", f"{figure(loss.first)}, {figure(loss.last)}"
    if loss.minimum is not None:
        yield "minimum", f"{figure(loss.minimum)} at step {loss.minimum_step}"
    if loss.reduction is not None:
        share = "" if loss.reduction_share is None else f" ({loss.reduction_share:.1%})"
        yield "reduction", figure(loss.reduction) + share
    yield "spikes at", _listed(loss.spikes)
    yield f"over {JUMP_RATIO}x the one before", _listed(loss.jumps)
    yield from _nonfinite(loss.nonfinite_steps)


def _gradient_norm(norm: GradientNorm) -> Facts:
    if norm.mean is not None:
        yield "mean", figure(norm.mean)
        yield "min, max", f"{figure(norm.min)}, {figure(norm.max)} at step {norm.max_step}"
    if norm.clipped_share is None:
        yield "clipped", "unknown: no clipping was recorded"
    else:
        limit = "" if norm.clip_threshold is None else f", at {figure(norm.clip_threshold)}"
        yield "clipped", f"{norm.clipped_share:.1%} of steps{limit}" + " lately" * norm.clip_threshold_varied
    yield from _nonfinite(norm.nonfinite_steps)


def _schedule(schedule: Schedule) -> Facts:
    yield "peak, last", f"{figure(schedule.peak)}, {figure(schedule.last)}"
    if schedule.warmup_steps is None:
        yield "warm-up", "still going on" if schedule.decay == "rising" else "unknown"
    else:
        yield "warm-up", counted(schedule.warmup_steps, "step") if schedule.warmup_steps else "none"
    start = "" if schedule.decay_start is None else f", from step {schedule.decay_start}"
    yield "decay", _DECAYS.get(schedule.decay, schedule.decay) + start
    yield (
        "jumps",
        _listed([f"{figure(it.before)} to {figure(it.after)} at {it.step}" for it in schedule.jumps]),
    )


def _throughput(spreads: dict[str, Spread | None]) -> Facts:
    for unit, spread in spreads.items():
        if spread:
            reach = f"from {figure(spread.min)} to {figure(spread.max)}"
            yield unit, f"{figure(spread.mean)} ± {figure(spread.std)}, {reach}"


def _validation(validation: Validation) -> Facts:
    yield "last", f"{figure(validation.last)} at step {validation.last_step}"
    if validation.best is not None:
        yield "best", f"{figure(validation.best)} at step {validation.best_step}"
    if validation.gap is not None:
        yield "against training", f"{validation.gap:+.4g} on its recent mean of {figure(validation.training)}"


def _ratios(all_ratios: list[Ratios]) -> Facts:
    for it in all_ratios:
        variance = "" if it.var_ratio is None else f", variance {it.var_ratio:.3g}x"
        history = f"(at first {it.first_norm_ratio:.3g}x, at most {it.max_norm_ratio:.3g}x)"
        label = f"{it.stack} {it.part or ''}".strip() + SOURCES["partial"] * it.partial
        yield label, f"norm {it.norm_ratio:.3g}x {history}{variance}"


def _experts(experts: Experts) -> Facts:
    for it in experts.routers[:_MOST_ROUTERS]:
        label = (
            it.name + ("" if it.cycle is None else f", cycle {it.cycle}") + SOURCES["partial"] * it.partial
        )
        if it.load_entropy is None or it.max_over_mean is None:
            yield label, f"{figure(sum(it.counts))} tokens"
        else:
            busiest = f"busiest {it.max_over_mean:.2f}x the mean"
            yield label, f"entropy {it.load_entropy:.3f}, {busiest}, {it.dead} of {len(it.counts)} idle"
    if (others := len(experts.routers) - _MOST_ROUTERS) > 0:
        yield f"{others:,} more", "at least as even"
