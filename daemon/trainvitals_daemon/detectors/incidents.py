"""Groups detectors' findings into incidents that open, escalate and end."""

import copy
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainvitals.protocol.alerting import ALL_KINDS, Rule, Silence
from trainvitals_daemon.detectors.activation_growth import ActivationGrowth
from trainvitals_daemon.detectors.attention_logit_growth import AttentionLogitGrowth
from trainvitals_daemon.detectors.diagnosis import NUMERICAL_KINDS, Diagnosis
from trainvitals_daemon.detectors.divergence import Divergence
from trainvitals_daemon.detectors.duplicate_batches import DuplicateBatches
from trainvitals_daemon.detectors.expert_collapse import ExpertCollapse
from trainvitals_daemon.detectors.finding import UNSEEN, Detector, Finding, Verdict
from trainvitals_daemon.detectors.grad_spike import GradSpike
from trainvitals_daemon.detectors.incident import Change, Incident
from trainvitals_daemon.detectors.incident import Event as Event
from trainvitals_daemon.detectors.loss_spike import LossSpike
from trainvitals_daemon.detectors.nonfinite import Nonfinite
from trainvitals_daemon.detectors.optimizer_reset import OptimizerReset
from trainvitals_daemon.detectors.replica_divergence import ReplicaDivergence
from trainvitals_daemon.detectors.representation_collapse import RepresentationCollapse
from trainvitals_daemon.detectors.rules import UserRule
from trainvitals_daemon.detectors.skipped_steps import SkippedSteps
from trainvitals_daemon.detectors.straggler import Straggler
from trainvitals_daemon.detectors.throughput_drop import ThroughputDrop
from trainvitals_daemon.detectors.vanishing_gradients import VanishingGradients
from trainvitals_daemon.detectors.zero_learning_rate import ZeroLearningRate
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep

# Of related findings in one step, the first names the incident.
DETECTORS: tuple[type[Detector], ...] = (
    Nonfinite,
    SkippedSteps,
    OptimizerReset,
    GradSpike,
    LossSpike,
    Divergence,
    VanishingGradients,
    ZeroLearningRate,
    ActivationGrowth,
    AttentionLogitGrowth,
    RepresentationCollapse,
    ExpertCollapse,
    ReplicaDivergence,
    DuplicateBatches,
    Straggler,
    ThroughputDrop,
)
# An incident ends once each of its kinds has had this many observations without a finding.
QUIET_STEPS = 10
# The signal that a kind is found in. While that is off, every step is such an observation.
_SIGNALS = {
    ActivationGrowth.kind: "activation",
    AttentionLogitGrowth.kind: "attention",
    RepresentationCollapse.kind: "collapse",
    ExpertCollapse.kind: "experts",
    VanishingGradients.kind: "grad",
    ReplicaDivergence.kind: "param",
    DuplicateBatches.kind: "inputs",
    Straggler.kind: "timing",
}
_REMEMBERED_STEPS = 2048
_REMEMBERED_INCIDENTS = 256


@dataclass
class _Watch:
    # Never used to judge, so that a copy of it has learned nothing.
    blank: Detector
    detector: Detector | None = None


