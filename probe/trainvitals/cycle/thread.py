"""One thread trains. Steps taken on another at the same time would be mixed into its own."""

import threading
import time

from trainvitals import notices, private

# A pool may run each job on another of its threads.
_IDLE_SECONDS = 5


class TrainingThread:
    def __init__(self) -> None:
        self._owner: threading.Thread | None = None
        self._seen_at = 0.0

    def is_caller(self) -> bool:
        return threading.current_thread() is self._owner

    def claim(self, mid_step: bool) -> bool:
        """Whether the calling thread is the one that trains, or can become it."""
        caller, now = threading.current_thread(), time.monotonic()
        if caller is not self._owner:
            # On an accelerator, backward runs on a thread of the autograd engine.
            if private.in_backward():
                return True
            if self._owner and self._owner.is_alive() and (mid_step or now - self._seen_at < _IDLE_SECONDS):
                notices.note("several threads train at once, and only one of them is followed.")
                return False
        self._owner, self._seen_at = caller, now
        return True
