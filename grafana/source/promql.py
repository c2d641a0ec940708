"""The shapes of query that the dashboards share."""

from trainvitals.protocol.catalogue import METRICS

# A forwarding daemon exports partial figures under the same names.
WHOLE_JOB = 'scope="job"'
# Nothing is special in a raw string but its delimiter, and the variable offers no name that has one.
_THIS_RUN = "run=`${run:raw}`"
QUOTABLE = 'run!~".*`.*"'
POOLED, EACH_CYCLE = 'cycle=""', 'cycle!=""'
MOST_LINES = 8


def of_all(metric: str, *matchers: str) -> str:
    declared = METRICS[metric]
    selector = ", ".join((WHOLE_JOB, *matchers) if "run" in declared.labels else matchers)
    name = f"trainvitals_{metric}{'_total' * (declared.kind == 'counter')}"
    return f"{name}{{{selector}}}" if selector else name


def of_run(metric: str, *matchers: str) -> str:
    return of_all(metric, _THIS_RUN, *matchers)


def value(metric: str, by: str = "", *matchers: str) -> str:
    """One line for each of `by`, though a daemon that has moved leaves two series."""
    return f"max by ({by}) ({of_run(metric, *matchers)})"


def last(metric: str, by: str = "", *matchers: str) -> str:
    """Also for a run that ended within the dashboard's range."""
    final = f"max by ({by}) (last_over_time({of_run(metric, *matchers)}[$__range]))"
    return f"{value(metric, by, *matchers)} or on () {final}"


def worst(metric: str, by: str, *matchers: str, smallest: bool = False) -> str:
    """The same few lines all along the range. A plain topk would choose anew at each point."""
    pick, extreme = ("bottomk", "min") if smallest or METRICS[metric].worst == "smallest" else ("topk", "max")
    over_range = f"{extreme} by ({by}) ({extreme}_over_time({of_run(metric, *matchers)}[$__range] @ end()))"
    return f"{value(metric, by, *matchers)} and {pick}({MOST_LINES}, {over_range})"


def first_known(**metrics: str) -> str:
    """The first of the metrics that has a value, with its keyword as the label `figure`."""
    return " or on () ".join(
        f'label_replace({value(metric)}, "figure", "{figure.replace("_", " ")}", "", "")'
        for figure, metric in metrics.items()
    )


def in_depth_order(query: str, label: str) -> str:
    """As the label `place`, with its number padded: Prometheus sorts layers.10 before layers.2."""
    query = f'label_replace({query}, "place", "$1", "{label}", "(.*)")'
    for digits in (1, 2):
        pattern = f"(|.*?[^0-9])([0-9]{{{digits}}})(|[^0-9].*)"
        query = f'label_replace({query}, "place", "${{1}}0${{2}}${{3}}", "place", "{pattern}")'
    return f"max by (place) ({query})"


def over_interval(function: str, selector: str) -> str:
    """Covers all the time between two points, however far the view is zoomed out."""
    return f"{function}({selector}[$__rate_interval])"
