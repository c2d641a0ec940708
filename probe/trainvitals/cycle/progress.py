"""Where in a step the rank is. The ring shows it to the daemon, and `timing` adds it up."""

from typing import TYPE_CHECKING

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.protocol.ring import Activity, Phase
from trainvitals.signals.timing import WAITING, Timeline

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "progress"


class Progress:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.timeline = Timeline()
        # Whether there are other ranks to wait for.
        self.has_peers = False
        self._step = self._beats = self._waits = 0
        self._phase: Phase = "between"
        self._outside, self._compiling = True, False

    def enter(self, step: int, phase: Phase) -> None:
        if phase == "between" and self._session.journal.running:
            # `set_step` has named the step to come, and between steps the ring shows the one that ended.
            step = max(step - 1, 0)
        self._step, self._phase, self._waits, self._outside = step, phase, 0, phase == "between"
        if phase != "between":
            self.timeline.switch(phase)
        self.show()

    def leave(self, succeeded: bool = True) -> None:
        """Back to the script's own code. After a failed wait it goes on showing that it was waiting."""
        self._outside = True
        if self._phase == "backward" and succeeded:
            self._waits = 0
            self.timeline.switch("after backward")
        self.show()

    def show(self) -> None:
        """Each call also tells the daemon that the rank is alive, as in a long evaluation."""
        self._beats += 1
        states = (self._waits > 0, self._outside, self._compiling)
        self._session.sender.mark(Activity(self._step, self._phase, *states, self._beats))

    def wait(self) -> bool:
        """The training thread is about to wait for other ranks. True if `resume` must follow."""
        if not (self.has_peers and (private.in_backward() or self._session.thread.is_caller())):
            return False
        self._waits += 1
        if self._waits == 1:
            self.timeline.switch(WAITING)
            self.show()
        return True

    def resume(self) -> None:
        if self._waits:
            self._waits -= 1
            if not self._waits:
                self.timeline.switch(None)
                self.show()

    def reach_backward(self) -> None:
        """DDP waits for its buckets in a callback that it queues later than this one."""
        if self.has_peers:
            private.after_this_backward(self._own_work_done)

    def compiling(self, is_compiling: bool) -> None:
        self._compiling, self.timeline.compiled = is_compiling, True
        self.show()

    @guarded(PART)
    def _own_work_done(self) -> None:
        self.wait()
