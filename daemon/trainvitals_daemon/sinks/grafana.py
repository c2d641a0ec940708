"""How to reach Grafana, and incidents as its annotations."""

import html
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainvitals.protocol.settings import Settings
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.sinks.courier import authorization_in
from trainvitals_daemon.sinks.webhook import Change, news

TOKEN_VARIABLE = "GRAFANA_TOKEN"
_MAX_TOKEN_BYTES = 8192


@dataclass(frozen=True)
class Access:
    url: str
    token: str = field(repr=False)

    @property
    def annotations_url(self) -> str:
        return f"{self.url}/api/annotations"


def access(settings: Settings) -> Access:
    """Raises UserError, whose message never holds a secret."""
    if not settings.grafana:
        raise UserError("give Grafana's address with --url or TRAINVITALS_GRAFANA")
    if authorization_in("the setting grafana", settings.grafana) or re.search(r"[?#\s]", settings.grafana):
        raise UserError("the setting grafana takes the server's address alone, without a login or a query")
    return Access(settings.grafana.rstrip("/"), _token(settings.grafana_token_file))


def tags_of(run: str) -> list[str]:
    """The dashboards ask for these."""
    return ["trainvitals", f"run:{run}"]


def annotation(change: Change, row: Row) -> Row:
    return {
        "time": round(time.time() * 1000),
        "tags": [*tags_of(row["run"]), row["kind"], "ended" if change == "ended" else row["severity"]],
        # Grafana shows it as HTML.
        "text": html.escape(news(change, row)),
    }


def _token(path: str) -> str:
    if path:
        try:
            with Path(path).expanduser().open("rb") as file:
                token = file.read(_MAX_TOKEN_BYTES + 1).decode("utf-8-sig", "replace").strip()
        except OSError as error:
            # The path is not repeated, since someone will give the token itself in its place.
            raise UserError(f"cannot read Grafana's token file: {error.strerror}") from None
    elif not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise UserError(f"Grafana needs a service-account token, in {TOKEN_VARIABLE} or grafana_token_file")
    if not re.fullmatch(rf"[!-~]{{1,{_MAX_TOKEN_BYTES}}}", token):
        raise UserError(f"{path or TOKEN_VARIABLE} must hold one token and nothing else")
    return token
