"""The `experts` signal: tokens per expert, from the choice that the router really made.

A vector is the sum of the router's entropies, the number of tokens in that sum, and then the counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainvitals import devices, notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.passes import IGNORED, Call, Visit
from trainvitals.kernels.counting import entropies_of
from trainvitals.kernels.pieces import at_least_single, spread_rows
from trainvitals.kernels.reading import Array, Reading, fetched
from trainvitals.kernels.summarise import real_values
from trainvitals.layouts import dtensor
from trainvitals.protocol.frames import NO_CYCLE, Position
from trainvitals.signals.collector import Collector
from trainvitals.signals.logbook import read_values
from trainvitals.signals.nested import first_float, float_inputs, tensors_in
from trainvitals.structure.mixtures import Mixture
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

SIGNAL = "experts"
_MAX_LOGITS = 1 << 20
_NO_ENTROPY = Reading(np.zeros(2))
_UNSEEN = "the choice of experts in {} is not visible; give it to trainvitals.experts(name, counts)."


@dataclass(slots=True)
class _Routing:
    """One call of a mixture, so far."""

    mixture: Mixture[Site]
    # Of the router's latest call: its tokens, its choice, and what it returned with a number per expert.
    tokens: int | None = None
    counts: Reading | None = None
    scores: list[Tensor] = field(default_factory=list)
    # The router's calls, and those of them since an expert last ran.
    calls: int = 0
    unused: int = 0
    # The choices that the experts acted on. There are several where tokens are routed in chunks.
    used: list[Reading | None] = field(default_factory=list)
    entropy: Reading = _NO_ENTROPY
    # By expert: the rows that it was given.
    rows: dict[int, int] = field(default_factory=dict)
    # Whether an expert was given only some of the tokens.
    selects: bool = False

    def use(self, arguments: object = ()) -> None:
        """Of several calls of the router in a row, there is no telling which one is acted on."""
        if self.unused:
            self.used.append((self.counts or _counts(arguments, self)) if self.unused == 1 else None)
            self.unused = 0

    def total(self) -> Reading | None:
        if not self.used:
            self.use()
        known = list(filter(None, self.used))
        return reduce(_added, known) if known and len(known) == len(self.used) else None

    def add_entropy(self, entropy: Reading) -> None:
        self.entropy = entropy if self.entropy is _NO_ENTROPY else _added(self.entropy, entropy)


class Experts(Collector):
    signals = (SIGNAL,)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._named: dict[tuple[Site | None, str], Site] = {}
        # The blocks in which the script reports by itself.
        self._told: set[str] = set()
        # The mixtures whose experts have been seen to get just the tokens that chose them. By name, since
        # an incident brings a new survey, and so new sites.
        self._sparse: set[str] = set()

    def arrange(self, sites: Sequence[Site]) -> None:
        for site in sites:
            if (mixture := site.mixture) is not None:
                site.watch(self._entered, self._left, always=True)
                if mixture.scorer is not None:
                    mixture.scorer.watch(after=partial(self._scored, site))
                mixture.router.watch(after=partial(self._routed, site), always=True)
                if mixture.together is not None:
                    mixture.together.watch(partial(self._dispatched, site), always=True)
                for index, expert in enumerate(mixture.apart):
                    expert.watch(partial(self._expert_entered, site, index), always=True)

    @guarded("experts()")
    def report(self, name: str, counts: object, visit: Visit | None = None) -> None:
        """The public call."""
        passes = self.session.passes
        visit = visit or passes.thread.visit
        if visit is IGNORED or not (self.is_on() and (visit or passes.takes_loose_values())):
            return
        try:
            reading = read_values(counts, allow_text=False)[0]
        except (TypeError, ValueError) as error:
            notices.note(f"experts({name!r}, ...) is left out: {error}.")
            return
        site = self._site_named(str(name), visit.block if visit else None)
        measurement = self._measurement(site, visit.count(site) if visit else NO_CYCLE, _NO_ENTROPY, reading)
        if visit and site.layer and site.layer not in self._told:
            self._told.add(site.layer)
            visit.measurements = [it for it in visit.measurements if not self._is_found_in(site.layer, it)]
        (visit or self.session.journal.current()).measurements.append(measurement)

    def _site_named(self, name: str, block: Site | None) -> Site:
        if (block, name) not in self._named:
            site = Site(name, Role.TAP, stage=self.session.registry.place.stages[0])
            if block is not None:
                site.name = name if f"{name}.".startswith(f"{block.name}.") else f"{block.name}.{name}"
                site.layer, site.stage = block.name, block.stage
                site.position = Position(block.position.stack, block.position.depth, "moe")
            self._named[block, name] = site
        return self._named[block, name]

    def _is_found_in(self, layer: str, measurement: Measurement) -> bool:
        entries = (self.session.meter.manifest.entries[it.entries[0]] for it in measurement.vectors)
        return any((entry.signal, entry.layer) == (SIGNAL, layer) for entry in entries)

    @guarded(SIGNAL)
    def _entered(self, call: Call) -> None:
        assert call.site.mixture is not None
        call.visit.kept[SIGNAL, call.site] = _Routing(call.site.mixture)

    @guarded(SIGNAL)
    def _scored(self, site: Site, call: Call) -> None:
        if (routing := call.visit.kept.get((SIGNAL, site))) is not None:
            routing.add_entropy(_entropy(first_float(call.output), routing.mixture.size, is_linear=True))

    @guarded(SIGNAL)
    def _routed(self, site: Site, call: Call) -> None:
        if (routing := call.visit.kept.get((SIGNAL, site))) is None:
            return
        fed = next(float_inputs(call.args, call.kwargs), None)
        routing.tokens = None if fed is None else fed.shape[:-1].numel()
        routing.counts = _counts(call.output, routing)
        routing.calls += 1
        routing.unused += 1
        size = routing.mixture.size
        floats = (it for it in tensors_in(call.output) if it.is_floating_point())
        routing.scores = [it for it in floats if it.shape[-1:] == (size,)]
        if self.session.panel.periodic and routing.mixture.scorer is None and routing.scores:
            first, *others = (_entropy(it, size, is_linear=False) for it in routing.scores[:2])
            routing.add_entropy(first.joined(others, lambda *found: max(found, key=lambda it: it[1])))

    @guarded(SIGNAL)
    def _dispatched(self, site: Site, call: Call) -> None:
        if (routing := call.visit.kept.get((SIGNAL, site))) is not None:
            routing.use((*call.args, *call.kwargs.values()))

    @guarded(SIGNAL)
    def _expert_entered(self, site: Site, index: int, call: Call) -> None:
        routing, fed = call.visit.kept.get((SIGNAL, site)), next(float_inputs(call.args, call.kwargs), None)
        if routing is not None and fed is not None:
            routing.use()
            rows = fed.shape[:-1].numel()
            routing.rows[index] = routing.rows.get(index, 0) + rows
            routing.selects |= rows not in (0, routing.tokens)

    @guarded(SIGNAL)
    def _left(self, call: Call) -> None:
        site, routing = call.site, call.visit.kept.pop((SIGNAL, call.site), None)
        if routing is None or call.output is None or site.layer in self._told:
            return
        counts = routing.total() or self._rows_given(site, routing) or _weighted(routing)
        if counts is None:
            counts = Reading(np.full(routing.mixture.size, np.nan))
            call.visit.deferred.append(partial(self._explain, site))
        shown = routing.mixture.router if site.role is Role.ROOT else site
        call.visit.measurements.append(self._measurement(shown, call.cycle, routing.entropy, counts))

    def _rows_given(self, site: Site, routing: _Routing) -> Reading | None:
        """Experts that get all the tokens, or as many as each other, may be masked afterwards or padded."""
        rows = np.array([routing.rows.get(index, 0) for index in range(routing.mixture.size)], dtype=float)
        if routing.selects and len(set(rows) - {0}) > 1:
            self._sparse.add(site.name)
        has_one_taker = rows.max() == rows.sum() == routing.tokens
        return Reading(rows) if site.name in self._sparse or (routing.rows and has_one_taker) else None

    def _explain(self, site: Site) -> None:
        if site.layer not in self._told and site.name not in self._sparse:
            notices.note(_UNSEEN.format(site.class_name))

    def _measurement(self, site: Site, cycle: int, entropy: Reading, counts: Reading) -> Measurement:
        reading = entropy.joined([counts], lambda *parts: np.concatenate(parts, dtype=np.float64))
        return Measurement.of(Vectors([self.entry_of(SIGNAL, site, cycle)], reading, summed=True))


def _added(first: Reading, second: Reading) -> Reading:
    return first.joined([second], np.add)


def _counts(values: object, routing: _Routing) -> Reading | None:
    """From a list of counts, or a tensor with each token's experts, as numbers or as a flag per expert."""
    size = routing.mixture.size
    for item in values if isinstance(values, tuple) else ():
        if type(item) is list and len(item) == size and all(type(it) is int for it in item):
            return Reading(np.array(item, dtype=float))
    for tensor in tensors_in(values):
        if tensor.is_floating_point() or tensor.dim() < 2 or private.is_transformed(tensor):
            continue
        if tensor.shape[:-1].numel() != routing.tokens or tensor.shape[-1] > size:
            continue
        local = dtensor.local(tensor)
        if tensor.dtype == torch.bool and tensor.shape[-1] == size:
            return fetched([local.reshape(-1, size).sum(0)])
        if tensor.shape[-1] == size:
            return _flags_or_numbers(local.reshape(-1, size), size)
        if tensor.dtype != torch.bool:
            return fetched([_tally(local, size)])
    return None


