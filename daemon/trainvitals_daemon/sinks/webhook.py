"""An incident as a JSON object that Slack's incoming webhooks accept."""

import html
from typing import Literal, TypeAlias

from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.merge.scalars import Row

Change: TypeAlias = Literal["raised", "escalated", "ended"]


def message(change: Change, row: Row) -> Row:
    text = _escape(f"trainvitals: {row['run']}: {news(change, row)}")
    return {"text": text, "mrkdwn": False, "change": change, **row}


def news(change: Change, row: Row) -> str:
    incident = f"{row['kind']} from step {row['step']}"
    if change != "ended":
        return describe(row)
    if row["end_step"] is None:
        return f"the job ended with {incident} still open"
    return f"RESOLVED {incident} to {row['end_step']}"


def _escape(text: str) -> str:
    # Slack's mentions and links need the angle brackets. Its imitators also take a bare @channel.
    return html.escape(text, quote=False).replace("@", "@\N{ZERO WIDTH SPACE}")
