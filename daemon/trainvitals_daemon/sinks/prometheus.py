"""The daemon's metrics. The ingest loop updates them; a scrape, on another thread, changes nothing."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trainvitals.protocol.catalogue import METRICS, PEAK_WINDOW_SECONDS
from trainvitals.protocol.catalogue.kinds import KINDS
from trainvitals.protocol.catalogue.metrics import labels_of
from trainvitals.protocol.frames import Refusal
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.detectors.finding import SEVERITIES, Severity
from trainvitals_daemon.merge.step import NORM_COLUMNS, MergedStep
from trainvitals_daemon.sinks.budget import Offer, Ranking, Sample, choose
from trainvitals_daemon.sinks.gauges import MAX_SERIES, details

# A finished run's series stay long enough for its last peak to be scraped.
LINGER_SECONDS = PEAK_WINDOW_SECONDS

_GAUGE_COLUMNS = {
    **{name: name for name in ("step", "loss", "partial_loss", "tokens_per_second", *NORM_COLUMNS.values())},
    "last_step_timestamp_seconds": "time",
    "learning_rate": "lr",
    "step_duration_seconds": "step_seconds",
}
# One metric of one run may take this share of max_series, if that is more than MAX_SERIES.
_ONE_IN = 40
_RUN_COUNTERS = ("steps", "skipped_steps", "nonfinite_steps", "probe_errors", "frames_lost")


class _IncidentCounts(Counter[tuple[str, str]]):
    """Remembers when each count rose. No query sees a rise that came before the first scrape."""

    def __init__(self) -> None:
        super().__init__()
        self.times: dict[tuple[str, str], float] = {}

    def __setitem__(self, labels: tuple[str, str], count: int) -> None:
        self.times[labels] = time.time()
        super().__setitem__(labels, count)


class RunMetrics:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.incidents = _IncidentCounts()
        self.open_incidents: dict[int, list[tuple[str, Severity]]] = {}
        self.kinds: tuple[str, ...] = KINDS
        self.live_attempts = 0
        self.idle_since = 0.0
        self._latest: tuple[int, MergedStep] | None = None
        self._periodic: MergedStep | None = None
        # By source: falling values with their times, so that the first one in the window is its maximum.
        self._peaks: dict[str, deque[tuple[float, float]]] = {source: deque() for source in NORM_COLUMNS}

    def observe(self, attempt: int, merged: MergedStep, is_revision: bool, now: float) -> None:
        if self._latest is None or (attempt, merged.step) >= (self._latest[0], self._latest[1].step):
            self._latest = attempt, merged
            self._periodic = merged if merged.is_periodic else self._periodic
        if not is_revision:
            self.counts["steps"] += 1
            self.counts["skipped_steps"] += bool(merged.row["skipped"])
            self.counts["nonfinite_steps"] += merged.is_nonfinite() and not merged.row["skipped"]
        for source, norm in list(merged.norms().items())[:1]:
            if math.isfinite(norm):
                peaks = self._peaks[source]
                while peaks and peaks[-1][1] <= norm:
                    peaks.pop()
                peaks.append((now, norm))
                while peaks[0][0] < now - PEAK_WINDOW_SECONDS:
                    peaks.popleft()

    def offer(self, now: float, most: int) -> Offer:
        """With up to `most` series of each detailed metric."""
        still_open = Counter(labels for each in self.open_incidents.copy().values() for labels in each)
        vital, zeros = list(self._vital_samples(now)), []
        for name, counts in (("incidents", self.incidents), ("incidents_open", still_open)):
            every: list[Sample] = [(name, it, counts[it]) for it in itertools.product(self.kinds, SEVERITIES)]
            vital += [sample for sample in every if sample[2]]
            quiet = [sample for sample in every if not sample[2]]
            zeros.append(Ranking(name, quiet, len(quiet)))
        latest = self._latest and self._latest[1]
        detail = list(details(latest, self._periodic or latest, most)) if latest else []
        urgency = (bool(still_open), bool(self.incidents), bool(self.live_attempts))
        return Offer(urgency, vital, zeros, detail)

    def _vital_samples(self, now: float) -> Iterator[Sample]:
        yield from ((name, (), self.counts[name]) for name in _RUN_COUNTERS)
        yield from (("incident_timestamp_seconds", *item) for item in self.incidents.times.copy().items())
        for source, peaks in self._peaks.items():
            recent = [norm for moment, norm in peaks.copy() if moment >= now - PEAK_WINDOW_SECONDS]
            if recent:
                yield "grad_norm_peak", (source,), recent[0]
        if self._latest is not None:
            attempt, merged = self._latest
            yield "attempt", (), attempt
            yield "missing_ranks", (), len(merged.row["missing_ranks"])
            for name, column in _GAUGE_COLUMNS.items():
                if merged.row[column] is not None:
                    yield name, (), merged.row[column]


class Metrics(Collector):
    def __init__(self, settings: Settings) -> None:
        self._scope = "node" if settings.upstream else "job"
        self._max_series = settings.max_series
        # Those of a daemon with `upstream` or `listen`.
        self.links: dict[str, float] = {}
        self.runs: dict[str, RunMetrics] = {}
        self.counts: Counter[str] = Counter()
        self.notifications: Callable[[], Mapping[tuple[str, Any], int]] = dict
        self.rejected: dict[str, int] = dict.fromkeys((*get_args(Refusal), "internal_error"), 0)

    def drop_finished(self, now: float) -> None:
        for name, run in list(self.runs.items()):
            if not run.live_attempts and now - run.idle_since > LINGER_SECONDS:
                del self.runs[name]

    def collect(self) -> Iterator[Metric]:
        kinds = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily}
        families = {
            name: kinds[metric.kind](f"trainvitals_{name}", metric.help, labels=labels_of(metric))
            for name, metric in METRICS.items()
        }
        for name, labels, value in self._samples():
            families[name].add_metric(labels, value)
        return (family for family in families.values() if family.samples)

    def _samples(self) -> Iterator[Sample]:
        own = list(self._own_samples())
        now, most = time.monotonic(), max(MAX_SERIES, self._max_series // _ONE_IN)
        offers = {run: metrics.offer(now, most) for run, metrics in self.runs.copy().items()}
        # Saying what was left out takes up to a series per metric.
        kept, left_out = choose(offers, self._max_series - len(own) - len(METRICS))
        yield from own
        yield from (("series_left_out", (name,), count) for name, count in left_out.items() if count)
        for run, samples in kept.items():
            yield from ((name, (run, *labels, self._scope), value) for name, labels, value in samples)

    def _own_samples(self) -> Iterator[Sample]:
        yield from ((name, (), self.counts[name]) for name in ("frames_received", "archive_errors"))
        yield from (("frames_rejected", (reason,), count) for reason, count in self.rejected.items())
        yield from (("notifications", labels, count) for labels, count in self.notifications().items())
        yield from ((name, (), value) for name, value in self.links.copy().items())
