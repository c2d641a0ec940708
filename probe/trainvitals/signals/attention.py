"""The `attention` signal. A torch function mode sees the calls of a softmax or a fused attention.

The mode exists only while an attention module runs on a periodic step. A vector is the largest and the
smallest of the queries' top logits, the sum of their entropies, and then three numbers of queries: those
in that sum, those read (which takes in padding), and all.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.passes import Call
from trainvitals.kernels.counting import entropies_of
from trainvitals.kernels.pieces import at_least_single, spread_rows
from trainvitals.kernels.reading import Array, fetched
from trainvitals.kernels.summarise import real_values
from trainvitals.layouts import dtensor
from trainvitals.signals.collector import Collector
from trainvitals.structure.sites import Site

SIGNAL = "attention"
_MAX_LOGITS = 1 << 20
_MAX_KEY_ELEMENTS = 1 << 22
# Masks that are not -inf add -10,000 or less.
_MASKED = -9000.0
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_COMPILED = "`attention` is off in a process that uses torch.compile, where watching would make it recompile."
_UNSEEN = "`attention` saw neither a softmax nor scaled_dot_product_attention in {}."


class _Watch(TorchFunctionMode):
    def __init__(self, read: Callable[..., object]) -> None:
        self._read = read
        self.has_seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.multi_head_attention_forward and private.redispatch is not None:
            with self:
                return private.redispatch(function, types, args, kwargs)
        result = function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            self.has_seen |= bool(self._read(_fused_logits, args, kwargs))
        elif function in _SOFTMAXES:
            self.has_seen |= bool(self._read(_softmax_logits, args, kwargs))
        return result


class Attention(Collector):
    signals = (SIGNAL,)

    def arrange(self, sites: Sequence[Site]) -> None:
        for site in sites:
            if site.attends:
                site.watch(self._entered, _left)

    @guarded(SIGNAL)
    def _entered(self, call: Call) -> None:
        if private.uses_compiler():
            notices.note(_COMPILED)
        # In eval mode, any function mode turns off MultiheadAttention's fast path, which changes its bits.
        elif call.training:
            watch: Any = _Watch(partial(self._read, call))
            call.visit.kept[SIGNAL, call.site] = watch.__enter__()

    @guarded(SIGNAL)
    def _read(
        self, call: Call, sample: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        with private.no_autocast():
            queries, parts = sample(*args, **kwargs)
            facts = [_facts(logits) for logits in parts]
        if facts:
            reading = fetched(facts).joined([], partial(_pooled, queries))
            vectors = Vectors([self.entry_of(SIGNAL, call.site, call.cycle)], reading)
            call.visit.measurements.append(Measurement.of(vectors))
        return bool(facts)


def _left(call: Call) -> None:
    """Not guarded: the mode must go even if the signal has failed meanwhile."""
    if (watch := call.visit.kept.pop((SIGNAL, call.site), None)) is not None:
        watch.__exit__(None, None, None)
        if not watch.has_seen and call.output is not None:
            notices.note(_UNSEEN.format(call.site.class_name))


private.never_compile(_left, or_callees=True)


def _softmax_logits(
    input: Tensor, dim: int | None = None, *_args: Any, **_kwargs: Any
) -> tuple[int, list[Tensor]]:
    logits = real_values(input)
    if logits is None or logits.dim() < 3 or dim not in (-1, logits.dim() - 1) or not logits.numel():
        return 0, []
    heads = logits.flatten(0, -4) if logits.dim() > 3 else logits[None]
    sequences, rows = _sample_sizes(*heads.shape)
    sample = spread_rows(spread_rows(heads, sequences).movedim(2, 0), rows)
    return logits.shape[:-1].numel(), [at_least_single(sample)]


def _fused_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[int, Iterator[Tensor]]:
    queries, keys = real_values(query), real_values(key)
    mask = None if attn_mask is None else dtensor.local(attn_mask)
    # A mask such as CausalBias is an object without elements.
    is_plain = mask is None or (type(mask) is type(queries) and mask.dim() <= 4 >= query.dim())
    if queries is None or keys is None or not (queries.numel() and keys.numel() and is_plain):
        return 0, iter(())
    if keys.shape[-2] != key.shape[-2]:  # context parallelism
        return 0, iter(())
    queries, keys = (
        it.flatten(0, -4) if it.dim() > 3 else it[(None,) * (4 - it.dim())] for it in (queries, keys)
    )
    if mask is not None:
        mask = mask.detach().expand(*queries.shape[:3], keys.shape[2])
    factor = queries.shape[-1] ** -0.5 if scale is None else scale
    return queries.shape[:-1].numel(), _products(queries, keys, mask, is_causal, factor)


def _products(
    queries: Tensor, keys: Tensor, mask: Tensor | None, is_causal: bool, factor: float
) -> Iterator[Tensor]:
    """Logits of a sample of sequences and queries, a few heads at a time. All have four dimensions."""
    batch, heads, length, _ = queries.shape
    sequences, rows = _sample_sizes(batch, heads, length, keys.shape[2])

    def sampled(tensor: Tensor) -> Tensor:
        picked = spread_rows(spread_rows(tensor, sequences).movedim(2, 0), rows).movedim(0, 2)
        return torch.unflatten(picked, 1, (keys.shape[1], -1))

    positions = torch.arange(max(length, keys.shape[2]), device=keys.device)
    is_future = positions[: keys.shape[2]] > spread_rows(positions[:length], rows)[:, None]
    keys = spread_rows(keys.expand(batch, -1, -1, -1), sequences)
    queries, mask = sampled(queries), None if mask is None else sampled(mask)
    at_once = max(_MAX_KEY_ELEMENTS // keys[:, 0].numel(), 1)
    for first in range(0, keys.shape[1], at_once):
        some = slice(first, first + at_once)
        grouped = at_least_single(queries[:, some])
        logits = (grouped.flatten(2, 3) @ at_least_single(keys[:, some]).mT).mul_(factor)
        logits = logits.unflatten(2, grouped.shape[2:4])
        if mask is not None:
            is_flags = mask.dtype == torch.bool
            logits = (
                logits.masked_fill_(~mask[:, some], -math.inf) if is_flags else logits.add_(mask[:, some])
            )
        yield logits.masked_fill_(is_future, -math.inf) if is_causal else logits


def _sample_sizes(batch: int, heads: int, queries: int, keys: int) -> tuple[int, int]:
    """How many sequences to read, and how many queries of each. Every head is read."""
    rows = min(max(_MAX_LOGITS // (heads * keys), 1), queries)
    # With few queries, it is the keys that take the memory.
    return min(max(_MAX_LOGITS // (heads * max(rows, 16) * keys), 1), batch), rows


def _facts(logits: Tensor) -> Tensor:
    tops = logits.amax(-1)
    is_padding = tops < _MASKED
    entropies = entropies_of(logits.softmax(-1)).masked_fill_(is_padding, 0)
    extremes = [tops.amax(), tops.masked_fill(is_padding, math.inf).amin()]
    return torch.stack(
        [*extremes, entropies.sum(), (~is_padding).sum().to(tops.dtype), tops.new_full((), tops.numel())]
    )


def _pooled(queries: int, facts: Array) -> Array:
    highs, lows, entropies, counted, read = facts.reshape(-1, 5).T
    return np.array([highs.max(), lows.min(), entropies.sum(), counted.sum(), read.sum(), queries])
