"""Is one rank holding the others up?"""

from grafana.source.board import Board, Sections, board
from grafana.source.panels import Column, Panel, by_time, heat, listing, number, profile, stacked, trouble
from grafana.source.promql import MOST_LINES, last, value, worst
from trainvitals.protocol.frames import Phases

_PHASES = "rank, phase"


def _phase(name: str) -> str:
    return f'phase="{name}"'


def build() -> Board:
    # All ranks take equally long over a step, since they wait for the slowest.
    working = 'phase!="waiting"'
    work = f"sum by (rank) ({value('rank_phase_seconds', _PHASES, working)})"
    last_work = f"sum by (rank) ({last('rank_phase_seconds', _PHASES, working)})"
    memory = last("rank_peak_memory_bytes", "rank")
    glance: list[Panel] = [
        number(
            "Slowest rank",
            "By its own work in the latest step.",
            f"topk(1, {last_work})",
            "s",
            "rank {{rank}}",
        ),
        number(
            "Slowest over the median",
            "Near 1 the ranks are balanced. Of a large job, only the slowest ranks are exported.",
            f"max({last_work}) / quantile(0.5, {last_work})",
        ),
        number(
            "Most memory", "The highest peak of any rank.", f"topk(1, {memory})", "bytes", "rank {{rank}}"
        ),
        trouble("Missing ranks", "Ranks that the latest step lacks.", last("missing_ranks")),
    ]
    phases = {name: Column(last("rank_phase_seconds", "rank", _phase(name)), "s") for name in Phases._fields}
    sections: Sections = {
        "At a glance": [glance],
        "Time": [
            [
                heat(
                    "Own work",
                    "A row per rank, less its waiting. A straggler is a bright line.",
                    work,
                    "rank",
                    "s",
                )
            ],
            [
                stacked(
                    "Where a step goes",
                    "The mean over ranks.",
                    {"{{phase}}": f"avg by (phase) ({value('rank_phase_seconds', _PHASES)})"},
                    "s",
                ),
                by_time(
                    "Loading data",
                    f"Time in the script before each forward. The {MOST_LINES} slowest ranks.",
                    {"rank {{rank}}": worst("rank_phase_seconds", "rank", _phase("data"))},
                    "s",
                ),
            ],
            [listing("Latest step", "Each rank's own time.", {"own work": Column(last_work, "s"), **phases})],
        ],
        "Memory and traffic": [
            [
                profile("Peak memory", "Allocated on the device; on CPU, resident.", memory, "rank", "bytes"),
                by_time(
                    "Collectives",
                    f"Bytes a step, over all ranks, of the {MOST_LINES} largest calls in the script.",
                    {"{{operation}} {{call_site}}": worst("collective_bytes", "operation, call_site")},
                    "bytes",
                ).no_value("The signal collectives is off"),
            ]
        ],
    }
    return board("ranks", "Ranks", "Each rank's own time and memory in one run.", sections)
