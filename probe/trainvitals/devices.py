"""What differs between devices. CUDA and Ascend share one path, through torch's device modules."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_capture_checks: dict[str, Callable[[], bool]] = {}


def meet(device: torch.device) -> None:
    """Called for each device that holds parameters or a loss, so that no other device is ever initialised."""
    check = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    if check is not None:
        _capture_checks[device.type] = check


def capturing() -> bool:
    return bool(_capture_checks) and any(check() for check in _capture_checks.values())


def batch_elements(device: torch.device) -> int:
    """How much the portable kernel takes at once: what fits a CPU's cache, or what few launches need."""
    return 1 << 18 if device.type == "cpu" else 1 << 22


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def tally(indices: Tensor, size: int) -> Tensor:
    """How often each of range(size) occurs in a flat int64 tensor. On a device, bincount would sync."""
    if indices.is_cpu:
        return torch.bincount(indices, minlength=size)
    return indices.new_zeros(size).scatter_add_(0, indices, torch.ones_like(indices))


class Marker:
    """A point in a device's queue of work. The host's clock would measure only the enqueueing."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self._device, self._stream = device, stream
        self._clock = time.perf_counter()
        self._event: Any = None
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._event = module.Event(enable_timing=True)
            if stream is None and hasattr(module, "current_stream"):
                self._stream = module.current_stream(device)
            self._event.record(self._stream)

    def later(self) -> "Marker":
        """On the same stream: a side stream's waits do not hold up this one."""
        return Marker(self._device, self._stream)

    def reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def seconds_since(self, earlier: "Marker") -> float:
        """Only once both are reached."""
        if self._event is None or earlier._device != self._device:
            return self._clock - earlier._clock
        return float(earlier._event.elapsed_time(self._event)) / 1000
