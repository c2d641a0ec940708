"""Results that may still be on a device, and the one asynchronous copy that fetches them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainvitals.devices import Marker

Array: TypeAlias = NDArray[Any]
_HOST_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


class Reading:
    """`value` is there from the start for host tensors, and after a Transfer for the rest."""

    __slots__ = ("finish", "on_device", "value")

    def __init__(self, value: Array) -> None:
        self.value = value
        self.on_device: list[Tensor] = []
        self.finish: Callable[[list[Array]], Array] | None = None

    @classmethod
    def later(cls, results: list[Tensor], finish: Callable[[list[Array]], Array]) -> "Reading":
        """`finish` turns the results, once on the host, into the value."""
        if all(result.is_cpu for result in results):
            return cls(finish([result.numpy() for result in results]))
        reading = cls(np.empty(0))
        reading.on_device, reading.finish = results, finish
        return reading

    def operand(self) -> Tensor | float:
        """Of a snapshot of one number: that number, wherever it now is."""
        return self.on_device[0][0] if self.on_device else float(self.value[0])

    def operand_beside(self, tensor: Tensor) -> Tensor | float | None:
        """None if only waiting for a device could bring it there."""
        number = self.operand()
        if not isinstance(number, Tensor) or number.device == tensor.device:
            return number
        return None if tensor.is_cpu else number.to(tensor.device, non_blocking=True)

    def joined(self, others: list["Reading"], combine: Callable[..., Array]) -> "Reading":
        """A reading of `combine(own value, *other values)`. They may not be sent themselves."""
        parts = [self, *others]

        def finish(arrays: list[Array]) -> Array:
            arrived = iter(arrays)
            values = [
                part.finish([next(arrived) for _ in part.on_device]) if part.finish else part.value
                for part in parts
            ]
            return combine(*values)

        return Reading.later([result for part in parts for result in part.on_device], finish)


def fetched(results: list[Tensor]) -> Reading:
    """The elements of tensors that nothing else will write to, end to end, as float64."""
    flat = [result.reshape(-1) for result in results]
    return Reading.later(flat, lambda arrays: np.concatenate([np.empty(0), *arrays]))


def snapshot(value: Tensor | float) -> Reading:
    """The elements as they are now, flat. Integers stay exact."""
    if not isinstance(value, Tensor):
        return Reading(np.array([value], dtype=np.float64))
    if value.is_floating_point():
        dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    else:
        dtype = torch.int64
    copy = value.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return Reading.later([copy.reshape(-1)], lambda results: results[0].copy())


class Transfer:
    """Starts one copy to the host per device for all of a frame's readings."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self._readings = list({id(reading): reading for reading in readings if reading.on_device}.values())
        by_device = defaultdict(list)
        for reading in self._readings:
            for result in reading.on_device:
                by_device[result.device].append(result)
        self._copies = []
        for device, results in by_device.items():
            # Only results of another type need an operation of their own, to pass as float32 bits.
            words = [item if item.dtype == torch.float32 else item.view(torch.float32) for item in results]
            copy = torch.cat(words).to("cpu", non_blocking=True)
            self._copies.append((results, copy, Marker(device)))

    def arrived(self) -> bool:
        return all(marker.reached() for _, _, marker in self._copies)

    def finish(self) -> None:
        """Gives each reading its value. Only once `arrived`."""
        arrays = {}
        for results, copy, _ in self._copies:
            data, offset = copy.numpy(), 0
            for result in results:
                arrays[id(result)] = np.frombuffer(data, _HOST_TYPES[result.dtype], result.numel(), offset)
                offset += arrays[id(result)].nbytes
        for reading in self._readings:
            # A loss scale can be shared with an earlier frame, which has then finished it.
            if reading.finish is not None:
                reading.value = reading.finish([arrays[id(result)] for result in reading.on_device])
                reading.on_device, reading.finish = [], None
