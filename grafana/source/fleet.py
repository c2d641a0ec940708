"""Which run needs attention, and can the figures be trusted?"""

from grafana_foundation_sdk.models.dashboard import DynamicConfigValue

from grafana.source.board import Board, Sections, board
from grafana.source.overview import health
from grafana.source.panels import Column, Panel, by_time, listing, number, trouble
from grafana.source.promql import of_all, over_interval

_UP = 'up{job="trainvitals"}'
_TO_THE_RUN = (
    "/d/trainvitals-overview?var-run=${__value.raw:percentencode}"
    "&${datasource:queryparam}&${__url_time_range}"
)


def _each_run(metric: str) -> str:
    return f"max by (run) ({of_all(metric)})"


def _rate(metric: str, by: str, *matchers: str) -> str:
    return f"sum by ({by}) ({over_interval('rate', of_all(metric, *matchers))})"


def _runs() -> Panel:
    columns = {
        "Health": Column(health(of_all), is_state=True),
        "Step": Column(_each_run("step"), "locale"),
        "Loss": Column(_each_run("loss")),
        "Peak gradient norm": Column(_each_run("grad_norm_peak")),
        "Tokens/s": Column(_each_run("tokens_per_second"), "short"),
        "Last step": Column(f"1000 * {_each_run('last_step_timestamp_seconds')}", "dateTimeFromNow"),
        "Series left out": Column(_each_run("run_series_left_out")),
    }
    link = DynamicConfigValue("links", [{"title": "Run overview", "url": _TO_THE_RUN}])
    panel = listing("Runs", "Those that report now, the worst first. A name leads to its run.", columns)
    return panel.override_by_name("run", [link])


def _pipeline() -> list[list[Panel]]:
    nothing, left_out = "vector(0)", f"sum by (metric) ({of_all('series_left_out')})"
    return [
        [
            by_time(
                "Frames received", "By daemon.", {"{{instance}}": _rate("frames_received", "instance")}, "cps"
            ),
            by_time(
                "Frames dropped",
                "Lost on the way from a rank, or rejected by a daemon. Steps then lack that rank.",
                {"lost": _rate("frames_lost", ""), "{{reason}}": _rate("frames_rejected", "reason")},
                "cps",
            ),
            by_time(
                "Failures",
                "Writes to an archive, parts of a probe, and notifications that were given up.",
                {
                    "archive": _rate("archive_errors", ""),
                    "probe": _rate("probe_errors", ""),
                    "notifications": _rate("notifications", "", 'outcome!="delivered"') + f" or {nothing}",
                },
                "cps",
            ),
        ],
        [
            by_time(
                "Series",
                "What the largest daemon exports, and what all of them leave out to stay under max_series.",
                {
                    "largest scrape": 'max(scrape_samples_scraped{job="trainvitals"})',
                    "left out {{metric}}": f"{left_out} or on () {nothing}",
                },
                "short",
            ),
            by_time(
                "Scrape time",
                "Of the slowest daemon.",
                {"slowest": 'max(scrape_duration_seconds{job="trainvitals"})'},
                "s",
            ),
        ],
    ]


def _forwarding() -> list[Panel]:
    panels = [
        by_time(
            "Nodes connected",
            "As the roots count them, and as the nodes do.",
            {
                "heard by a root": f"sum({of_all('nodes_connected')})",
                "reaching their root": f"sum({of_all('upstream_connected')})",
            },
        ),
        by_time(
            "Backlog",
            "Steps that wait on disk for the root, or for a late node.",
            {"{{instance}}": f"max by (instance) ({of_all('backlog_bytes')})"},
            "bytes",
        ),
        by_time("Steps dropped", "From a full backlog.", {"dropped": _rate("backlog_dropped", "")}, "cps"),
    ]
    return [panel.no_value("No daemon forwards") for panel in panels]


def build() -> Board:
    glance: list[Panel] = [
        number("Runs", "Those that report now.", f"count({_each_run('step')}) or vector(0)"),
        trouble(
            "Open incidents",
            "Over all runs.",
            f"sum(max by (run, kind, severity) ({of_all('incidents_open')})) or vector(0)",
        ),
        number("Daemons up", "Those that Prometheus reaches.", f"sum({_UP})"),
        trouble("Daemons down", "Those that it does not.", f"sum(1 - {_UP})"),
    ]
    sections: Sections = {
        "Runs": [glance, [_runs()]],
        "Pipeline": _pipeline(),
        "Several nodes": [_forwarding()],
    }
    about = "All runs, and the daemons that watch them."
    return board("fleet", "Fleet and pipeline health", about, sections, of_one_run=False)
