"""Open incidents as the alerts of Alertmanager's API v2."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.merge.scalars import Row

Alert: TypeAlias = dict[str, Any]

_PATH = "/api/v2/alerts"
_ANNOTATIONS = ("step", "raised_step", "last_healthy_step", "end_step", "rank", "name", "phase", "message")


class _Labels(NamedTuple):
    """An alert's identity. Incidents that share it are one alert, which fires while any is open."""

    run: str
    attempt: int
    kind: str
    severity: str

    @classmethod
    def of(cls, row: Row) -> "_Labels":
        return cls(*(row[name] for name in cls._fields))


class Alerts:
    def __init__(self, firing_seconds: float) -> None:
        self._shortest = timedelta(seconds=firing_seconds)
        self._firing: dict[_Labels, tuple[datetime, Row]] = {}

    def update(self, still_open: Iterable[Row], ended: Iterable[Row]) -> tuple[list[Alert], list[Alert]]:
        """Every firing alert, and those that have just stopped."""
        now, before = datetime.now(UTC), self._firing
        rows = {_Labels.of(row): row for row in still_open}
        self._firing = {labels: (before.get(labels, (now,))[0], row) for labels, row in rows.items()}
        last_rows = {_Labels.of(row): row for row in ended}
        resolved = []
        for labels, (start, row) in before.items():
            if labels not in rows:
                # Otherwise it has escalated, and the critical alert does the paging.
                end = max(now, start + self._shortest) if labels in last_rows else now
                resolved.append(_alert(start, last_rows.get(labels, row)) | {"endsAt": end.isoformat()})
        return [_alert(start, row) for start, row in self._firing.values()], resolved


def alerts_url(url: str) -> str:
    """Takes the server's address, or the whole path."""
    address, mark, query = url.partition("?")
    return address.rstrip("/").removesuffix(_PATH) + _PATH + mark + query


def _alert(start: datetime, row: Row) -> Alert:
    labels = {name: str(value) for name, value in _Labels.of(row)._asdict().items()}
    annotations = {name: str(row[name]) for name in _ANNOTATIONS if row[name] is not None}
    if row["symptoms"]:
        annotations["symptoms"] = ", ".join(row["symptoms"])
    return {
        "labels": {"alertname": f"trainvitals_{row['kind']}", **labels},
        "annotations": {"summary": f"{row['run']}: {describe(row)}", **annotations},
        "startsAt": start.isoformat(),
    }
