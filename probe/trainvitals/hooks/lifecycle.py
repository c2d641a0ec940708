"""Installing and removing the probe, and following the process through fork and exit."""

import atexit
import multiprocessing.util
import os

import trainvitals
from trainvitals import frameworks, notices, private
from trainvitals.calls import Calls
from trainvitals.compiled import tracing
from trainvitals.cycle.session import Session
from trainvitals.hooks import backward, clipping, modules, optimizers, patches, scaler, state, waits
from trainvitals.protocol.settings import Settings

# Sessions that a forked child inherited. Collecting them would touch the parent's socket and events.
_inherited: list[Session] = []


def install(settings: Settings) -> None:
    state.session = Session(settings)
    trainvitals._calls = Calls(settings.compiled_taps)
    try:
        for part in (modules, backward, optimizers, clipping, scaler, waits, tracing, frameworks):
            part.install()
        for call in (
            trainvitals.log,
            trainvitals.tap,
            trainvitals.experts,
            trainvitals.incidents,
            trainvitals.inputs,
            trainvitals.set_step,
        ):
            private.never_compile(call, or_callees=True)
    except BaseException:
        remove()
        raise


def remove() -> None:
    if trainvitals._calls is not None:
        trainvitals._calls = None
        patches.undo.close()
        state.session.close()
        # Hooks on graphs that still exist fall silent, and the tensors we knew are let go.
        state.session.muted = True
        state.session.registry.trainees.clear()


def _after_fork() -> None:
    """A data worker must leave its parent's link alone, and a forked trainer needs its own."""
    if trainvitals._calls is not None:
        state.session.sender.abandon()
        _inherited.append(state.session)
        state.session = Session(state.session.settings)
        notices.notes.clear()


def _remove_at_exit_of_child(_: object) -> None:
    # multiprocessing ends a forked child without running atexit.
    multiprocessing.util.Finalize(None, remove, exitpriority=0)


atexit.register(remove)
os.register_at_fork(after_in_child=_after_fork)
multiprocessing.util.register_after_fork(remove, _remove_at_exit_of_child)
