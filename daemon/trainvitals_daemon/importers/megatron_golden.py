"""The golden values of Megatron-LM's functional tests: a JSON object with a series for each metric."""

import math
from collections.abc import Iterator
from typing import Any

from trainvitals_daemon.importers.columns import best_names, is_by_step
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record, flattened, records_of
from trainvitals_daemon.importers.values import BadValue, step_number


def recognises(file: LogFile) -> bool:
    return isinstance(file.document, dict) and any(map(_is_series, file.document.values()))


def read(file: LogFile) -> Iterator[Record]:
    metrics = {
        name: {key.lower(): value for key, value in metric.items()}
        for name, metric in file.document.items()
        if _is_series(metric) and is_by_step(name)
    }
    loss = best_names(metrics).get("loss")
    steps: dict[int, dict[str, Any]] = {}
    for name, metric in metrics.items():
        if (
            isinstance(metric["values"], list)
            and loss
            and metric.get("end_step") != metrics[loss].get("end_step")
        ):
            file.note(f"{name} has another number of samples than {loss} and no steps, so it was left out")
            continue
        try:
            for step, value in _samples(metric):
                if not _is_padding(value):
                    steps.setdefault(step, {"step": step})[name] = value
        except BadValue as error:
            raise file.error(f"step {error}", name) from error
    if loss:
        _restore_final_nans(loss, metrics[loss], steps)
    return records_of(file, ((step, flattened(steps[step])) for step in sorted(steps)), "step")


def _is_series(metric: Any) -> bool:
    if not isinstance(metric, dict):
        return False
    fields = {key.lower(): value for key, value in metric.items()}
    return "step_interval" in fields and isinstance(fields.get("values"), dict | list)


def _samples(metric: dict[str, Any]) -> list[tuple[int, Any]]:
    values = metric["values"]
    if isinstance(values, dict):
        return [(step_number(step), value) for step, value in values.items()]
    # The old layout's start of 0 is the index of the first step.
    first, interval = max(1, step_number(metric.get("start_step", 0))), step_number(metric["step_interval"])
    return [(first + index * interval, value) for index, value in enumerate(values)]


def _is_padding(value: Any) -> bool:
    """A sample that was NaN is written bare, not as a string."""
    return value is None or (isinstance(value, str) and value.lower() == "nan")


def _restore_final_nans(loss: str, metric: dict[str, Any], steps: dict[int, dict[str, Any]]) -> None:
    """Padding hits all metrics alike. A loss that alone stops for good, while others go on, was NaN."""
    last = max((step for step, entry in steps.items() if loss in entry), default=0)
    for step, _ in _samples(metric):
        if step > last and step in steps:
            steps[step][loss] = math.nan
