"""Lightning: its step counter, and which module is the model."""

from typing import Any

from trainvitals.hooks import patches, state

PART = "lightning"


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.once_imported(f"{package}.loops.fit_loop", PART, _patch_fit)
        patches.once_imported(f"{package}.loops.optimization.automatic", PART, _patch_optimization)


def _patch_fit(module: Any) -> None:
    patches.surround(module._FitLoop, "run", PART, before=_fit_begins)


def _patch_optimization(module: Any) -> None:
    # Under manual optimisation global_step adds up all optimizers, so the first one's own count serves.
    patches.surround(module._AutomaticOptimization, "run", PART, before=_batch_begins)


def _fit_begins(loop: Any) -> None:
    # Only a wrapper ever calls the LightningModule. Without one, a submodule would pass for the model.
    state.session.registry.declared(loop.trainer.strategy.model)


def _batch_begins(loop: Any, *_args: Any, **_kwargs: Any) -> None:
    state.session.set_step(loop.trainer.global_step + 1, "framework")
