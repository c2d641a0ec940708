"""Finds mixtures of experts: a router beside the experts that it chooses from."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import nn

from trainvitals.structure.tree import Node

_T = TypeVar("_T")
_U = TypeVar("_U")

_ROUTER = re.compile(r"gate|gating|rout")


@dataclass(frozen=True)
class Mixture(Generic[_T]):
    size: int
    router: _T
    # The linear layer that gives the logits, if it is a module of its own or the router itself.
    scorer: _T | None
    # One module that runs all the experts, or else a module for each.
    together: _T | None
    apart: list[_T]

    def mapped(self, convert: Callable[[_T], _U]) -> "Mixture[_U]":
        scorer, together = (None if item is None else convert(item) for item in (self.scorer, self.together))
        return Mixture(self.size, convert(self.router), scorer, together, list(map(convert, self.apart)))


def find_mixtures(root: Node) -> Iterator[tuple[Node, Mixture[Node]]]:
    for node in root.walk():
        if mixture := _mixture(node):
            yield node, mixture


def _mixture(node: Node) -> Mixture[Node] | None:
    holders = [child for child in node.children if "expert" in child.attribute and _holds_many(child)]
    holders = holders or [child for child in node.children if type(child.module).__name__.endswith("Experts")]
    stacked = {shape[0] for owner in (*holders, node) for shape in owner.shapes if len(shape) == 3}
    if not (holders or stacked):
        return None
    holder = holders[0] if holders else None
    is_list = holder is not None and isinstance(holder.module, nn.ModuleList | nn.ModuleDict)
    counts = {len(holder.children)} if holder is not None and is_list else stacked
    for router in (child for child in node.children if _ROUTER.search(child.attribute.lower())):
        shapes = [shape for shape in router.all_shapes if len(shape) == 2]
        if router in holders or not shapes:
            continue
        # Under expert parallelism a rank may hold only some of the experts that its router scores.
        size = next((side for side in shapes[-1] if side in counts), shapes[-1][0] if holder else 0)
        if size > 1:
            linear = (it for it in router.walk() if type(it.module) is nn.Linear and it.shapes[0][0] == size)
            apart = holder.children if holder is not None and is_list and size in counts else []
            return Mixture(size, router, next(linear, None), None if is_list else holder, apart)
    return None


def _holds_many(node: Node) -> bool:
    """As opposed to a shared expert, or the gate of one."""
    return "shared" not in node.attribute and not _ROUTER.search(node.attribute) and bool(node.all_shapes)
