"""/metrics stays under max_series, keeps the worst, and says what it left out."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import eventually, get
from tests.support.ranks import Rank
from trainvitals.protocol import frames
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.sinks.budget import Offer, Ranking, choose
from trainvitals_daemon.sinks.prometheus import Metrics, RunMetrics

RANKS, LAYERS, EXPERTS = 8, 61, 256
HOT, DEAD = (40, 7), (3, 200)


def route(daemon, run):
    counts = np.random.default_rng(0).integers(90, 110, (LAYERS, EXPERTS)).astype(float)
    counts[HOT], counts[DEAD] = 5000, 0
    ranks = [
        Rank(daemon.endpoint, rank, RANKS, 0, run=run, launch=run.rjust(16, "0")) for rank in range(RANKS)
    ]
    for number, rank in enumerate(ranks):
        first = len(rank.entries)
        rank.entries += [frames.Entry("experts", f"layers.{layer}.mlp") for layer in range(LAYERS)]
        vectors = [
            frames.Vector(at, frames.pack_floats(np.r_[1, 1, row])) for at, row in enumerate(counts, first)
        ]
        rank.step(1, vectors=vectors, signals=["grad", "experts"], phases=frames.Phases(number, 1, 1, 1, 0))
    eventually(lambda: daemon.metric("missing_ranks", run=run) == 0)
    for rank in ranks:
        rank.close()


@pytest.mark.parametrize(("limit", "runs"), [(None, "a"), (500, "ab")])
def test_large_mixture_keeps_its_worst_experts(start_daemon, limit, runs):
    daemon = start_daemon(TRAINVITALS_MAX_SERIES=str(limit or ""))
    for run in runs:
        route(daemon, run)
    samples = [
        it for family in text_string_to_metric_families(get(f"{daemon.url}/metrics")) for it in family.samples
    ]

    def named(name):
        return [sample for sample in samples if sample.name == f"trainvitals_{name}"]

    assert len(samples) <= (limit or 10_000)
    kept = {(it.labels["run"], it.labels["name"], int(it.labels["expert"])) for it in named("expert_load")}
    assert {(run, f"layers.{layer}.mlp", expert) for run in runs for layer, expert in (HOT, DEAD)} <= kept
    left_out = {sample.labels["metric"]: sample.value for sample in named("series_left_out")}
    assert len(kept) + left_out["expert_load"] == len(runs) * LAYERS * EXPERTS
    assert sum(sample.value for sample in named("run_series_left_out")) == sum(left_out.values())
    phases = Counter((it.labels["run"], it.labels["rank"]) for it in named("rank_phase_seconds"))
    assert set(phases.values()) == {len(frames.Phases._fields)}
    assert {(run, str(RANKS - 1)) for run in runs} <= set(phases)


def test_of_too_many_runs_the_one_with_an_incident_stays():
    metrics = Metrics(Settings(max_series=500))
    metrics.runs = {f"run{number}": RunMetrics() for number in range(256)}
    metrics.runs["run255"].incidents["hang", "critical"] += 1
    samples = [sample for family in metrics.collect() for sample in family.samples]

    assert 400 < len(samples) <= 500
    paging = [it.labels["run"] for it in samples if it.name == "trainvitals_incident_timestamp_seconds"]
    assert paging == ["run255"]


@given(
    st.lists(st.tuples(st.integers(0, 9), st.lists(st.integers(0, 40), max_size=4)), max_size=6),
    st.integers(0, 200),
)
def test_every_series_is_kept_or_counted_and_no_room_is_wasted(sizes, room):
    def samples(count):
        return [("metric", (), at) for at in range(count)]

    offers = {
        str(run): Offer((), samples(vital), [], [Ranking("metric", samples(it), it) for it in detail])
        for run, (vital, detail) in enumerate(sizes)
    }
    kept, left_out = choose(offers, room)
    count = sum(map(len, kept.values()))

    assert count <= room
    assert count - len(kept) + left_out.total() == sum(vital + sum(detail) for vital, detail in sizes)
    assert count == room or len(kept) < len(offers) or not left_out.total()
