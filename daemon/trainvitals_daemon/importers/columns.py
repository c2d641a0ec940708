"""Which of a log's names mean which column of `steps`."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_TRAIN = "(?:train_|training_)?"
_VALID = "(?:val|valid|validation|eval)"
_RATE = "(?:lr|learning_?rate)"
_NORM = "(?:(?:global_|total_)?grad(?:ients?|s)?_?norm|g_?norm|grad_2(?:_0)?_norm_total)"
_SECOND = "(?:s|sec|second)"

# Matched against a name in lower case with "_" for each run of other characters; the best pattern first.
_PATTERNS = {
    "step": (
        f"{_TRAIN}(?:trainer_)?global_?step",
        f"{_TRAIN}steps?",
        "iter(?:ation)?s?|iter_num|it",
        "_step",
    ),
    "loss": (
        "loss",
        "(?:lm_loss_training_)?lm_loss|loss_metrics_global_avg_loss",
        "train(?:ing)?_?loss(?:_step)?|loss_train(?:ing)?|loss_step|train_lm_loss",
        "train_epoch_loss",
    ),
    "val_loss": (
        f"{_VALID}_?(?:epoch_)?loss(?:_epoch)?|loss_{_VALID}|validation_metrics_loss",
        "(?:lm_loss_validation_(?:valid_)?)?lm_loss_validation",
    ),
    "grad_norm": (_NORM, f"(?:train|training|optim|optimizer|grad_norm)_{_NORM}|{_NORM}_train"),
    "lr": (
        _RATE,
        f"(?:train|training|optim|optimizer|learning_rate|train_epoch)_{_RATE}|{_RATE}_train",
        # Lightning names it after the optimizer.
        "lr_[a-z0-9]*(?:adam|sgd|rmsprop|ada|lion|lamb|muon)[a-z0-9]*(?:_pg1)?",
    ),
    "tokens_per_second": (f"(?:iteration_time_|throughput_|perf_)?tok(?:en)?s?(?:_?per_?|_){_SECOND}",),
    "step_seconds": (
        "step_seconds|step_time_s|seconds_per_step",
        "(?:iteration_time_)?iteration_time|time_metrics_end_to_end_s",
    ),
    "time": ("_?timestamp|wall_?time|datetime", "time"),
}
_COMPILED = [
    (column, re.compile(f"(?:metrics_)?(?:{pattern})"))
    for column, patterns in _PATTERNS.items()
    for pattern in patterns
]
# Megatron writes each value again with samples, tokens or operations in the place of the step.
_OTHER_AXIS = re.compile(r" vs (?:samples|tokens|gigaflos)|^steps-vs-")


class Meaning(NamedTuple):
    # Of several names for one column, the lowest gets it.
    order: int
    column: str


@lru_cache(maxsize=1 << 16)
def tidy(name: str) -> str:
    """Letter case counts only in a path, such as a tag or a module's name."""
    name = " ".join(name.split())
    return name if "/" in name else name.lower()


@lru_cache(maxsize=1 << 16)
def meaning(name: str) -> Meaning | None:
    plain = re.sub(r"[\W_]+", "_", name.lower().lstrip("# ")).rstrip("_")
    found = (
        Meaning(order, column) for order, (column, form) in enumerate(_COMPILED) if form.fullmatch(plain)
    )
    return next(found, None)


def column_of(name: str) -> str | None:
    return found.column if (found := meaning(name)) else None


def best_names(names: Iterable[str]) -> dict[str, str]:
    """For each column that one of the names means, that name."""
    known = sorted((found, index, name) for index, name in enumerate(names) if (found := meaning(name)))
    return {found.column: name for found, _, name in reversed(known)}


def is_by_step(name: str) -> bool:
    return not _OTHER_AXIS.search(name)
