import math

import matplotlib.image
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import trainvitals
from trainvitals_daemon import open_run
from trainvitals_daemon.charts.grids import Axis, Thinner
from trainvitals_daemon.charts.model import thinned
from trainvitals_daemon.charts.sheets import sheets_of
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.page.report import content
from trainvitals_daemon.reports.figures import save_figures


def sheets(folder):
    return {sheet.name: sheet for sheet in sheets_of(Survey(open_run(folder)))}


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(2, 40))
def test_thinning_a_curve_keeps_its_extremes(values, most):
    values = np.array(values)
    steps, kept = thinned(np.arange(len(values), dtype=float), values, most)
    np.testing.assert_array_equal(kept, values[steps.astype(int)])
    assert len(kept) <= most
    finite = [it for it in values if math.isfinite(it)]
    assert not finite or {min(finite), max(finite)} <= set(kept)


@settings(max_examples=25)
@given(st.integers(0, 9999), st.sampled_from([100.0, 0.01]), st.integers(200, 5000))
def test_thinning_a_table_keeps_a_peak_or_dip_however_it_is_chunked(step, odd, chunk_rows):
    values = np.random.default_rng(0).uniform(0.95, 1.05, 10_000)
    values[step] = odd
    rows = pl.DataFrame({"attempt": 1, "step": range(10_000), "name": "a", "value": values})
    whole, chunked = (
        Thinner(Axis(0, 9999), ["name"], ["value"]).add_all(rows.iter_slices(it))
        for it in (10_000, chunk_rows)
    )
    np.testing.assert_array_equal(chunked.values["value"], whole.values["value"])
    assert set(chunked.values["value"][0]) <= set(values)
    assert abs(chunked.steps[chunked.values["value"][0] == odd].item() - step) <= chunked.reach


def test_what_a_real_run_shows_against_pandas(looping, stored):
    found, steps, tensors = sheets(looping), stored(looping, "steps"), stored(looping, "tensors")
    _, average, validation = found["training"].panels[0].lines
    np.testing.assert_allclose(average.y[2:-2], steps["loss"].rolling(5, center=True).mean()[2:-2])
    assert validation.x.tolist() == [20, 40]
    early, late = found["loss-by-position"].panels[0].lines
    positions = np.array(steps["position_loss"].tolist())
    np.testing.assert_allclose([early.y, late.y], [positions[:4].mean(0), positions[-4:].mean(0)])
    heat = found["gradient-map"].panels[0]
    norms = tensors.query("signal == 'grad' and layer == 'L_level.layers.1'").groupby("step")["norm"]
    np.testing.assert_allclose(heat.values[heat.rows.index("L_level.layers.1")], norms.agg(np.linalg.norm))
    stream = tensors.query("signal == 'residual' and stack == 'L_level.layers' and part == 'mlp'")
    means = stream.groupby(["cycle", "step"])["token_norm"].mean()
    np.testing.assert_allclose(found["unroll-L_level.layers"].panels[1].lines[3].y, means[3] / means[0], 1e-6)
    counts = stored(looping, "experts").query("name == 'H_level.layers.0.mlp' and cycle == 1")["counts"]
    np.testing.assert_allclose(found["expert-load"].panels[1].lines[2].y, [it[2] / sum(it) for it in counts])
    bins = stored(looping, "histograms").query("signal == 'grad' and name == 'embed.weight'")["counts"]
    (panel,) = (it for it in found["histograms-grad"].panels if it.title.startswith("embed"))
    np.testing.assert_allclose(panel.values.T, np.array(bins.tolist()) / (10 * 48))


def test_only_figures_with_data_and_no_file_of_anothers_is_touched(spiky, tmp_path):
    (tmp_path / "experts.png").write_text("mine")
    paths = trainvitals("plot", spiky, "-o", tmp_path, PYTHONWARNINGS="error").stdout.split()
    assert paths == [str(tmp_path / f"{name}.png") for name in ("training", "gradients", "gradient-map")]
    assert (tmp_path / "experts.png").read_text() == "mine"


