"""Hugging Face Trainer: its own step counter, which also counts skipped steps and survives a resume."""

from typing import Any

from trainvitals.hooks import patches, state

PART = "transformers"


def install() -> None:
    patches.once_imported("transformers.trainer_callback", PART, _patch)


def _patch(module: Any) -> None:
    patches.surround(module.CallbackHandler, "on_step_begin", PART, before=_step_begins)


def _step_begins(
    _handler: object, _arguments: object, trainer_state: Any, *_args: Any, **_kwargs: Any
) -> None:
    state.session.set_step(trainer_state.global_step + 1, "framework")
