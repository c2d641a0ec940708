"""A JSON object of lists, such as {"step": [...], "train_loss": [...], "val_loss": [...]}."""

import re
from collections.abc import Iterator
from typing import Any

from trainvitals_daemon.importers.columns import best_names, column_of
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record, flattened, records_of

_VALIDATION = re.compile(r"(?:val|valid|validation|eval)[_/ ]")
_VALIDATION_STEPS = re.compile(rf"{_VALIDATION.pattern}(?:loss_)?(?:steps?|iters?|iterations?)")
_VALIDATION_INTERVAL = re.compile(rf"(?:\w+/)?{_VALIDATION.pattern}(?:interval|every|freq|steps)")


def recognises(file: LogFile) -> bool:
    return isinstance(file.document, dict) and bool({"step", "loss"} & best_names(_lists(file)).keys())


def read(file: LogFile) -> Iterator[Record]:
    lists = _lists(file)
    best = best_names(lists)
    leader = best.get("step") or best["loss"]
    length = len(lists[leader])
    file.check_size(length, len(lists))
    stated = next((lists.pop(name) for name in list(lists) if _VALIDATION_STEPS.fullmatch(name)), None)
    aligned, apart = {}, []
    for name, values in lists.items():
        is_validation = column_of(name) == "val_loss" or _VALIDATION.match(name)
        if values and all(isinstance(pair, list) and len(pair) == 2 for pair in values):
            apart += [(place, {"step": step, name: value}) for place, (step, value) in enumerate(values, 1)]
        elif is_validation and (steps := _validation_steps(file, len(values), stated, lists[leader], best)):
            pairs = enumerate(zip(steps, values, strict=True), 1)
            apart += [(place, {"step": step, name: value}) for place, (step, value) in pairs]
        elif len(values) == length:
            aligned[name] = values
        elif values:
            _leave_out(file, name, f"{name} has {len(values):,} values and {leader} has {length:,}", best)
    rows = (dict(zip(aligned, row, strict=True)) for row in zip(*aligned.values(), strict=True))
    yield from records_of(file, enumerate(rows, 1), "item")
    yield from records_of(file, apart, "item")


def _lists(file: LogFile) -> dict[str, list[Any]]:
    return {name: values for name, values in flattened(file.document).items() if isinstance(values, list)}


def _validation_steps(
    file: LogFile, count: int, stated: list[Any] | None, steps: list[Any], best: dict[str, str]
) -> list[Any] | None:
    """As listed, else from a stated interval, if the run holds exactly that many of its multiples."""
    if stated is not None:
        return stated if len(stated) == count else None
    settings = flattened(file.document).items()
    interval = next((value for name, value in settings if _VALIDATION_INTERVAL.fullmatch(name)), None)
    if "step" not in best or count == len(steps) or type(interval) is not int or interval <= 0:
        return None
    if not steps or type(steps[0]) is not int or type(steps[-1]) is not int:
        return None
    multiples = range(-(-steps[0] // interval) * interval, steps[-1] + 1, interval)
    return list(multiples) if len(multiples[: count + 1]) == count else None


def _leave_out(file: LogFile, name: str, mismatch: str, best: dict[str, str]) -> None:
    if name == best.get("loss"):
        raise file.error(f"{mismatch}; fill the gaps with null")
    remedy = "list its steps as val_step" if name == best.get("val_loss") else "fill the gaps with null"
    file.note(f"{mismatch}, so its steps are unknown and it was left out; {remedy}")
