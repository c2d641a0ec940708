"""What the script gives to `log`."""

import numpy as np
from torch import Tensor

from trainvitals import notices
from trainvitals.cycle.draft import Draft
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.layouts import dtensor
from trainvitals.protocol.frames import MAX_LOGGED_NAMES, MAX_VALUES
from trainvitals.transport.manifest import fit_name


class Logbook:
    """A value that cannot be logged is named once and left out; the others still count."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def add(self, draft: Draft, name: str, value: object) -> None:
        if name not in self._names and len(self._names) == MAX_LOGGED_NAMES:
            notices.note(f"log() takes at most {MAX_LOGGED_NAMES} names; further ones are left out.")
            return
        self._names.add(name)
        try:
            reading, is_scalar = read_values(value, allow_text=name == "sample_ids")
        except (TypeError, ValueError) as error:
            notices.note(f"log({name}=...) is left out: {error}.")
            return
        if name == "sample_ids":
            draft.sample_ids.append(reading)
        else:
            draft.logged.append((fit_name(name), reading, is_scalar))


def read_values(value: object, allow_text: bool) -> tuple[Reading, bool]:
    if isinstance(value, Tensor):
        if dtensor.share_of(value) is not dtensor.WHOLE:
            raise ValueError("a DTensor must be replicated")
        if (
            value.is_complex()
            or value.is_sparse
            or value.is_meta
            or (allow_text and value.is_floating_point())
        ):
            raise TypeError(f"this kind of {value.dtype} tensor has no plain values")
        _check_size(value.numel())
        return snapshot(dtensor.local(value)), value.numel() == 1
    if isinstance(value, list | tuple):
        _check_size(len(value))
        if any(isinstance(item, Tensor) and not item.is_cpu for item in value):
            raise TypeError("stack a list of device tensors first")
        value = [item.tolist() if isinstance(item, Tensor) else item for item in value]
    array = np.array(value)
    _check_size(array.size)
    if array.dtype.kind not in ("iuU" if allow_text else "biuf"):
        raise TypeError("expected integers or strings" if allow_text else "expected numbers")
    return Reading(array.reshape(-1)), array.ndim == 0


def _check_size(size: int) -> None:
    if not 0 < size <= MAX_VALUES:
        raise ValueError(f"it must have 1 to {MAX_VALUES} elements")
