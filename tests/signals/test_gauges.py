"""The example model fills every signal's table, and /metrics shows what the archive holds."""

import subprocess
from collections import Counter, defaultdict

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.test_prometheus import SERVERS
from tests.support.lab import Lab
from tests.support.processes import ROOT, eventually, get
from tests.support.ranks import Rank
from trainvitals.protocol import frames
from trainvitals.protocol.catalogue import METRICS
from trainvitals.protocol.frames import Entry
from trainvitals_daemon.sinks.gauges import MAX_SERIES

STEPS = 20
EXAMPLE = {"CONFIG": str(ROOT / "examples/recurrent_moe.toml"), "INTERVAL": "5"}
VECTORS = ("experts", "collapse", "scalars", "direction", "attention", "spectrum", "collectives")


def scrape(daemon, run):
    """By metric, and by the values of its labels after `run`."""
    series = defaultdict(dict)
    for family in text_string_to_metric_families(get(f"{daemon.url}/metrics")):
        name = family.name.removeprefix("trainvitals_")
        for sample in (it for it in family.samples if it.labels.get("run") == run):
            series[name][tuple(sample.labels[key] for key in METRICS[name].labels[1:])] = sample.value
    return series


def last_rows(job, table):
    return [row for row in job.run.rows(table) if row["step"] == STEPS]


@pytest.fixture(scope="module")
def lab():
    """Other tests' runs would take their share of the limit on series."""
    with Lab.temporary() as own:
        yield own


@pytest.fixture(scope="module")
def example(lab):
    job = lab.probed("selecting.example", 2, EXAMPLE, steps=STEPS)
    job.series, job.exposed = scrape(lab.daemon, "recurrent-moe"), get(f"{lab.daemon.url}/metrics")
    return job


@pytest.mark.parametrize("table", [*VECTORS, "histograms", "stacks", "cycles", "groups"])
def test_example_fills_every_column_on_two_ranks(example, table):
    rows = last_rows(example, table)
    empty = {column for column in rows[0] if all(row[column] is None for row in rows)}
    assert empty <= {"partial", *(("cycle", "rank") if table == "histograms" else ())}
    assert not any(row.get("partial") for row in rows)
    assert example.notes == []


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if metric.source])
def test_gauge_equals_its_column(example, name):
    (table, column), labels = METRICS[name].source, METRICS[name].labels[1:]
    expected = {
        tuple("" if row[label] is None else str(row[label]) for label in labels): row[column]
        for row in last_rows(example, table)
        if row[column] is not None
    }
    assert expected
    assert example.series[name] == pytest.approx(expected)


def test_promtool_accepts_every_gauge(example):
    lint = subprocess.run(
        [SERVERS / "promtool", "check", "metrics"], input=example.exposed, capture_output=True, text=True
    )
    assert (lint.returncode, lint.stdout, lint.stderr) == (0, "", "")


def test_gauges_that_pool_or_unfold_rows(example):
    residual = {key[2:]: row for key, row in example.tensors().items() if key[:2] == (STEPS, "residual")}
    norms = {key: row["token_norm"] for key, row in residual.items() if len(key) == 1}
    scalars, sizes, shares = {}, Counter(), {}
    for row in last_rows(example, "scalars"):
        scalars |= {(row["name"], str(at)): value for at, value in enumerate(row["transformed"])}
    for row in last_rows(example, "collectives"):
        sizes[row["call_site"], row["operation"]] += row["bytes"]
    for signal in ("adam_update", "grad"):
        rows = [row for row in last_rows(example, "histograms") if row["signal"] == signal]
        counts = np.sum([[row["below"], *row["counts"], row["above"]] for row in rows], axis=0)
        edges = [*np.linspace(rows[0]["low"], rows[0]["high"], len(counts) - 1), np.inf]
        shares[signal] = np.column_stack([edges, counts / counts.sum()])

    for name, expected in {"residual_token_norm": norms, "scalar_value": scalars}.items():
        assert example.series[name] == pytest.approx(expected)
    assert example.series["collective_bytes"] == sizes
    for signal, expected in shares.items():
        series = example.series["bin_share"].items()
        found = sorted((float(upper), share) for (each, upper), share in series if each == signal)
        assert np.array(found) == pytest.approx(expected, abs=1e-6)