def _weighted(routing: _Routing) -> Reading | None:
    """From weights that a router returns beside its logits, if every token has equally many that are 0."""
    size, weights = routing.mixture.size, real_values(routing.scores[0]) if len(routing.scores) > 1 else None
    if weights is None or routing.calls > 1 or not weights.numel():
        return None
    chosen = weights.reshape(-1, size) != 0
    per_token = chosen.sum(1)

    def checked(facts: Array) -> Array:
        return facts[2:] if 0 < facts[0] == facts[1] < size else facts[2:] * np.nan

    return fetched([per_token.amin(), per_token.amax(), chosen.sum(0)]).joined([], checked)


def _tally(numbers: Tensor, size: int) -> Tensor:
    """A number outside the experts marks a dropped token, and on a device it would be fatal as an index."""
    return devices.tally(numbers.reshape(-1).long().clamp(-1, size).add_(1), size + 2)[1:-1]


def _flags_or_numbers(rows: Tensor, size: int) -> Reading:
    """Where every token goes to every expert, each number occurs equally often."""
    tokens = len(rows)

    def choose(numbers: Array, flags: Array) -> Array:
        # With two experts, a row of (0, 1) can be either.
        return flags if (numbers != tokens).any() else numbers if size > 2 else numbers * np.nan

    return fetched([_tally(rows, size)]).joined([fetched([rows.sum(0)])], choose)


def _entropy(scores: Tensor | None, size: int, is_linear: bool) -> Reading:
    """What a router returns may be logits, probabilities, or neither, such as sigmoid scores."""
    values = real_values(scores)
    if values is None or not values.numel() or values.shape[-1] != size:
        return _NO_ENTROPY
    rows = at_least_single(spread_rows(values.reshape(-1, size), max(_MAX_LOGITS // size, 1)))
    facts = [entropies_of(rows.softmax(1)).sum()]
    if not is_linear:
        facts += [entropies_of(rows).sum(), rows.amin(), (rows.sum(1) - 1).abs().amax()]
    return fetched(facts).joined([], partial(_judged, len(rows)))


def _judged(tokens: int, facts: Array) -> Array:
    if len(facts) == 1 or facts[2] < 0:
        return np.array([facts[0], tokens])
    # Half precision rounds a sum of probabilities by about this much.
    return np.array([facts[1], tokens]) if facts[2] > 0 and facts[3] < 0.02 else np.zeros(2)
