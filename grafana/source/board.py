"""What every dashboard has: variables, links, annotations, and a grid that its panels fill."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef

from grafana.source.panels import PROMETHEUS, Panel
from grafana.source.promql import QUOTABLE, of_all, of_run
from trainvitals_daemon.sinks.grafana import tags_of

Board: TypeAlias = dict[str, Any]
# By a section's title, its lines of panels. The panels of a line share the width equally.
Sections: TypeAlias = Mapping[str, Sequence[Sequence[Panel]]]

_TAG = "trainvitals"
_GRID_WIDTH = 24
_COLOURS = {"critical": "red", "warning": "orange"}


def board(name: str, title: str, about: str, sections: Sections, of_one_run: bool = True) -> Board:
    links = dashboard.DashboardLink("Dashboards").type(models.DashboardLinkType.DASHBOARDS).tags([_TAG])
    built = (
        dashboard.Dashboard(title)
        .uid(f"trainvitals-{name}")
        .description(about)
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(links.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    if of_one_run:
        built.with_variable(_run_variable())
    for severity in _COLOURS:
        built.annotation(_incidents(severity, of_one_run))
    ids = itertools.count(1)
    for section, lines in sections.items():
        built.with_row(dashboard.Row(section).id(next(ids)))
        for line in lines:
            for panel in line:
                built.with_panel(panel.id(next(ids)).span(_GRID_WIDTH // len(line)))
    result: Board = _plain(built.build())
    result["annotations"]["list"].append(_posted(tags_of("${run}") if of_one_run else [_TAG]))
    # The SDK always sets this, which would fold the links away in a menu.
    del result["links"][0]["placement"]
    return result


def _run_variable() -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable("run")
        .label("Run")
        .datasource(PROMETHEUS)
        .query(f"label_values({of_all('step', QUOTABLE)}, run)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.NATURAL_ASC)
        .allow_custom_value(False)
    )


def _incidents(severity: str, of_one_run: bool) -> dashboard.AnnotationQuery:
    """The value is the time, so the mark is where the incident was raised and not where it was scraped."""
    raised = (of_run if of_one_run else of_all)("incident_timestamp_seconds", f'severity="{severity}"')
    return (
        dashboard.AnnotationQuery()
        .name(f"Incidents: {severity}")
        .datasource(PROMETHEUS)
        .icon_color(_COLOURS[severity])
        .expr(f"1000 * max by (run, kind) (max_over_time({raised}[$__rate_interval]))")
        .use_value_for_time(True)
        .step("15s")
        .title_format("{{kind}}")
        .tag_keys("run")
    )


def _posted(tags: list[str]) -> Any:
    """Those that a daemon posts, with the incident's whole message."""
    source = DataSourceRef(type_val="grafana", uid="-- Grafana --")
    query = dashboard.AnnotationQuery().name("Messages").datasource(source).icon_color("purple")
    # The SDK's builder takes only data sources' queries as a target.
    return _plain(query.build()) | {"target": _plain(models.AnnotationTarget(100, False, tags, "tags"))}


def _plain(model: object) -> Any:
    return json.loads(JSONEncoder().encode(model))
