"""Which signals are on, and passes each of them the events that it asked for."""

import difflib
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle import passes
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.schedule import Schedule
from trainvitals.cycle.trainee import Stepping
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.catalogue.signals import EACH_INTERVAL, ON_CHOSEN_STEPS, SIGNALS
from trainvitals.protocol.frames import Place, StepSource
from trainvitals.protocol.selection import DEFAULT, matches
from trainvitals.signals.activations import Activations
from trainvitals.signals.attention import Attention
from trainvitals.signals.audit import Audit
from trainvitals.signals.collectives import Collectives
from trainvitals.signals.collector import Collector
from trainvitals.signals.direction import Direction
from trainvitals.signals.evidence import Evidence
from trainvitals.signals.experts import Experts
from trainvitals.signals.fingerprints import Fingerprints
from trainvitals.signals.gradients import Gradients
from trainvitals.signals.histograms import AdamQuotients
from trainvitals.signals.identity import Identity
from trainvitals.signals.local_gradients import LocalGradients
from trainvitals.signals.outline import Outline
from trainvitals.signals.residual import Residual
from trainvitals.signals.scalars import Scalars
from trainvitals.signals.spectrum import Spectrum
from trainvitals.signals.update import Update
from trainvitals.signals.weights import OptimizerState, Weights
from trainvitals.structure.sites import Role
from trainvitals.transport.outbox import Standing

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "selection"
_COLLECTORS: tuple[type[Collector], ...] = (
    *(Residual, Attention),
    *(Update, Weights, Fingerprints, OptimizerState, Scalars, Direction, AdamQuotients, Spectrum),
)


class Panel:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.selection = session.settings.selection()
        self.schedule = Schedule(self.selection)
        self.signals = frozenset(self.selection.signals)
        # Whether the work now running may belong to a step that takes the periodic signals.
        self.periodic = False
        self._every_step = False
        # What compiled graphs were built without.
        self.fixed: set[str] = set()
        self.gradients: Gradients | None = None
        self.local_gradients: LocalGradients | None = None
        self.activations = Activations(session)
        self.experts = Experts(session)
        self.collectives = Collectives(session)
        self.evidence, self.identity, self.audit = Evidence(session), Identity(session), Audit(session)
        self._outline = Outline(session)
        self._all = [
            *(self.activations, self.experts, self.collectives, self.identity, self._outline, self.evidence),
            *(kind(session) for kind in _COLLECTORS),
            self.audit,
        ]
        self._on: list[Collector] = []
        self._checked: object = None
        self._switch()

    @guarded(PART)
    def prepare(self) -> None:
        """For the step about to run."""
        candidates = self._session.counter.candidates()
        self.schedule.hear(self._session.sender.take_changes() or ())
        selection, extra = self.schedule.at(candidates[0])
        signals = selection.signals_of(rank_and_world_size()[0], candidates[0]) | (extra - self.fixed)
        self._every_step = bool(extra) or not signals.isdisjoint(ON_CHOSEN_STEPS)
        self.periodic = any(self._is_periodic(step, selection.interval) for step in candidates)
        if selection is not self.selection or signals != self.signals:
            self.selection, self.signals = selection, signals
            self._switch()
            self.arrange()
            self._session.registry.verify()
        takes_histograms = self.periodic and "histograms" in signals
        self._session.meter.bins = {it.signal: it for it in selection.histograms if takes_histograms}

    def arrange(self) -> None:
        """After a change of settings or a survey. Not guarded, since a survey may come while compiling."""
        registry, selection = self._session.registry, self.selection
        sites = registry.all_sites.copy()
        for site in sites.values():
            site.watchers = [None, None]
        trainees = list(registry.trainees.values())
        for trainee in trainees:
            trainee.chosen = [held for held in trainee.holdings if matches(held.name, selection.parameters)]
        self._on = [collector for collector in self._all if collector.is_on()]
        for collector in self._all:
            collector.arrange(list(sites.values()) if collector in self._on else [])
        registry.sites.clear()
        registry.sites.update(
            (key, site) for key, site in sites.items() if site.watchers[True] or site.role is not Role.INNER
        )

    def before_step(self, stepping: Stepping) -> None:
        for collector in self._on if self.periodic else ():
            collector.before_step(stepping)

    def after_step(self, stepping: Stepping, step: int) -> None:
        if self._is_periodic(step, self.selection.interval):
            for collector in self._on:
                collector.after_step(stepping, self._session.journal.draft)
        if self._session.counter.complete:
            self._check_globs()
            if self._outline.end_step():
                self.arrange()

    def sign(self, draft: Draft) -> None:
        """Says which signals were taken in full, of those that have no one moment."""
        if passes.PART not in notices.failed_parts:
            draft.signals.update(
                name
                for name in self.signals - notices.failed_parts
                if SIGNALS[name].inside and (self.periodic or SIGNALS[name].when != EACH_INTERVAL)
            )
        if self._session.meter.bins and "histograms" not in notices.failed_parts:
            draft.signals.add("histograms")

    def standing(self, place: Place, step_source: StepSource) -> Standing:
        return Standing(place, step_source, self.selection, self.schedule.heard, sorted(self.fixed))

    def note_compiled(self) -> None:
        inside = {name for name, signal in SIGNALS.items() if signal.inside}
        self.fixed |= {"targets", *(inside - self.signals)}

    def _is_periodic(self, step: int, interval: int) -> bool:
        return self._every_step or step % interval == 0

    def _switch(self) -> None:
        meter, registry = self._session.meter, self._session.registry
        self.gradients = (self.gradients or Gradients(meter)) if "grad" in self.signals else None
        is_local = "grad_local" in self.signals
        self.local_gradients = (self.local_gradients or LocalGradients(meter)) if is_local else None
        registry.stale |= bool(registry.trainees) and registry.keep_unreduced != is_local
        registry.keep_unreduced = is_local

    @guarded(PART)
    def _check_globs(self) -> None:
        """Not at the survey, since a script may yet make another model and its optimizer."""
        if self._checked is self.selection:
            return
        registry, selection = self._session.registry, self.selection
        self._checked = selection
        held = [*(it for trainee, _ in registry.live() for it in trainee.holdings), *registry.frozen()]
        where = " of this pipeline stage" * (registry.place.stage_count > 1)
        modules = [name for _, name in registry.named]
        _report_misses("targets", set(selection.targets) - {DEFAULT}, modules, f"module{where}")
        required = [it.glob for it in selection.watch if it.required and "evidence" in selection.signals]
        _report_misses("watch", required, [it.name for it in held], f"parameter{where}")
        for key in ("parameters", "softplus", "sigmoid", "groups"):
            _report_misses(key, getattr(selection, key), [it.name for it in held], f"parameter{where}")


def _report_misses(key: str, globs: Iterable[str], names: Collection[str], what: str) -> None:
    for glob in sorted(globs):
        if not any(matches(name, [glob]) for name in names):
            stem = glob.strip("*.").lower()
            near = [name for name in names if stem in name.lower()][:3]
            near = near or difflib.get_close_matches(glob, names, 3, 0.3)
            hint = f"; the nearest are {', '.join(near)}" if near else ""
            notices.note(f"the glob {glob!r} in `{key}` matches no {what}{hint}.")
