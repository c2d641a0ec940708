"""Tells Alertmanagers, webhooks and Grafana about incidents. Only `close` waits for a receiver."""

import time
from collections.abc import Iterable
from typing import Self, TypeAlias

from trainvitals.protocol.settings import Settings
from trainvitals_daemon.detectors.incidents import Event
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.sinks import grafana, webhook
from trainvitals_daemon.sinks.alertmanager import Alerts, alerts_url
from trainvitals_daemon.sinks.courier import OUTCOMES, Courier, Limits, Outcome

_DEFAULT_LIMITS = Limits()
# Run, attempt, kind and step.
_Key: TypeAlias = tuple[str, int, str, int]


class Notifier:
    """`counts` may be called from any thread; the rest from one."""

    def __init__(
        self,
        alertmanagers: Iterable[str] = (),
        webhooks: Iterable[str] = (),
        limits: Limits = _DEFAULT_LIMITS,
        annotated: grafana.Access | None = None,
    ) -> None:
        """Raises UserError for a malformed URL."""
        self._couriers = {
            receiver: [Courier(f"{receiver} {number}", url, limits) for number, url in enumerate(urls, 1)]
            for receiver, urls in (("alertmanager", map(alerts_url, alertmanagers)), ("webhook", webhooks))
        }
        self._couriers["grafana"] = (
            [Courier("grafana", annotated.annotations_url, limits, annotated.token)] if annotated else []
        )
        self._all = [courier for couriers in self._couriers.values() for courier in couriers]
        self._close_seconds = limits.close_seconds
        self._alerts = Alerts(limits.firing_seconds)
        self._open: dict[_Key, Row] = {}
        for courier in self._all:
            courier.start()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        # A daemon that forwards raises no incident, so it needs no token.
        annotated = grafana.access(settings) if settings.grafana and not settings.upstream else None
        return cls(settings.alertmanager, settings.webhook, annotated=annotated)

    def publish(self, run: str, attempt: int, event: Event) -> None:
        row = {"run": run, "attempt": attempt, **event.row}
        key = run, attempt, row["kind"], row["step"]
        if event.change == "ended":
            self._end({key: row})
            return
        if event.change == "raised":
            self._tell_of("escalated" if key in self._open else "raised", row)
        if row["end_step"] is None:
            self._open[key] = row
            self._tell_alertmanagers()

    def end_attempt(self, run: str, attempt: int) -> None:
        """Resolves what the job left open."""
        if left := {key: row for key, row in self._open.items() if key[:2] == (run, attempt)}:
            self._end(left)

    def counts(self) -> dict[tuple[str, Outcome], int]:
        """Requests by kind of receiver and outcome, for the kinds that are set."""
        return {
            (receiver, outcome): sum(courier.counts[outcome] for courier in couriers)
            for receiver, couriers in self._couriers.items()
            for outcome in OUTCOMES
            if couriers
        }

    def close(self) -> None:
        """Alerts that still fire are left to Alertmanager's timeout, since the job may go on."""
        deadline = time.monotonic() + self._close_seconds
        for courier in self._all:
            courier.hurry()
        for courier in self._all:
            courier.join(max(deadline - time.monotonic(), 0))

    def _end(self, rows: dict[_Key, Row]) -> None:
        for key, row in rows.items():
            self._open.pop(key, None)
            self._tell_of("ended", row)
        self._tell_alertmanagers(ended=rows.values())

    def _tell_of(self, change: webhook.Change, row: Row) -> None:
        for courier in self._couriers["webhook"]:
            courier.send(webhook.message(change, row))
        for courier in self._couriers["grafana"]:
            courier.send(grafana.annotation(change, row))

    def _tell_alertmanagers(self, ended: Iterable[Row] = ()) -> None:
        # Each request holds all that fire, so that a later one makes up for one that was lost.
        firing, resolved = self._alerts.update(self._open.values(), ended)
        if firing or resolved:
            for courier in self._couriers["alertmanager"]:
                courier.send(firing + resolved, standing=firing)
