"""Is the run healthy?"""

from collections.abc import Callable

from grafana.source.board import Board, board
from grafana.source.panels import Column, Panel, by_step, by_time, listing, number, state, trouble
from grafana.source.promql import first_known, last, of_run, over_interval, value

_RECENT_SECONDS = 600


def health(of: Callable[..., str]) -> str:
    """By run, the number of the first of panels.STATES that holds."""
    conditions = {
        4: of("incidents_open", 'severity="critical"') + " > 0",
        3: of("incidents_open", 'severity="warning"') + " > 0",
        2: f"time() - {of('last_step_timestamp_seconds')} > {_RECENT_SECONDS}",
        1: f"time() - {of('incident_timestamp_seconds')} < {_RECENT_SECONDS}",
        0: of("step"),
    }
    return " or ".join(f"{number} * group by (run) ({holds})" for number, holds in conditions.items())


def _curves(draw: Callable[..., Panel]) -> list[list[Panel]]:
    norms = first_known(
        norm="grad_norm", as_the_clipper_reported="reported_grad_norm", partial_norm="partial_grad_norm"
    )
    peak = f"max by (source) ({over_interval('max_over_time', of_run('grad_norm_peak'))})"
    return [
        [
            draw(
                "Loss",
                "Of the step before each scrape. A partial loss is that of the ranks that this daemon hears.",
                {"{{figure}}": first_known(loss="loss", partial_loss="partial_loss")},
            ),
            draw(
                "Gradient norm",
                "Before clipping. The peak holds the largest for 2 minutes, so it shows a spike that fell "
                "between two scrapes.",
                {"{{figure}}": norms, "peak ({{source}})": peak},
                log=True,
            ),
        ],
        [
            draw("Learning rate", "Of the largest parameter group.", {"rate": value("learning_rate")}, "sci"),
            draw(
                "Throughput",
                "Tokens a second, over all ranks.",
                {"tokens/s": value("tokens_per_second")},
                "short",
            ),
            draw("Step time", "Averaged over ranks.", {"time": value("step_duration_seconds")}, "s"),
        ],
    ]


def build() -> Board:
    glance: list[Panel] = [
        state(
            "Health",
            "By the worst open incident. Recovered: none is open, but one was raised in the last 10 minutes. "
            "Not reporting: the run has ended, or its daemon is not scraped.",
            f"{health(of_run)} or on () vector(-1)",
        ),
        number("Step", "The latest merged step.", last("step"), "locale"),
        number(
            "Last step",
            "When the latest step ended.",
            f"1000 * ({last('last_step_timestamp_seconds')})",
            "dateTimeFromNow",
        ),
        number("Attempt", "Each restart is a new attempt.", last("attempt")),
        trouble("Non-finite steps", "Applied with a NaN or infinite loss or norm.", last("nonfinite_steps")),
        number("Skipped steps", "By loss scaling. A few are normal in fp16.", last("skipped_steps")),
    ]
    kinds = "kind, severity"
    raised = last("incident_timestamp_seconds", kinds)
    incidents: list[Panel] = [
        listing(
            "Incidents",
            "Each kind that this run has raised. The archive's alerts table names the step, layer and rank.",
            {
                "Latest": Column(f"1000 * ({raised})", "dateTimeAsIso"),
                "Raised": Column(f"({last('incidents', kinds)}) > 0"),
                "Open": Column(f"{value('incidents_open', kinds)} and ({raised}) or 0 * ({raised})"),
            },
        ).no_value("None"),
        by_time(
            "Open incidents",
            "One that opens and ends between two scrapes shows only as a mark.",
            {"{{severity}}": f"sum by (severity) ({value('incidents_open', kinds)})"},
        ).min(0),
    ]
    sections = {
        "At a glance": [glance],
        "By time": [*_curves(by_time), incidents],
        "By step": _curves(by_step),
    }
    return board("overview", "Run overview", "Whether one training run is healthy, and its curves.", sections)