def test_one_chosen_rank_gives_its_collectives_and_no_gauge_of_the_whole_job(lab):
    job = lab.probed("selecting.example", 2, EXAMPLE | {"RANKS": "1", "RUN": "one-rank"}, steps=STEPS)
    series = scrape(lab.daemon, "one-rank")

    rows = last_rows(job, "collectives")
    assert {row["rank"] for row in rows} == {1}
    assert series["collective_bytes"] == {(row["call_site"], "all_reduce"): row["bytes"] for row in rows}
    assert not {"effective_rank", "dead_experts", "attention_entropy"} & set(series)


def send(rank, step, signal, vectors):
    """A vector for each entry of the signal."""
    entries = [at for at, entry in enumerate(rank.entries) if entry.signal == signal]
    values = (frames.pack_floats(np.array(it, float)) for it in vectors)
    packed = list(map(frames.Vector, entries, values))
    rank.step(step, vectors=packed, signals=["grad", "histograms", *VECTORS])


def test_only_the_worst_series_are_kept(daemon):
    rank, layers = Rank(daemon.endpoint), range(MAX_SERIES + 50)
    rank.entries += [Entry("experts", f"layers.{layer}.mlp") for layer in layers]
    send(rank, 1, "experts", [[0, 0, 1, 1 + layer] for layer in layers])
    eventually(lambda: daemon.metric("step") == 1)
    series = scrape(daemon, "job")
    rank.close()

    worst = {(f"layers.{layer}.mlp", "") for layer in layers[-MAX_SERIES:]}
    assert set(series["expert_load_entropy"]) == set(series["expert_max_over_mean"]) == worst
    assert len(series["dead_experts"]) == MAX_SERIES


def test_a_layer_has_no_norm_while_a_rank_with_other_experts_is_missing(daemon):
    ranks = [Rank(daemon.endpoint, number, 2) for number in range(2)]
    for number, rank in enumerate(ranks):
        rank.place = frames.Place(number, 2, uniform=False)
        rank.entries = [Entry("grad", f"layers.0.experts.{number}", layer="layers.0")]
        rank.step(1, [3.0 + number])
    eventually(lambda: scrape(daemon, "job")["layer_grad_norm"] == {("layers.0",): 5})
    ranks[1].close()
    ranks[0].step(2, [3.0])
    eventually(lambda: any(2 in it.values() for name, it in scrape(daemon, "job").items() if name == "step"))
    assert scrape(daemon, "job")["layer_grad_norm"] == {}
    ranks[0].close()


def test_malformed_vectors_cost_the_daemon_nothing(daemon):
    signals = [*VECTORS, "histogram_adam_update", "histogram_grad", "grad", "novel"]
    generator, rank = np.random.default_rng(0), Rank(daemon.endpoint)
    # Those of each signal's real vectors, and others.
    lengths = [0, 1, 2, 3, 6, 7, 11, 19, 21, 23, 33, 65]
    rank.entries += [Entry(signal, f"a {length}") for signal in signals for length in lengths]
    fillings = [[0], [-1], [1e300], [np.nan], [np.inf, -np.inf], [0, 1, -1, 0.5, 1e-320, 1e300]]
    for step, (signal, values) in enumerate(((a, b) for a in signals for b in fillings), 1):
        send(rank, step, signal, [generator.choice(values, length) for length in lengths])
        eventually(lambda: daemon.metric("step") == step)  # noqa: B023
    rank.close()

    assert not any(daemon.status().rejected.values()), daemon.log.read_text()
    assert daemon.metric("archive_errors_total") == 0
    assert daemon.stop() == 0
    assert "Warning" not in daemon.log.read_text()
    run = daemon.run("job")
    assert [row["grad_norm"] for row in run.rows("steps")] == [5] * step
    assert all(run.rows(table) for table in (*VECTORS, "histograms"))
    assert all(count >= 0 for row in run.rows("experts") for count in row["counts"] or ())
