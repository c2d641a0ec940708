"""Where in the model is it happening?"""

from grafana.source.board import Board, Sections, board
from grafana.source.panels import Panel, by_time, heat, profile
from grafana.source.promql import EACH_CYCLE, MOST_LINES, POOLED, last, value, worst

_STACK = "stack, part"
_LARGEST, _SMALLEST = f"The {MOST_LINES} largest.", f"The {MOST_LINES} smallest."
_LOOPED = "No module runs twice in a forward"


def _by_name(title: str, about: str, metric: str, *matchers: str, unit: str = "none") -> Panel:
    return by_time(title, about, {"{{name}}": worst(metric, "name", *matchers)}, unit)


def _depth(what: str, metric: str) -> list[list[Panel]]:
    logarithm = f"log10({value(metric, 'layer')} > 0)"
    return [
        [heat(f"{what}, log10", "A row per layer. A gap is a value of 0 or NaN.", logarithm, "layer")],
        [
            profile(f"{what} by depth", "At the latest step.", last(metric, "layer"), "layer"),
            by_time(f"{what}: largest layers", _LARGEST, {"{{layer}}": worst(metric, "layer")}, log=True),
            by_time(
                f"{what}: smallest layers",
                _SMALLEST,
                {"{{layer}}": worst(metric, "layer", smallest=True)},
                log=True,
            ),
        ],
    ]


def _residual_stream() -> list[list[Panel]]:
    return [
        [
            profile(
                "Token norm by depth",
                "The residual stream after each attention and feed-forward part, at the latest reading.",
                last("residual_token_norm", "name"),
                "name",
            ),
            by_time(
                "Growth with depth",
                "The last layer's token norm and variance over the first's.",
                {
                    "{{stack}} {{part}} norm": value("depth_norm_ratio", _STACK, POOLED),
                    "{{stack}} {{part}} variance": value("depth_variance_ratio", _STACK, POOLED),
                },
                log=True,
            ),
        ],
        [
            _by_name(
                "Effective rank", f"Near 1, all tokens look alike. {_SMALLEST}", "effective_rank", POOLED
            ),
            _by_name("Mean cosine", f"Between tokens; near 1 is collapse. {_LARGEST}", "mean_cosine", POOLED),
            _by_name(
                "Top singular share",
                f"How much of the stream lies in one direction. {_LARGEST}",
                "top_singular_share",
                POOLED,
                unit="percentunit",
            ),
        ],
    ]


def _cycles() -> list[Panel]:
    call, legend, means = f"{_STACK}, cycle", "{{stack}} {{part}} cycle {{cycle}}", 'name=""'
    panels = [
        by_time(
            "Token norm by cycle",
            f"The mean over a stack's layers, in each call. {_LARGEST}",
            {legend: worst("stack_token_norm", call, EACH_CYCLE)},
        ),
        by_time(
            "Variance by cycle",
            f"The mean over a stack's layers, in each call. {_LARGEST}",
            {legend: worst("stack_variance", call, EACH_CYCLE)},
        ),
        by_time(
            "Growth over cycles",
            "Token norm: the last cycle's over the first's, and the largest over the smallest.",
            {
                "{{stack}} {{part}} last/first": value("cycle_norm_ratio", _STACK, means),
                "{{stack}} {{part}} spread": value("cycle_norm_spread", _STACK, means),
            },
        ),
    ]
    return [panel.no_value(_LOOPED) for panel in panels]


def _weights() -> list[Panel]:
    group = "name, part"
    return [
        by_time(
            "Update ratio",
            f"The norm of a step's change over that of the weights, by block, part and group. {_LARGEST}",
            {"{{name}} {{part}}": worst("group_update_ratio", group)},
            "sci",
            log=True,
        ),
        by_time(
            "Gradient norm of parts",
            f"Attention, feed-forward and expert parts of blocks. {_LARGEST}",
            {"{{name}} {{part}}": worst("group_grad_norm", group, 'part!=""')},
            log=True,
        ),
        by_time(
            "Learnable scalars",
            f"Gates and scales, after their transform. {_LARGEST}",
            {"{{name}}[{{element}}]": worst("scalar_value", "name, element")},
        ).no_value("The model has none"),
    ]


def _optional() -> list[list[Panel]]:
    def needing(
        signal: str, title: str, which: str, metric: str, *matchers: str, unit: str = "none"
    ) -> Panel:
        panel = _by_name(title, f"From the signal {signal}. {which}", metric, *matchers, unit=unit)
        return panel.no_value(f"The signal {signal} is off")

    return [
        [
            needing("attention", "Largest attention logit", _LARGEST, "attention_max_logit", POOLED),
            needing("attention", "Attention entropy, nats", _SMALLEST, "attention_entropy", POOLED),
        ],
        [
            needing("spectrum", "Spectral norm", _LARGEST, "spectral_norm"),
            needing("spectrum", "Stable rank", _SMALLEST, "stable_rank"),
            needing(
                "direction",
                "Gradient agrees with momentum",
                _SMALLEST,
                "direction_agreement",
                unit="percentunit",
            ),
        ],
    ]


def build() -> Board:
    sections: Sections = {
        "Gradients": _depth("Gradient norm", "layer_grad_norm"),
        "Activations": _depth("Output RMS", "layer_activation_rms"),
        "Residual stream": _residual_stream(),
        "Cycles": [_cycles()],
        "Weights": [_weights()],
        "Signals that are off by default": _optional(),
    }
    return board("layers", "Layers and cycles", "One run's gradients and activations, by depth.", sections)
