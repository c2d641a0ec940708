"""An incident as a JSON object that Slack's incoming webhooks accept."""

import html
from typing import Literal

from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.merge.scalars import Row


def message(change: Literal["raised", "escalated", "ended"], row: Row) -> Row:
    incident = f"{row['kind']} from step {row['step']}"
    if change != "ended":
        text = describe(row)
    elif row["end_step"] is None:
        text = f"the job ended with {incident} still open"
    else:
        text = f"RESOLVED {incident} to {row['end_step']}"
    return {"text": _escape(f"trainvitals: {row['run']}: {text}"), "mrkdwn": False, "change": change, **row}


def _escape(text: str) -> str:
    # Slack's mentions and links need the angle brackets. Its imitators also take a bare @channel.
    return html.escape(text, quote=False).replace("@", "@\N{ZERO WIDTH SPACE}")
