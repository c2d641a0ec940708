"""The archive's tables and their columns."""

from typing import Literal, NamedTuple


class Column(NamedTuple):
    kind: Literal["int", "float", "text", "bool", "list", "floats", "object"]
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
    "stack": Column("text", "The list of blocks that its block is in."),
    "part": Column("text", "`attn`, `mlp` or `moe`, for what lies in one. A second `attn` is `attn2`."),
    "weight_ratio": Column("float", "For `update`: its `rms` over that of `param`."),
}
FIGURES_OF_A_TENSOR = {name: column for name, column in _TENSOR.items() if name != "cycle"}
_PLACE = {name: _TENSOR[name] for name in ("stack", "part")}
_CYCLE = {"cycle": _TENSOR["cycle"]}
_PARAMETER = {"name": Column("text", "The parameter.")}
_END = {
    "partial": Column("object", "Where a missing rank leaves the figures empty: those of the ranks heard."),
    **_REVISION,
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
    "micro_batches": {
        **_KEY,
        "micro_batch": Column("int", "The forward's index within the step, from 0."),
        **_TENSOR,
        **_REVISION,
    },
    "stacks": {
        **_KEY,
        **_PLACE,
        **_CYCLE,
        "layers": Column("int", "How many layers the row covers."),
        "token_norm": Column("float", "The mean over layers of the residual stream's `token_norm`."),
        "var": Column("float", "The mean over layers of its `var`."),
        "norm_ratio": Column("float", "The last layer's `token_norm` over the first's."),
        "var_ratio": Column("float", "The last layer's `var` over the first's."),
        **_END,
    },
    "cycles": {
        **_KEY,
        **_PLACE,
        "name": Column("text", "The part. Empty on the row for the stack's layer means."),
        "cycles": Column("int", "The most calls that a forward made."),
        "norm_ratio": Column("float", "The last cycle's residual `token_norm` over the first's."),
        "var_ratio": Column("float", "The last cycle's `var` over the first's."),
        "norm_spread": Column("float", "The largest cycle's `token_norm` over the smallest's."),
        "var_spread": Column("float", "The largest cycle's `var` over the smallest's."),
        **_END,
    },
    "groups": {
        **_KEY,
        "name": Column("text", "A block, or a glob from the setting `groups`."),
        **_PLACE,
        "elements": Column("int", "Elements of the gradients pooled."),
        "grad_norm": Column("float", "Their L2 norm. NaN if any is not finite."),
        "grad_rms": Column("float", "Their root mean square."),
        "grad_abs_mean": Column("float", "Their mean magnitude."),
        "update_ratio": Column("float", "The norm of the parameters' `update` over that of their `param`."),
        **_END,
    },
    "experts": {
        **_KEY,
        "name": Column("text", "The module that routes. It starts with its block's name."),
        **_CYCLE,
        **_PLACE,
        "counts": Column("list", "Tokens per expert, summed over micro-batches and ranks."),
        "load_entropy": Column("float", "Entropy of the experts' shares over ln(experts): 1 is even."),
        "max_over_mean": Column("float", "The busiest expert's count over the mean."),
        "dead": Column("int", "Experts that got no token."),
        "router_entropy": Column("float", "Mean entropy of softmax(logits), in nats. Each interval."),
        **_END,
    },
    "collapse": {
        **_KEY,
        "name": Column("text", "The part after which the residual stream was read."),
        **_CYCLE,
        **_PLACE,
        "rows": Column("int", "Tokens in each sample: the fewest, where ranks differ."),
        "effective_rank": Column("float", "exp of the entropy of the centred rows' singular value shares."),
        "top_singular_share": Column("float", "The largest of those shares."),
        "mean_cosine": Column("float", "Mean cosine over pairs of different rows, not centred."),
        **_END,
    },
    "scalars": {
        **_KEY,
        **_PARAMETER,
        "values": Column("floats", "Its elements after the step."),
        "transform": Column("text", "`softplus` or `sigmoid`, where a glob in that setting matches."),
        "transformed": Column("floats", "The elements after it."),
        **_END,
    },
    "direction": {
        **_KEY,
        **_PARAMETER,
        "agreeing": Column("float", "Share of elements where gradient x momentum > 0, before the step."),
        "opposing": Column("float", "Share where it is < 0. In the rest, one of them is 0 or NaN."),
        **_END,
    },
    "histograms": {
        **_KEY,
        **{name: _TENSOR[name] for name in ("signal", "name", "cycle")},
        "rank": Column("int", "For `grad_local`: whose gradient it is."),
        "low": Column("float", "Where the first bin begins."),
        "high": Column("float", "Where the last bin ends, inclusive."),
        "counts": Column("list", "Elements in each of the equal bins. A bin includes its lower edge."),
        "below": Column("int", "Finite elements under `low`."),
        "above": Column("int", "Finite elements over `high`."),
        "nonfinite": Column("int", "Elements that are NaN or infinite."),
        "sampled_fraction": _TENSOR["sampled_fraction"],
        **_END,
    },
    "attention": {
        **_KEY,
        "name": Column("text", "The attention module."),
        **_CYCLE,
        **_PLACE,
        "max_logit": Column("float", "The largest input of its softmax: scaled, and with any bias."),
        "entropy": Column("float", "Mean entropy of a query's weights, in nats, over heads and queries."),
        "sampled_fraction": Column("float", "The share of queries read."),
        **_END,
    },
    "spectrum": {
        **_KEY,
        **_PARAMETER,
        "spectral_norm": Column("float", "The largest singular value."),
        "stable_rank": Column("float", "The squared Frobenius norm over the square of that."),
        **_END,
    },
    "collectives": {
        **_KEY,
        "rank": Column("int", "Whose call it is."),
        "call_site": Column("text", "`FILE:LINE` of the call."),
        "operation": Column("text", "Such as `all_reduce`."),
        "call": Column("int", "Its index among that line's calls in the step, from 0."),
        "bytes": Column("int", "Of the buffers given; of those received where none is given."),
        **{
            f"{side}_{name}": Column(_TENSOR[name].kind, f"`{name}` of the buffers {which}.")
            for side, which in (("before", "given"), ("after", "received, once the job has waited"))
            for name in ("count", "zeros", "nonfinite", "mean", "norm", "min", "max")
        },
        **_REVISION,
    },
    "ranks": {
        **_KEY,
        "rank": Column("int", "Global rank."),
        "host": Column("text", "Host name."),
        "device": Column("text", "The device of its first parameter."),
        "loss": Column("float", "This rank's own."),
        "tokens": Column("float", "This rank's own."),
        "step_seconds": Column("float", "This rank's own."),
        "data_seconds": Column("float", "In the script, before each forward: loading, logging, evaluation."),
        "forward_seconds": Column("float", "From each forward to its backward, less waiting."),
        "backward_seconds": Column("float", "Up to the last gradient, less waiting."),
        "optimizer_seconds": Column("float", "From the last backward to the end of the step, less waiting."),
        "waiting_seconds": Column("float", "Waiting for other ranks."),
        "peak_memory_bytes": Column(
            "int", "The most that torch has allocated on the device; on CPU, resident."
        ),
        "batch_fingerprint": Column("text", "A hash of a sample of the model's inputs."),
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
        "last_healthy_step": Column("int", "The last step seen before it, and before any that led to it."),
        "rank": Column("int", "The rank at fault, where there is one."),
        "name": Column("text", "The tensor or block at fault, where there is one."),
        "phase": Column("text", "`data`, `forward`, `backward` or `optimizer`."),
        "micro_batch": Column("int", "The forward in which it began, from 0, in a step that has several."),
        "cycle": Column("int", "The call in which it began, for a module that runs more than once."),
        "shares": Column("object", "The 5 layers with the most of a rise in squared gradient norm."),
        "sample_ids": Column("list", "Up to 64 that the rank at fault logged in the first abnormal step."),
        "symptoms": Column("list", "The other kinds that joined it."),
        "message": Column("text", "What happened, in a sentence."),
        **_REVISION,
    },
}

# With `attempt` and `step`, these tell a row from the others, in the tables that are kept as JSONL.
ROW_KEYS: dict[str, tuple[str, ...]] = {
    "steps": (),
    "stacks": ("stack", "part", "cycle"),
    "cycles": ("stack", "part", "name"),
    "groups": ("name", "part"),
    **dict.fromkeys(("experts", "collapse", "attention"), ("name", "cycle")),
    **dict.fromkeys(("scalars", "direction", "spectrum"), ("name",)),
    "histograms": ("signal", "name", "cycle", "rank"),
    "collectives": ("rank", "call_site", "operation", "call"),
    "ranks": ("rank",),
    "alerts": ("kind",),
}
