"""Finds tensors inside a module's inputs and outputs, and the graph behind them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_MAX_DEPTH = 4
_MAX_ITEMS = 256
_TOKEN_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint32, torch.uint8)


def tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth < _MAX_DEPTH:
        items: Any = ()
        if isinstance(value, tuple | list):
            items = value
        elif isinstance(value, Mapping):
            items = value.values()
        elif dataclasses.is_dataclass(value):
            items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        for item in itertools.islice(items, _MAX_ITEMS):
            yield from tensors_in(item, depth + 1)


def nodes_behind(roots: object, ends: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Of the autograd graph, each once. What lies only behind a node that `ends` is left out."""
    pending, seen = [tensor.grad_fn for tensor in tensors_in(roots)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += () if ends(node) else (following for following, _ in node.next_functions)


def first_float(output: object, at_least: int = 0) -> Tensor | None:
    """The first floating-point tensor with `at_least` dimensions."""
    for tensor in (output,) if isinstance(output, Tensor) else tensors_in(output):
        if tensor.is_floating_point() and tensor.dim() >= at_least:
            return tensor
    return None


def float_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """Plain arguments first: what is nested is mostly a cache, or the tables of a position encoding."""
    values = (*args, *kwargs.values())
    yield from (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
    nested = (tensor for value in values if not isinstance(value, Tensor) for tensor in tensors_in(value, 1))
    yield from (tensor for tensor in nested if tensor.is_floating_point())


def token_count(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    """Elements of the first integer input. Keywords have no reliable order, so `input_ids` goes first."""
    named = [batch.get("input_ids") for batch in (kwargs, *args[:1]) if isinstance(batch, Mapping)]
    integers = (tensor for tensor in tensors_in((*named, *args, kwargs)) if tensor.dtype in _TOKEN_TYPES)
    return next((tensor.numel() for tensor in integers), None)
