"""Runs an operator again on the CPU in float64, and measures how far its real results lie from those."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from trainvitals.protocol.proofs import Deviation
from trainvitals.protocol.spelling import dtype_name
from trainvitals.protocol.summary import Floats

# Of an element's size plus the typical one's. They leave room for the rounding of long sums.
TOLERANCES = {
    torch.float64: 2.0**-40,
    torch.float32: 2.0**-16,
    torch.float16: 2.0**-8,
    torch.bfloat16: 2.0**-5,
}
_TF32 = 2.0**-8
# Times what rounding the inputs once more does to the result.
_CONDITIONING = 8


def widened(value: Any) -> Any:
    """An argument as it is before the operator can overwrite it."""
    if isinstance(value, Tensor):
        host = value.detach().to("cpu", copy=True)
        return host.double() if host.is_floating_point() else host
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


class Rerun:
    def __init__(self, operator: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._operator, self._arguments = operator, tree_map(widened, (args, kwargs))
        self._given = [it.dtype for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]

    def deviations(
        self, results: list[Any], written: Callable[[Any, Any, Any], list[Any]], block: str
    ) -> Iterator[Deviation]:
        """`written` picks an operator's results from its arguments and what it returned."""
        floats = [
            it for it in (*self._given, *(getattr(it, "dtype", None) for it in results)) if it in TOLERANCES
        ]
        coarsest = max(floats, key=TOLERANCES.__getitem__)
        exact, shaken = self._run(written, torch.clone), None
        for at, (result, reference) in enumerate(zip(results, exact, strict=True)):
            if not (isinstance(result, Tensor) and result.dtype in TOLERANCES and result.numel()):
                continue
            if not isinstance(reference, Tensor) or reference.shape != result.shape:
                continue
            tolerance = max(TOLERANCES[coarsest], _TF32 * self._may_use_tf32(result))
            actual, expected = (it.double().numpy() for it in (result.detach().cpu(), reference))
            errors, allowed = (
                _errors(actual, expected, result.dtype),
                _allowed(expected, result.dtype, tolerance),
            )
            if (errors > allowed).any():
                # A sum that cancels is only as exact as its terms.
                shaken = shaken or self._run(written, partial(_shaken, by=self._rounding(coarsest)))
                moved = _errors(shaken[at].double().numpy(), expected, torch.float64)
                allowed = allowed + _CONDITIONING * moved[np.isfinite(moved)].max(initial=0)
            names = list(map(dtype_name, self._given[:16]))
            yield _deviation(actual, expected, errors, allowed, names, dtype_name(result.dtype), block)

    def _run(
        self, written: Callable[[Any, Any, Any], list[Any]], copy: Callable[[Tensor], Tensor]
    ) -> list[Any]:
        args, kwargs = tree_map(lambda it: copy(it) if isinstance(it, Tensor) else it, self._arguments)
        return written(args, kwargs, self._operator(*args, **kwargs))

    def _rounding(self, coarsest: torch.dtype) -> float:
        """Of the inputs, or of a running sum, which outgrows its terms. Half types are summed in float32."""
        shapes = (it.shape for it in tree_leaves(self._arguments) if isinstance(it, Tensor))
        terms = max((length for shape in shapes for length in shape), default=1)
        of_the_sum = torch.finfo(torch.promote_types(coarsest, torch.float32)).eps * math.sqrt(terms)
        return max(torch.finfo(coarsest).eps, of_the_sum)

    def _may_use_tf32(self, result: Tensor) -> bool:
        name = str(self._operator)
        is_product = "mm" in name and torch.get_float32_matmul_precision() != "highest"
        return result.is_cuda and (is_product or "conv" in name)


def _shaken(tensor: Tensor, by: float) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    factors = 1 + by * np.random.default_rng(tensor.numel()).uniform(-1, 1, tuple(tensor.shape))
    return tensor * torch.from_numpy(np.asarray(factors))


@np.errstate(all="ignore")
def _errors(actual: Floats, expected: Floats, dtype: torch.dtype) -> Floats:
    """0 where both are the same infinity or NaN, or the true value is beyond the type."""
    overflows = np.isinf(actual) & (expected * np.sign(actual) >= torch.finfo(dtype).max)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected)) | overflows
    return np.where(is_same, 0, np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf))


def _allowed(expected: Floats, dtype: torch.dtype, tolerance: float) -> Floats:
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    # Not the root mean square, which one huge mask value would make.
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
    limits = torch.finfo(dtype)
    return tolerance * (sizes + typical) + limits.tiny * (limits.eps if dtype == torch.float16 else 1)  # type: ignore[no-any-return]


@np.errstate(all="ignore")
def _deviation(
    actual: Floats,
    expected: Floats,
    errors: Floats,
    allowed: Floats,
    given: list[str],
    dtype: str,
    block: str,
) -> Deviation:
    relative = np.where(
        errors > 0, np.nan_to_num(errors / np.abs(expected), nan=math.inf, posinf=math.inf), 0
    )
    excess = float((errors / allowed).max())
    largest = [
        (float(it.max()), list(map(int, np.unravel_index(it.argmax(), it.shape))))
        for it in (errors, relative)
    ]
    balance = float(((actual > expected).sum() - (actual < expected).sum()) / actual.size)
    return Deviation(
        excess <= 1, given, dtype, list(actual.shape), *largest[0], *largest[1], balance, excess, block
    )
