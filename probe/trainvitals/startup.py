"""Turning the probe on and off. Nothing heavy loads until the process imports torch."""

import sys

import trainvitals
from trainvitals import imports

_refusal: str | None = None
_told = False


def from_environment() -> None:
    """Called by trainvitals.pth, which a virtual environment may run twice."""
    imports.when_imported("torch", _start_quietly)


def start() -> None:
    _start_quietly()
    _tell()


def _start_quietly() -> None:
    global _refusal
    if trainvitals._calls is not None or _refusal is not None:
        return
    try:
        from trainvitals.protocol import settings

        if settings.switch() is not False:
            loaded = settings.load()
            from trainvitals.hooks import lifecycle

            lifecycle.install(loaded)
    except Exception as error:  # noqa: BLE001 - nothing may escape into the trainer's `import torch`
        _refusal = str(error)
        # Launchers and data workers import torch too. Only a process that trains should speak.
        register = getattr(
            sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None
        )
        if register is not None:
            register(_tell)


def _tell(*_args: object) -> None:
    global _told
    if _refusal is not None and not _told:
        _told = True
        print(f"trainvitals: {_refusal}. The probe is off.", file=sys.stderr)


def stop() -> None:
    imports.forget_all()
    if trainvitals._calls is not None:
        from trainvitals.hooks import lifecycle

        lifecycle.remove()
