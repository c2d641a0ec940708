"""`compare`: the first step, stage and tensor at which two runs part."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from trainvitals_daemon.archive.reader import ALL_STEPS, Run
from trainvitals_daemon.judging.departures import INPUTS, Departure, Findings
from trainvitals_daemon.judging.evidence import EvidenceJudge, compare_inputs
from trainvitals_daemon.judging.figures import compare_steps, compare_tensors
from trainvitals_daemon.judging.presets import RTOLS, Preset
from trainvitals_daemon.judging.tolerance import Tolerance

Verdict = Literal["same", "different", "cannot be judged"]
EXIT_CODES: dict[Verdict, int] = {"same": 0, "different": 1, "cannot be judged": 2}
_MOST_LISTED = 20
# Of steps that have the table, to be in memory at once.
_TENSOR_STEPS, _EVIDENCE_STEPS = 2000, 8


class Comparison(Struct):
    verdict: Verdict
    message: str
    a: str
    b: str
    preset: Preset
    rtol: float
    atol: float
    # The first and last that both ran.
    steps: tuple[int, int] | None
    first: Departure | None
    # The others of that step, in order, and how many each stage has.
    following: list[Departure]
    departures_by_stage: dict[str, int]
    compared: dict[str, int]
    notes: list[str]


def compare(a: Run, b: Run, preset: Preset, rtol: float | None = None, atol: float = 0) -> Comparison:
    a, b = a.latest_course(), b.latest_course()
    is_half = any(run.whole().frame("inputs")["half_precision"].any() for run in (a, b))
    tolerance, findings = Tolerance(RTOLS[preset][is_half] if rtol is None else rtol, atol), Findings()
    compare_inputs(a, b, findings)
    steps = compare_steps(a, b, tolerance, findings)
    judge = EvidenceJudge(tolerance, findings)
    for span in _stretches(sorted(_evidence_steps(a) | _evidence_steps(b)), _EVIDENCE_STEPS):
        if _is_before_any(span[0], findings):
            judge.compare(a.between(*span), b.between(*span))
    for span in _stretches(steps, _TENSOR_STEPS):
        if _is_before_any(span[0], findings):
            same_layout = preset is not Preset.different_layout
            compare_tensors(a.between(*span), b.between(*span), tolerance, same_layout, findings)

    ordered = sorted(findings.departures, key=Departure.place)
    departures = [it for it in ordered if it.step == ordered[0].step]
    compared = {kind: count for kind, count in findings.compared.items() if count}
    verdict, message = _verdict(departures, compared, steps)
    if compared and INPUTS not in compared:
        findings.note("The inputs were not compared: that needs the signal `evidence` in both runs.")
    return Comparison(
        verdict,
        message,
        str(a.folder),
        str(b.folder),
        preset,
        *tolerance,
        (steps[0], steps[-1]) if steps else None,
        departures[0] if departures else None,
        departures[1:_MOST_LISTED],
        dict(Counter(it.stage for it in departures)),
        compared,
        list(findings.notes),
    )


def _verdict(departures: list[Departure], compared: dict[str, int], steps: list[int]) -> tuple[Verdict, str]:
    if departures and departures[0].stage == INPUTS:
        return "cannot be judged", f"the runs were given other inputs at {departures[0]}"
    if departures:
        return "different", f"first at {departures[0]}"
    if not compared.keys() - {INPUTS, "lr"}:
        return "cannot be judged", f"the runs have no {'figure' if steps else 'step'} in common"
    return "same", f"on all {len(steps):,} steps that both ran"


def _evidence_steps(run: Run) -> set[int]:
    return {step for chunk in run.chunks("evidence", columns=()) for step in chunk["step"].unique()}


def _stretches(steps: list[int], length: int) -> list[tuple[int, int]]:
    return [(steps[at], steps[at : at + length][-1]) for at in range(0, len(steps), length)]


def _is_before_any(step: int, findings: Findings) -> bool:
    return step <= min((it.step for it in findings.departures), default=ALL_STEPS.stop)
