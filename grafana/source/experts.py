"""Do the routers spread their tokens?"""

from grafana.source.board import Board, Sections, board
from grafana.source.panels import Column, Panel, by_time, heat, listing, number, profile, trouble
from grafana.source.promql import EACH_CYCLE, MOST_LINES, POOLED, last, value, worst

_WORST = f"The {MOST_LINES} worst routers."
_LISTED = 20


def build() -> Board:
    entropy, busiest, idle = (
        last(metric, "name", POOLED)
        for metric in ("expert_load_entropy", "expert_max_over_mean", "dead_experts")
    )
    glance: list[Panel] = [
        number("Routers", "Modules that route tokens.", f"count({entropy})").no_value("None found"),
        number(
            "Least even load",
            "1 is even, and 0 is one expert taking all.",
            f"bottomk(1, {entropy})",
            legend="{{name}}",
        ),
        number(
            "Busiest expert", "Its tokens over its router's mean.", f"topk(1, {busiest})", legend="{{name}}"
        ),
        trouble("Idle experts", "Those that got no token in the latest step.", f"sum({idle})"),
    ]
    # Only the most uneven experts are exported, so an older sample may be of one that has recovered.
    load = value("expert_load", "name, expert")
    sections: Sections = {
        "At a glance": [glance],
        "By depth": [
            [
                heat(
                    "Load entropy",
                    "A row per router. 1 is even.",
                    value("expert_load_entropy", "name", POOLED),
                    "name",
                )
            ],
            [
                profile("Busiest expert over the mean", "At the latest step.", busiest, "name"),
                profile("Idle experts by router", "At the latest step.", idle, "name"),
            ],
        ],
        "Worst routers": [
            [
                by_time("Load entropy", _WORST, {"{{name}}": worst("expert_load_entropy", "name", POOLED)}),
                by_time(
                    "Router entropy, nats",
                    f"Of the softmax of its logits; low means sure of its choice. {_WORST}",
                    {"{{name}}": worst("router_entropy", "name", POOLED)},
                ),
                by_time(
                    "Load entropy by cycle",
                    f"Pooling the calls of a looped router can hide a collapse in one. {_WORST}",
                    {"{{name}} cycle {{cycle}}": worst("expert_load_entropy", "name, cycle", EACH_CYCLE)},
                ).no_value("No router runs twice in a forward"),
            ]
        ],
        "Worst experts": [
            [
                listing(
                    "Busiest",
                    "At the end of the range.",
                    {"Load over the mean": Column(f"topk({_LISTED}, {load})")},
                ),
                listing(
                    "Least used",
                    "At the end of the range, among the experts furthest from an even load.",
                    {"Load over the mean": Column(f"bottomk({_LISTED}, {load} < 1)")},
                    ascending=True,
                ),
            ]
        ],
    }
    return board("experts", "Experts", "How one run's routers spread their tokens.", sections)
