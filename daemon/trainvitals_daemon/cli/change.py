"""`trainvitals set`."""

from collections.abc import Sequence

from trainvitals.protocol.frames import Request
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.status import ask, daemons
from trainvitals_daemon.ingest.steering import granted, live_settings
from trainvitals_daemon.text import printable

_ANSWER_SECONDS = 10


def change(loaded: Settings, assignments: Sequence[str], run: str | None, first_step: int | None) -> str:
    """Returns what the daemon agreed to."""
    if malformed := [text for text in assignments if "=" not in text]:
        raise UserError(f"expected KEY=VALUE, such as interval=1, not {malformed[0]!r}")
    given = dict(text.split("=", 1) for text in assignments)
    live_settings(given)
    address, name = _find(loaded, run or loaded.run)
    request = Request(name, first_step, given)
    answer = ask(address, _ANSWER_SECONDS, request=request, key_folder=loaded.keys)
    if answer is None or answer.refusal is not None:
        raise UserError(answer.refusal if answer else f"the daemon on {address} did not answer")
    return granted(request, answer.granted_from)


def _find(loaded: Settings, run: str) -> tuple[str, str]:
    """The daemon and the name of the run that is meant."""
    answers = daemons(loaded.endpoint, loaded.keys)
    if not answers:
        raise UserError(f"no daemon answers on {loaded.endpoint}" + " to this key" * bool(loaded.keys))
    live = {
        it.run: address for address, status in answers.items() for it in status.attempts if not it.finished
    }
    meant = [name for name in live if not run or name == printable(run)]
    if len(meant) == 1:
        return live[meant[0]], meant[0]
    if not live:
        raise UserError("no run is live; a job appears when its first optimizer step ends")
    problem = f"no live run is called {run!r}" if run else "several runs are live"
    raise UserError(f"{problem}; give --run with one of {', '.join(live)}")