def test_partial_layers_are_labelled(tmp_path, append):
    row = {"step": 1, "signal": "grad", "name": "a"}
    tables = {"tensors": [row | {"sampled_fraction": None}], "partial_tensors": [row | {"norm": 3}]}
    assert sheets(append(tmp_path, steps=[{"step": 1}], **tables))["gradients"].notes == [
        "partial: some ranks only"
    ]


def test_the_close_points_around_an_incident_do_not_shift_the_median(tmp_path, append):
    steps = sorted({*range(10, 101, 10), *range(85, 96)})
    rows = [{"step": step, "signal": "grad", "name": "a", "norm": 4 if step > 80 else 1} for step in steps]
    _, heat = sheets(append(tmp_path, steps=[{"step": it} for it in steps], tensors=rows))["gradients"].panels
    assert heat.values[0].tolist() == [row["norm"] for row in rows]


def test_a_deep_model_names_its_ends_and_rings_the_layer_of_an_incident(tmp_path, append):
    layers = ["embed", *(f"layers.{at}" for at in range(80)), "norm", "head"]
    rows = [
        {"step": 1, "signal": "grad", "name": it, "norm": 0.03 * at} for at, it in enumerate(layers[::-1], 1)
    ]
    lines, heat = sheets(append(tmp_path, steps=[{"step": 1}], tensors=rows))["gradients"].panels
    named = [line.label for line in lines.legend()]
    assert (named[:2], named[-3:], len(named)) == (layers[:2], layers[-3:], 11)
    incidents = [{"step": 1, "severity": "warning", "name": it} for it in ("layers.47.mlp.weight", None)]
    assert [heat.rows[row] for _, row, _ in heat.origins(incidents)] == ["layers.47"]
    assert heat.ticks() == [0.5, 1, 2]


@pytest.mark.wide
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [None, math.nan, 0.0, -1.0, 1e300])
def test_one_step_of_odd_values_in_every_table(tmp_path, append, value):
    known = value if value is not None and math.isfinite(value) else None
    place = {"step": 1, "name": "a.0.b", "layer": "a.0", "stack": "a", "part": "attn"}
    append(tmp_path, tensors=[place | {"signal": "residual", "token_norm": known, "var": known}])
    append(
        tmp_path,
        steps=[
            {
                "step": 1,
                "loss": value,
                "grad_norm": value,
                "lr": value,
                "position_loss": [value or 0],
                "x": value,
            }
        ],
        tensors=[place | {"signal": "grad", "norm": known}],
        stacks=[place | {"cycle": cycle, "token_norm": known, "norm_ratio": known} for cycle in (None, 0, 1)],
        experts=[place | {"counts": [0, 0]}],
        collapse=[place | {"effective_rank": known}],
        scalars=[place | {"values": [value]}],
        ranks=[{"step": 1, "rank": rank, "data_seconds": known} for rank in range(20)],
        histograms=[
            place
            | dict.fromkeys(("low", "below", "above", "nonfinite"), 0)
            | {"signal": "grad", "high": 1, "counts": [0], "sampled_fraction": 1}
        ],
    )
    assert "training.png" in [path.name for path in save_figures(open_run(tmp_path), tmp_path)]
    assert content([open_run(tmp_path)])["runs"][0]["steps"] == [1, 1]


@pytest.mark.wide
def test_every_figure_of_a_looping_mixture_is_drawn(looping, tmp_path):
    paths = {path.stem: path for path in save_figures(open_run(looping), tmp_path)}
    assert paths.keys() >= {
        *("training", "loss-by-position", "gradients", "activations", "activation-gradients", "weights"),
        *("residual-means", "residual-columns-H_level.layers", "residual-cycle-L_level.layers-3"),
        *("stacks-by-layer", "stacks-by-cycle", "cycles-H_level.layers", "depth-ratios", "cycle-ratios"),
        *("scalars", "collapse", "attention", "experts", "histograms-adam_update", "ranks"),
    }
    assert all(matplotlib.image.imread(path).std() > 0.05 for path in paths.values())
