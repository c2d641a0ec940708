"""Every signal, column and Prometheus metric, declared once. Exporters and docs derive from it."""

from typing import Literal, NamedTuple


class Signal(NamedTuple):
    help: str
    when: str
    default: bool = True


SIGNALS = {
    "grad": Signal("Each parameter's gradient, at the same point as `grad_norm`.", "every step"),
    "activation": Signal(
        "A module's output (its first floating-point tensor), and every `tap`.",
        "blocks and taps every step; attention and feed-forward parts each interval",
    ),
    "activation_grad": Signal(
        "The gradient at each block's output, unscaled, as each rank computed it.", "every step"
    ),
    "param": Signal("Weights after the step, frozen ones too.", "each interval"),
    "exp_avg": Signal(
        "Adam's first moment. Also turns on the state of other optimizers, each under its own key.",
        "each interval",
    ),
    "exp_avg_sq": Signal("Adam's second moment.", "each interval"),
    "grad_local": Signal(
        "Each rank's gradient before reduction, in a table of its own.", "every step", default=False
    ),
}
DEFAULT_SIGNALS = tuple(name for name, signal in SIGNALS.items() if signal.default)


class Column(NamedTuple):
    kind: Literal["int", "float", "text", "bool", "list"]
    help: str


_KEY = {
    "attempt": Column("int", "The launch of the run, from 1."),
    "step": Column("int", "The iteration of the first optimizer, from 1."),
}
_REVISION = {"revision": Column("int", "From 0. Late data appends the row again with a higher one.")}
_TENSOR = {
    "signal": Column("text", "What was measured."),
    "name": Column("text", "The plain model's own name for the parameter or module."),
    "cycle": Column("int", "The call's index in one forward, from 0. Empty on the row that pools all calls."),
    "count": Column("int", "Elements."),
    "zeros": Column("int", "Elements equal to zero."),
    "nonfinite": Column("int", "Elements that are NaN or infinite. The figures below leave them out."),
    "mean": Column("float", "Arithmetic mean."),
    "var": Column("float", "Population variance."),
    "norm": Column("float", "L2 norm."),
    "rms": Column("float", "Root mean square."),
    "min": Column("float", "Smallest element."),
    "max": Column("float", "Largest element."),
    "abs_mean": Column("float", "Mean magnitude."),
    "token_norm": Column("float", "An activation's mean L2 norm over its last dimension."),
    "sampled_fraction": Column("float", "The share of elements read; 1 for an exact row."),
    "layer": Column("text", "The block that it belongs to, else its own module."),
}

TABLES: dict[str, dict[str, Column]] = {
    "steps": {
        **_KEY,
        "time": Column("float", "When the step ended, in seconds since 1970."),
        "loss": Column(
            "float",
            "Sum of the scalars given to `backward`, loss scale removed, averaged over data-parallel ranks.",
        ),
        "grad_norm": Column("float", "The whole model's: accumulated, reduced, unscaled, before clipping."),
        "reported_grad_norm": Column("float", "What the job's clipper returned. Empty if its calls differ."),
        "clip_threshold": Column("float", "What that clipper was given."),
        "clipped": Column("bool", "Whether it shrank the gradients."),
        "lr": Column("float", "Learning rate of the largest parameter group; the others are `lr/N`."),
        "tokens": Column(
            "float",
            "Logged `tokens`, else the first integer input's elements, summed over data-parallel ranks.",
        ),
        "tokens_per_second": Column("float", "`tokens` over `step_seconds`."),
        "step_seconds": Column("float", "From the end of the step before, averaged over ranks."),
        "skipped": Column("bool", "Loss scaling, or the script after clipping, left the weights alone."),
        "missing_ranks": Column("list", "Ranks that this row lacks."),
        "partial_loss": Column("float", "Where `loss` is unknown: the mean over the ranks that were heard."),
        "partial_grad_norm": Column("float", "Where `grad_norm` is unknown: the norm of the shards heard."),
        **_REVISION,
    },
    "tensors": {**_KEY, **_TENSOR, **_REVISION},
    "partial_tensors": {**_KEY, **_TENSOR, **_REVISION},
    "grad_local": {**_KEY, "rank": Column("int", "Whose gradient it is."), **_TENSOR, **_REVISION},
    "ranks": {
        **_KEY,
        "rank": Column("int", "Global rank."),
        "host": Column("text", "Host name."),
        "device": Column("text", "The device of its first parameter."),
        "loss": Column("float", "This rank's own."),
        "tokens": Column("float", "This rank's own."),
        "step_seconds": Column("float", "This rank's own."),
        "sample_ids": Column("list", "As logged."),
        **_REVISION,
    },
    "alerts": {
        "attempt": _KEY["attempt"],
        "step": Column("int", "The first abnormal step."),
        "kind": Column("text", "Which detector raised it."),
        "severity": Column("text", "`warning` or `critical`."),
        "raised_step": Column("int", "The step at which it reached that severity."),
        "end_step": Column("int", "The last abnormal step; empty while the incident is open."),
        "rank": Column("int", "The rank at fault, where there is one."),
        "name": Column("text", "The tensor or block at fault, where there is one."),
        "phase": Column("text", "`forward`, `backward` or `optimizer`."),
        "message": Column("text", "What happened, in a sentence."),
        **_REVISION,
    },
}


class Metric(NamedTuple):
    kind: Literal["gauge", "counter"]
    help: str
    labels: tuple[str, ...] = ("run",)


PEAK_WINDOW_SECONDS = 120
_INCIDENT = ("run", "kind", "severity")

# Exported with the prefix trainvitals_, and counters with the suffix _total.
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
    "steps": Metric("counter", "Steps merged."),
    "skipped_steps": Metric("counter", "Steps that loss scaling skipped."),
    "nonfinite_steps": Metric("counter", "Applied steps whose loss or gradient norm was NaN or infinite."),
    "incidents": Metric("counter", "Incidents that reached a severity.", _INCIDENT),
    "incidents_open": Metric("gauge", "Incidents that have not ended.", _INCIDENT),
    "probe_errors": Metric("counter", "Parts of the probe that failed and were turned off, over all ranks."),
    "frames_lost": Metric("counter", "Frames that a rank sent and that never arrived, or came too late."),
    "frames_received": Metric("counter", "Frames accepted.", ()),
    "frames_rejected": Metric("counter", "Frames dropped by the daemon.", ("reason",)),
    "archive_errors": Metric("counter", "Writes to the archive that failed.", ()),
}