class Incidents:
    def __init__(
        self,
        rules: Iterable[Rule] = (),
        silences: Sequence[Silence] = (),
        earlier_losses: tuple[float, float] | None = None,
    ) -> None:
        """`earlier_losses` are the first and the last of the attempt before."""
        self.silences = silences
        self.open: list[Incident] = []
        built_in = (OptimizerReset(earlier_losses) if it is OptimizerReset else it() for it in DETECTORS)
        self._watches = [_Watch(each) for each in (*built_in, *map(UserRule, rules))]
        self._diagnosis = Diagnosis()
        self._ended: deque[Incident] = deque(maxlen=_REMEMBERED_INCIDENTS)
        # By kind: the steps that had something for it to judge, in order.
        self._seen: dict[str, deque[int]] = defaultdict(partial(deque, maxlen=_REMEMBERED_STEPS))
        self.latest_step: int | None = None
        self._turned_off: set[str] = set()

    def observe(self, merged: MergedStep, is_revision: bool = False) -> list[Event]:
        step = merged.step
        previous = step - 1 if self.latest_step is None else self.latest_step
        self.latest_step = max(previous, step)
        # A row of a sparse log stands for the steps since the row before.
        span = min(previous + 1, step), step
        changes: dict[tuple[str, int], tuple[Incident, Change]] = {}
        is_healthy = True
        for watch in self._watches:
            verdict = self._judge(watch, merged, span, is_revision)
            if verdict is UNSEEN:
                continue
            self._note_seen(watch.blank.kind, step)
            if verdict is not None:
                is_healthy &= watch.blank.kind not in NUMERICAL_KINDS
                finding = self._diagnosis.explain(watch.blank.kind, verdict, merged)
                incident, change = self._record(watch.blank, step, finding)
                key = incident.kind, incident.step
                if change == "raised" or (change and key not in changes):
                    changes[key] = incident, change
        self._diagnosis.remember(merged, is_healthy)
        self._note_seen(ALL_KINDS, step)
        if self.open and merged.ranks:
            on = merged.selection.signals_of(min(merged.selection.ranks, default=0), step)
            self._turned_off = {kind for kind, signal in _SIGNALS.items() if signal not in on}
        return [incident.publish(change) for incident, change in changes.values()] + self._end(QUIET_STEPS)

    def report(self, kind: str, finding: Finding | None) -> list[Event]:
        """For a kind that goes by the clock. Its incident lasts for as long as there is a finding."""
        step = (finding and finding.since) or (self.latest_step or 0) + 1
        current = next((incident for incident in self.open if incident.kind == kind), None)
        if finding is None or self._is_silenced(kind, step, step):
            if current is None:
                return []
            current.closed_step = current.step
            self.open = [incident for incident in self.open if incident is not current]
            self._ended.append(current)
            return [current.publish("ended")]
        if current is not None:
            return []
        earlier = next((each for each in self._ended if (each.kind, each.step) == (kind, step)), None)
        incident = self._start(kind, step, finding)
        # What a rank logged before it died makes a row of the step in which it did.
        incident.last_healthy_step = self.latest_step and min(self.latest_step, step - 1)
        if earlier is not None:
            incident.revision = earlier.revision
            self._ended.remove(earlier)
        self.open = [*self.open, incident]
        return [incident.publish("raised")]

    def has_read(self, kind: str) -> bool:
        return bool(self._seen[kind])

    def state(self) -> object:
        """Plain data, for `restore`. What goes by this daemon's numbers for tensors is left out."""
        detectors = [
            it.detector for it in self._watches if not isinstance(it.detector, ReplicaDivergence | None)
        ]
        return detectors, self.open, self._ended, self._seen, self.latest_step

    def restore(self, state: Any) -> None:
        detectors, self.open, self._ended, seen, self.latest_step = state
        self._seen.update(seen)
        # A rule may have been changed since.
        saved = {(it.kind, getattr(it, "rule", None)): it for it in detectors}
        for watch in self._watches:
            watch.detector = saved.get((watch.blank.kind, getattr(watch.blank, "rule", None)))

    def finish(self) -> list[Event]:
        """An incident that lasted to the job's final observation stays open."""
        return self._end(quiet_steps=1)

    def _note_seen(self, kind: str, step: int) -> None:
        seen = self._seen[kind]
        if not seen or step > seen[-1]:
            seen.append(step)

    def _judge(self, watch: _Watch, merged: MergedStep, span: tuple[int, int], is_revision: bool) -> Verdict:
        if not (self.silences and self._is_silenced(watch.blank.kind, *span)):
            if watch.detector is None:
                watch.detector = copy.deepcopy(watch.blank)
            verdict = watch.detector.judge(merged, is_revision)
            since = verdict.since if isinstance(verdict, Finding) else None
            if since is None or not self._is_silenced(watch.blank.kind, since, since):
                return verdict
        if not is_revision:
            # Whatever the planned change leaves behind is learned as the new normal.
            watch.detector = None
        return None

    def _is_silenced(self, kind: str, start: int, end: int) -> bool:
        return any(
            which in (ALL_KINDS, kind) and first <= end and start <= last
            for which, first, last in self.silences
        )

    def _record(self, detector: Detector, step: int, finding: Finding) -> tuple[Incident, Change | None]:
        related = {detector.kind, *detector.follows}
        hosts = [
            each for each in self._known() if each.covers(step) and not related.isdisjoint(each.last_steps)
        ]
        if not hosts:
            self.open = [*self.open, self._start(detector.kind, step, finding)]
            return self.open[-1], "raised"
        # The newest that had begun by then, so that `nonfinite` takes over from what led to it.
        host = max(reversed(hosts), key=lambda incident: incident.step <= step)
        return host, host.absorb(detector.kind, step, finding)

    def _start(self, kind: str, step: int, finding: Finding) -> Incident:
        first = step if finding.since is None else finding.since
        if any(other.kind == kind and other.last_step >= first for other in self._known()):
            # Kind and step are the key, so it may not reach back into an earlier incident.
            first = step
        before = [seen for seen in self._seen[kind] if seen < first][-QUIET_STEPS:]
        last_healthy = before[-1] if before else None
        for other in reversed(self._known()):
            is_within = last_healthy is not None and other.step <= last_healthy <= other.last_step
            if is_within and self._are_related(kind, other.kind):
                last_healthy = other.last_healthy_step
        return Incident(
            kind=kind,
            step=first,
            raised_step=step,
            last_healthy_step=last_healthy,
            finding=finding,
            finding_step=step,
            last_steps={kind: step},
            earliest_step=before[0] if before else first,
        )

    def _known(self) -> list[Incident]:
        return [*self._ended, *self.open]

    def _are_related(self, one: str, other: str) -> bool:
        pairs = ((watch.blank.kind, cause) for watch in self._watches for cause in watch.blank.follows)
        return any(pair in ((one, other), (other, one)) for pair in pairs)

    def _end(self, quiet_steps: int) -> list[Event]:
        events = []
        for incident in self.open:
            kinds = [
                (self._seen[ALL_KINDS if kind in self._turned_off else kind], last)
                for kind, last in incident.last_steps.items()
            ]
            if all(len(seen) >= quiet_steps and seen[-quiet_steps] > last for seen, last in kinds):
                incident.closed_step = max(seen[bisect(seen, last) + quiet_steps - 1] for seen, last in kinds)
                self._ended.append(incident)
                events.append(incident.publish("ended"))
        if events:
            self.open = [incident for incident in self.open if not incident.ended]
        return events


def describe(row: Row) -> str:
    return f"{row['severity'].upper()} {row['kind']} at step {row['step']}: {row['message']}"
