"""A non-CUDA accelerator on the CPU wheel. It refuses what Ascend refuses, and counts host reads.

Work runs at once, but an asynchronous copy to the host lands only when the test lets the device
catch up, so reading it early gives NaN.
"""

import contextlib
import sys
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
_REFUSED = {aten.var_mean, aten.nansum, aten.aminmax, aten.histc, aten._linalg_svd}
_SYNCING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.item}

# Of operations that the probe asked for.
counts = Counter()
_queue = []


def _count(what):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("trainvitals/boundary.py"):
        frame = frame.f_back
    counts[what] += frame is not None


def catch_up():
    while _queue:
        _queue.pop(0)()


class Event:
    def __init__(self, enable_timing=False):
        self.reached_at = None

    def record(self, _stream):
        # The device's clock runs a thousand times too fast, so a time from the host's would show.
        moment = time.perf_counter() * 1000
        _queue.append(lambda: setattr(self, "reached_at", moment))

    def query(self):
        return self.reached_at is not None

    def elapsed_time(self, later):
        return (later.reached_at - self.reached_at) * 1000


class Backend(_DummyBackendModule):
    Event = Event
    capturing = False

    def current_stream(self, _device):
        return None

    def is_current_stream_capturing(self):
        return self.capturing

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


@contextlib.contextmanager
def capture():
    torch.standin.capturing = True
    yield
    torch.standin.capturing = False


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, *args, **(kwargs or {}))


def _run(operator, *args, **kwargs):
    if operator.overloadpacket in _REFUSED:
        raise NotImplementedError(f"this device has no {operator}")
    _count("operations")
    if operator.overloadpacket in _SYNCING:
        _count("host reads")
    wrappers = {id(leaf.host): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OnDevice)}
    args, options = tree_map(lambda leaf: leaf.host if isinstance(leaf, OnDevice) else leaf, (args, kwargs))
    options |= {"device": "cpu"} if options.get("device") else {}
    options.pop("pin_memory", None)
    result = operator(*args, **options)
    if operator is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
        return _to_host(result, kwargs.get("non_blocking"))
    if operator is aten.copy_.default and id(args[0]) not in wrappers:
        _count("host reads")
        return result

    def wrap(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_input = id(leaf) in wrappers and operator._schema.is_mutable
        return wrappers[id(leaf)] if is_input else OnDevice(leaf)

    return tree_map(wrap, result)


def _to_host(values, non_blocking):
    _count("asynchronous copies" if non_blocking else "host reads")
    if not non_blocking:
        return values
    landing = torch.full_like(values, torch.nan)
    _queue.append(lambda: landing.copy_(values))
    return landing


_library = None


def install():
    global _library
    _setup_privateuseone_for_python_backend(NAME, Backend())
    _library = torch.library.Library("aten", "IMPL")
    for operator in (aten.empty.memory_format, aten.empty_strided.default):
        _library.impl(
            operator, lambda *args, _it=operator, **kwargs: _run(_it, *args, **kwargs), "PrivateUse1"
        )
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    return torch.device(NAME, 0)
