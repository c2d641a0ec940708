"""The Prometheus metrics."""

from typing import Literal, NamedTuple

from trainvitals.protocol.catalogue.tables import TABLES


class Metric(NamedTuple):
    kind: Literal["gauge", "counter"]
    help: str
    labels: tuple[str, ...] = ("run",)
    # The table and column that it shows, where its labels are that table's columns too.
    source: tuple[str, str] | None = None
    # Which end is kept where there are too many series. "uneven" is either side of 1.
    worst: Literal["largest", "smallest", "uneven"] = "largest"


PEAK_WINDOW_SECONDS = 120
_INCIDENT = ("run", "kind", "severity")
_NAME = ("run", "name")
_CALL = (*_NAME, "cycle")
_STACK = ("run", "stack", "part", "cycle")
_LOOP = ("run", "stack", "part", "name")
_GROUP = (*_NAME, "part")


def _shows(
    table: str, column: str, labels: tuple[str, ...], worst: Literal["largest", "smallest"] = "largest"
) -> Metric:
    about = TABLES[table][column].help.replace("`", "")
    return Metric("gauge", f"{table}.{column}: {about}", labels, (table, column), worst)


# Exported with the prefix trainvitals_, and counters with the suffix _total. One that has `run` also has
# `scope`: "node" on a daemon that forwards, whose figures are partial, and otherwise "job".
METRICS = {
    "step": Metric("gauge", "The latest merged step."),
    "attempt": Metric("gauge", "The launch of the run, from 1."),
    "last_step_timestamp_seconds": Metric("gauge", "When the latest step ended."),
    "loss": Metric("gauge", "Training loss of the latest step."),
    "grad_norm": Metric("gauge", "Whole-model gradient norm of the latest step, before clipping."),
    "grad_norm_peak": Metric(
        "gauge",
        f"Largest finite gradient norm of the last {PEAK_WINDOW_SECONDS} seconds: merged, else reported, "
        "else partial.",
        ("run", "source"),
    ),
    "reported_grad_norm": Metric("gauge", "The norm that the job's own clipper returned."),
    "partial_loss": Metric("gauge", "Loss over the ranks heard, while the whole job's is unknown."),
    "partial_grad_norm": Metric("gauge", "Norm of the shards heard, while the whole model's is unknown."),
    "learning_rate": Metric("gauge", "Learning rate of the largest parameter group."),
    "tokens_per_second": Metric("gauge", "Throughput of the latest step."),
    "step_duration_seconds": Metric("gauge", "Duration of the latest step."),
    "missing_ranks": Metric("gauge", "Ranks that the latest step lacks."),
    "layer_grad_norm": Metric("gauge", "Gradient norm of one layer's parameters.", ("run", "layer")),
    "layer_activation_rms": Metric("gauge", "Root mean square of one block's output.", ("run", "layer")),
    "residual_token_norm": Metric("gauge", "Mean token norm of the residual stream after a part.", _NAME),
    "stack_token_norm": _shows("stacks", "token_norm", _STACK),
    "stack_variance": _shows("stacks", "var", _STACK),
    "depth_norm_ratio": _shows("stacks", "norm_ratio", _STACK),
    "depth_variance_ratio": _shows("stacks", "var_ratio", _STACK),
    "cycle_norm_ratio": _shows("cycles", "norm_ratio", _LOOP),
    "cycle_norm_spread": _shows("cycles", "norm_spread", _LOOP),
    "group_grad_norm": _shows("groups", "grad_norm", _GROUP),
    "group_update_ratio": _shows("groups", "update_ratio", _GROUP),
    "expert_load_entropy": _shows("experts", "load_entropy", _CALL, "smallest"),
    "expert_max_over_mean": _shows("experts", "max_over_mean", _CALL),
    "expert_load": Metric(
        "gauge", "One expert's tokens over its router's mean.", (*_NAME, "expert"), worst="uneven"
    ),
    "dead_experts": _shows("experts", "dead", _CALL),
    "router_entropy": _shows("experts", "router_entropy", _CALL, "smallest"),
    "effective_rank": _shows("collapse", "effective_rank", _CALL, "smallest"),
    "top_singular_share": _shows("collapse", "top_singular_share", _CALL),
    "mean_cosine": _shows("collapse", "mean_cosine", _CALL),
    "scalar_value": Metric(
        "gauge", "An element of a tiny learnable parameter, after its transform.", (*_NAME, "element")
    ),
    "direction_agreement": _shows("direction", "agreeing", _NAME, "smallest"),
    "bin_share": Metric(
        "gauge",
        "Share of a signal's elements, over all tensors, in the bin that ends at upper.",
        ("run", "signal", "upper"),
    ),
    "attention_max_logit": _shows("attention", "max_logit", _CALL),
    "attention_entropy": _shows("attention", "entropy", _CALL, "smallest"),
    "spectral_norm": _shows("spectrum", "spectral_norm", _NAME),
    "stable_rank": _shows("spectrum", "stable_rank", _NAME, "smallest"),
    "collective_bytes": Metric(
        "gauge", "Bytes of one line's calls in a step, over all ranks.", ("run", "call_site", "operation")
    ),
    "rank_phase_seconds": Metric(
        "gauge", "A rank's own time in a phase of the latest step, or waiting.", ("run", "rank", "phase")
    ),
    "rank_peak_memory_bytes": Metric("gauge", "The most memory that a rank has used.", ("run", "rank")),
    "steps": Metric("counter", "Steps merged."),
    "skipped_steps": Metric("counter", "Steps that loss scaling skipped."),
    "nonfinite_steps": Metric("counter", "Applied steps whose loss or gradient norm was NaN or infinite."),
    "incidents": Metric("counter", "Incidents that reached a severity.", _INCIDENT),
    "incidents_open": Metric("gauge", "Incidents that have not ended.", _INCIDENT),
    "incident_timestamp_seconds": Metric("gauge", "When an incident last reached a severity.", _INCIDENT),
    "run_series_left_out": Metric("gauge", "The run's series that did not fit under max_series."),
    "series_left_out": Metric("gauge", "A metric's series that did not fit, over all runs.", ("metric",)),
    "probe_errors": Metric("counter", "Parts of the probe that failed and were turned off, over all ranks."),
    "frames_lost": Metric("counter", "Frames that a rank sent and that never arrived, or came too late."),
    "frames_received": Metric("counter", "Frames accepted.", ()),
    "frames_rejected": Metric("counter", "Frames dropped by the daemon.", ("reason",)),
    "notifications": Metric("counter", "Posts to Alertmanagers, webhooks, Grafana.", ("receiver", "outcome")),
    "upstream_connected": Metric("gauge", "1 while the daemon named by upstream answers.", ()),
    "backlog_bytes": Metric("gauge", "Steps kept for the root, or at the root for a late node.", ()),
    "backlog_dropped": Metric("counter", "Steps that left the full backlog undelivered or incomplete.", ()),
    "nodes_connected": Metric("gauge", "Daemons that forward to this one and have been heard lately.", ()),
    "archive_errors": Metric("counter", "Writes to the archive that failed.", ()),
}


def labels_of(metric: Metric) -> tuple[str, ...]:
    return (*metric.labels, "scope") if "run" in metric.labels else metric.labels
