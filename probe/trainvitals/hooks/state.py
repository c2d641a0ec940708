"""The session that the hooks report to. A forked child and detach() replace it."""

from trainvitals.cycle.session import Session

session: Session
