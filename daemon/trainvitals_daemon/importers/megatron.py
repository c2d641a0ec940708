"""What Megatron-LM and Megatron-DeepSpeed print."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from trainvitals_daemon.importers.file import TORN, LogFile
from trainvitals_daemon.importers.printed import printed_number
from trainvitals_daemon.importers.records import Record, Values
from trainvitals_daemon.importers.values import seconds_since_1970

_ITERATION = r"iteration\s{1,12}(?P<step>\d{1,18})\s?/\s{0,12}\d+\s*\|"
_TRAINING = re.compile(_ITERATION, re.IGNORECASE)
_LINE = re.compile(
    rf"{_ITERATION}"
    r"|loss at (?:iteration\s+(?P<at>\d{1,18})|the end of training)(?P<split>[^|\n]{0,40})\|"
    r"|(?<!\w)seq_length \.+ (?P<length>\d{1,9})",
    re.IGNORECASE,
)
_OPENINGS = (re.compile(r"iteration +\d+/"), re.compile("loss at "))
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)\]\s*$")
_NAMES = {
    "lm_loss": "loss",
    "learning_rate": "lr",
    "elapsed_time_per_iteration_s": "step_seconds",
    "elapsed_time_per_iteration_ms": "step_milliseconds",
    "number_of_skipped_iterations": "skipped_iterations",
    "number_of_nan_iterations": "nan_iterations",
}
# Enough for a time stamp or the name of a data set.
_PREFIX_CHARACTERS = 64
_LINE_CHARACTERS = 1 << 16


def recognises(file: LogFile) -> bool:
    return "|" in file.text and _TRAINING.search(file.text) is not None


def read(file: LogFile) -> Iterator[Record]:
    step: int | None = None
    sequence_length: float | None = None
    first_data_set, prints_loss = None, False
    for match, before, fields in _lines(file):
        if match["length"]:
            sequence_length = float(match["length"])
            continue
        values, garbled = _values(file, fields, match.start())
        if match["step"]:
            previous, step = step, int(match["step"])
            # Megatron leaves out a loss that is NaN.
            lacks_loss = prints_loss and "loss" not in values and not garbled
            prints_loss = prints_loss or "loss" in values
            _add_outcome(values, 1 if previous is None else step - previous, lacks_loss)
            _add_timing(values, before, sequence_length)
            yield step, values
        elif (at := int(match["at"]) if match["at"] else step) is not None:
            data_set = "".join(re.findall(r"[\w/.-]+", before.lower())[-1:])
            if "test" in match["split"].lower() or data_set == "test":
                yield at, _evaluation(values, "test_{}")
            else:
                first_data_set = data_set if first_data_set is None else first_data_set
                yield (
                    at,
                    _evaluation(values, "val_{}" if data_set == first_data_set else f"val_{{}}/{data_set}"),
                )


def _lines(file: LogFile) -> Iterator[tuple[re.Match[str], str, list[str]]]:
    """Each line of interest, with what stands before it and its fields. Two ranks' may share a line."""
    text, end = file.text, 0
    while match := _LINE.search(text, end):
        end = _line_end(text, match.end())
        fields = text[match.end() : end].split("|")
        # Megatron ends every field with a bar, so what follows the last one is torn or someone else's.
        if fields.pop().strip() and end >= len(text) and match["step"]:
            file.note(TORN, file.line_at(match.start()))
            return
        before = text[max(0, match.start() - _PREFIX_CHARACTERS) : match.start()]
        yield match, before.rpartition("\n")[2], fields


def _line_end(text: str, start: int) -> int:
    """Or where another rank's line begins. Searching for plain words is much quicker than for _LINE."""
    end = text.find("\n", start, start + _LINE_CHARACTERS)
    end = start + _LINE_CHARACTERS if end < 0 else end
    for opening in _OPENINGS:
        if found := opening.search(text, start, end):
            end = found.start()
    return end


def _values(file: LogFile, fields: list[str], offset: int) -> tuple[Values, bool]:
    """And whether any field could not be read."""
    values, garbled = {}, False
    for field in fields:
        label, _, text = field.partition(":")
        try:
            values[_name(label)] = float(text)
        except ValueError:
            if text and (value := printed_number(file, text, offset)) is not None:
                values[_name(label)] = value
            else:
                garbled = True
    return values, garbled


@lru_cache(maxsize=1024)
def _name(label: str) -> str:
    name = re.sub(r"\W+", "_", label.lower()).strip("_")
    return _NAMES.get(name, name)


def _add_outcome(values: Values, interval: int, lacks_loss: bool) -> None:
    """The counts and the loss cover all the steps since the line before; the norm is the last step's."""
    if "skipped_iterations" not in values:
        return
    skips = values["skipped_iterations"]
    # The loss is a mean over the steps that were applied: with none, it is left out or printed as 0.
    loss = values.get("loss")
    none_applied = skips > 0 and (loss == 0 or (loss is None and skips >= interval))
    norm = values.get("grad_norm", math.nan)
    values["skipped"] = skips > 0 and (none_applied or skips == interval or not math.isfinite(norm))
    if none_applied and loss == 0:
        del values["loss"]
    if none_applied and norm == 0:
        del values["grad_norm"]
    if "loss" not in values and (values.get("nan_iterations") or (lacks_loss and not skips)):
        values["loss"] = math.nan


def _add_timing(values: Values, before: str, sequence_length: float | None) -> None:
    if (stamp := _STAMP.search(before)) and (time := seconds_since_1970(stamp[1])):
        values["time"] = time
    if "step_milliseconds" in values:
        values["step_seconds"] = values.pop("step_milliseconds") / 1000
    if values.get("consumed_samples") and values.get("consumed_tokens"):
        mean_length = values["consumed_tokens"] / values["consumed_samples"]
        sequence_length = mean_length if mean_length.is_integer() else sequence_length
    length = values.get("actual_seqlen") or values.get("curriculum_seqlen") or sequence_length
    if length and "global_batch_size" in values:
        values["tokens"] = length * values["global_batch_size"]
        if values.get("step_seconds"):
            values.setdefault("tokens_per_second", values["tokens"] / values["step_seconds"])


def _evaluation(values: Values, pattern: str) -> Values:
    """From `lm loss value` and `lm loss PPL`."""
    return {
        pattern.format(name.removesuffix("_value").replace("lm_loss", "loss")): value
        for name, value in values.items()
    }
