"""The few kinds of panel that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from grafana_foundation_sdk.builders import (
    barchart,
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    table,
    timeseries,
    trend,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.source.promql import in_depth_order, value

Panel: TypeAlias = stat.Panel | timeseries.Panel | trend.Panel | barchart.Panel | heatmap.Panel | table.Panel
_Kind = TypeVar(
    "_Kind", stat.Panel, timeseries.Panel, trend.Panel, barchart.Panel, heatmap.Panel, table.Panel
)
_Graph = TypeVar("_Graph", timeseries.Panel, trend.Panel)
# Each query, by its legend.
Lines: TypeAlias = Mapping[str, str]

PROMETHEUS = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
_GRAPH_HEIGHT, _STAT_HEIGHT, _TALL = 8, 4, 12


class Column(NamedTuple):
    query: str
    unit: str = "none"
    is_state: bool = False


# What a run's `health` query gives, from the worst.
STATES = {
    4: ("Critical", "red"),
    3: ("Warning", "orange"),
    2: ("No step for 10 min", "orange"),
    1: ("Recovered", "yellow"),
    0: ("Healthy", "green"),
    -1: ("Not reporting", "gray"),
}
_STATE_NAMES = models.ValueMap(
    {str(number): models.ValueMappingResult(text, color) for number, (text, color) in STATES.items()}
)


def number(title: str, about: str, query: str, unit: str = "none", legend: str = "") -> stat.Panel:
    panel = _panel(stat.Panel(), title, about, unit, [_instant(query).legend_format(legend or title)])
    return (
        panel.height(_STAT_HEIGHT)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.NONE)
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME if legend else kinds.BigValueTextMode.VALUE)
    )


def trouble(title: str, about: str, query: str) -> stat.Panel:
    """A count that should be 0."""
    steps = [models.Threshold(None, "green"), models.Threshold(1, "orange")]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    return number(title, about, query).thresholds(thresholds).color_mode(kinds.BigValueColorMode.VALUE)


def state(title: str, about: str, query: str) -> stat.Panel:
    panel = number(title, about, query).mappings([_STATE_NAMES])
    return panel.color_mode(kinds.BigValueColorMode.BACKGROUND)


def by_time(title: str, about: str, lines: Lines, unit: str = "none", log: bool = False) -> timeseries.Panel:
    return _graph(_panel(timeseries.Panel(), title, about, unit, _ranges(lines)), log)


def stacked(title: str, about: str, lines: Lines, unit: str) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(kinds.StackingMode.NORMAL)
    return by_time(title, about, lines, unit).stacking(stacking).fill_opacity(60)


def by_step(title: str, about: str, lines: Lines, unit: str = "none", log: bool = False) -> trend.Panel:
    """The Trend panel takes one frame, in ascending order."""
    panel = _panel(trend.Panel(), title, about, unit, _ranges({"step": value("step"), **lines}))
    transformations = [
        _transformation("joinByField", byField="Time", mode="outer"),
        _transformation("organize", excludeByName={"Time": True}),
        _transformation("sortBy", sort=[{"field": "step"}]),
    ]
    plain_axis = [
        models.DynamicConfigValue("unit", "locale"),
        models.DynamicConfigValue("custom.scaleDistribution", {"type": "linear"}),
    ]
    panel.x_field("step").transformations(transformations).override_by_name("step", plain_axis)
    return _graph(panel, log)


def heat(title: str, about: str, query: str, label: str, unit: str = "none") -> heatmap.Panel:
    """A row for each value of the label, however many there are."""
    panel = _panel(heatmap.Panel(), title, about, unit, _ranges({"{{place}}": in_depth_order(query, label)}))
    return (
        panel.height(_TALL)
        .max_data_points(200)
        .calculate(False)
        .cell_gap(0)
        .color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis").steps(64))
        .cell_values(heatmap.CellValues().unit(unit))
        # By default it hides zero and all below it.
        .filter_values(heatmap.FilterValueRange().le(-1e30))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def profile(title: str, about: str, query: str, label: str, unit: str = "none") -> barchart.Panel:
    """A bar for each value of the label, with as many names under them as fit."""
    target = _instant(in_depth_order(query, label)).format(PromQueryFormat.TABLE)
    transformations = [
        _transformation("organize", excludeByName={"Time": True}, renameByName={"Value": title}),
        _transformation("sortBy", sort=[{"field": "place"}]),
    ]
    return (
        _panel(barchart.Panel(), title, about, unit, [target])
        .transformations(transformations)
        .x_field("place")
        .orientation(kinds.VizOrientation.VERTICAL)
        .x_tick_label_rotation(-45)
        .x_tick_label_spacing(100)
        .show_value(kinds.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(False))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.SINGLE))
    )


def listing(title: str, about: str, columns: Mapping[str, Column], ascending: bool = False) -> table.Panel:
    """A row for each set of labels, sorted by the first column."""
    targets = [_instant(column.query).format(PromQueryFormat.TABLE) for column in columns.values()]
    fields = [f"Value #{_ref_id(at)}" for at in range(len(columns))] if len(columns) > 1 else ["Value"]
    names = dict(zip(fields, columns, strict=True))
    transformations = [
        _transformation("merge"),
        _transformation("organize", excludeByName={"Time": True}, renameByName=names),
    ]
    order = common.TableSortByFieldState().display_name(next(iter(columns))).desc(not ascending)
    panel = _panel(table.Panel(), title, about, "string", targets)
    for name, column in columns.items():
        looks = [models.DynamicConfigValue("unit", column.unit)]
        if column.is_state:
            looks.append(models.DynamicConfigValue("mappings", [_STATE_NAMES]))
            looks.append(models.DynamicConfigValue("custom.cellOptions", {"type": "color-background"}))
        panel.override_by_name(name, looks)
    return panel.transformations(transformations).sort_by([order]).show_header(True)


def _panel(panel: _Kind, title: str, about: str, unit: str, targets: Sequence[prometheus.Dataquery]) -> _Kind:
    for at, target in enumerate(targets):
        panel.with_target(target.ref_id(_ref_id(at)).datasource(PROMETHEUS))
    return panel.title(title).description(about).datasource(PROMETHEUS).unit(unit).height(_GRAPH_HEIGHT)


def _graph(panel: _Graph, log: bool) -> _Graph:
    if log:
        panel.scale_distribution(common.ScaleDistributionConfig().type(kinds.ScaleDistribution.LOG).log(10))
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
    return panel.legend(legend.display_mode(kinds.LegendDisplayMode.LIST)).tooltip(tooltip).line_width(1)


def _ranges(lines: Lines) -> list[prometheus.Dataquery]:
    return [prometheus.Dataquery().expr(query).range().legend_format(name) for name, query in lines.items()]


def _instant(query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(query).instant()


def _ref_id(index: int) -> str:
    return chr(ord("A") + index)


def _transformation(name: str, **options: Any) -> models.DataTransformerConfig:
    return models.DataTransformerConfig(name, options=options)
