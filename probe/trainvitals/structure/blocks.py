"""Finds a model's blocks, and their attention and feed-forward parts, by structure alone."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from trainvitals.structure.tree import Node

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_HEAD_ATTRIBUTE = re.compile(r"(^|_)heads?($|_)")


class Block(NamedTuple):
    node: Node
    parts: list[Node]
    # Empty for the mere children of a model without blocks.
    stack: str = ""

    @property
    def attends(self) -> bool:
        return any(map(is_attention, self.parts))

    def members_of(self, part: Node) -> list[Node]:
        """A feed-forward written as bare layers is all of them, although only the last one is its part."""
        if _matrix_count(part) > 1:
            return [part]
        return [member for member in members(self.node) if member is part or member not in self.parts]


def find_blocks(root: Node) -> list[Block]:
    """A model without blocks gives its children instead."""
    blocks = list(_blocks_under(root, set(_layers_under(root))))
    if blocks:
        return [Block(node, _parts(node), _stack(parent, node)) for parent, node in blocks]
    return [Block(child, []) for child in _callable_children(root)]


def members(node: Node) -> list[Node]:
    return [child for child in _callable_children(node) if _matrix_count(child)]


def norms(block: Node) -> list[Node]:
    return [child for child in _callable_children(block) if is_norm(child) and not _matrix_count(child)]


def is_norm(node: Node) -> bool:
    return any("norm" in base.__name__.lower() for base in type(node.module).__mro__)


def has_experts(part: Node) -> bool:
    return any("expert" in node.attribute for node in part.walk())


def _stack(parent: Node, block: Node) -> str:
    """Blocks that are not in a list, such as `block1` and `block2`, are a stack if they share a stem."""
    if isinstance(parent.module, _CONTAINERS) and (parent.name or block.attribute.isdecimal()):
        return parent.name or "layers"
    return block.name.rstrip("0123456789_.") or "layers"


def _blocks_under(parent: Node, layers: set[Node]) -> Iterator[tuple[Node, Node]]:
    composites = [child for child in parent.children if _is_composite(child)]
    repeats = Counter(type(child.module) for child in composites)
    for child in composites:
        stacked = _is_stacked(parent, child, repeats[type(child.module)])
        if child in layers or (stacked and not _holds_stack(child, layers)):
            yield parent, child
        else:
            yield from _blocks_under(child, layers)


def _layers_under(parent: Node) -> Iterator[Node]:
    """The innermost modules that have both parts, wherever they are kept."""
    for child in filter(_is_composite, parent.children):
        yield from list(_layers_under(child)) or filter(_has_both_parts, [child])


def _is_composite(node: Node) -> bool:
    return any(child.all_shapes for child in node.children)


def _is_stacked(parent: Node, child: Node, repeats: int) -> bool:
    """A Sequential also chains unlike things, such as a stem, a trunk and a head."""
    if isinstance(child.module, nn.ModuleList | nn.ModuleDict):
        return False
    if isinstance(parent.module, nn.Sequential):
        return repeats > 1
    return isinstance(parent.module, nn.ModuleList | nn.ModuleDict)


def _holds_stack(node: Node, layers: set[Node]) -> bool:
    """True for a stage of several blocks, false for a block that keeps its experts in a list."""
    for inner in (node, *node.children):
        kinds = Counter(type(child.module) for child in inner.children if _matrix_count(child) > 1)
        is_experts = "expert" in inner.attribute
        if isinstance(inner.module, _CONTAINERS) and max(kinds.values(), default=0) > 1 and not is_experts:
            return True
    return not layers.isdisjoint(node.walk())


def _has_both_parts(node: Node) -> bool:
    if isinstance(node.module, nn.ModuleList | nn.ModuleDict):
        return False
    attention, rest = _attention_and_rest(node)
    expands = sum(_matrix_count(member) for member in rest) > 1
    has_table = any(isinstance(member.module, nn.Embedding) for member in rest)
    return 0 < len(attention) <= 2 and expands and not has_table


def _parts(block: Node) -> list[Node]:
    attention, rest = _attention_and_rest(block)
    whole = [member for member in rest if _matrix_count(member) > 1]
    # A feed-forward written as bare layers beside the attention ends in its last one.
    feed_forward = whole or (rest[-1:] if attention else [])
    return [member for member in members(block) if member in attention or member in feed_forward]


def _attention_and_rest(node: Node) -> tuple[list[Node], list[Node]]:
    attention = list(filter(is_attention, members(node)))
    return attention, [member for member in members(node) if member not in attention]


def _callable_children(node: Node) -> list[Node]:
    children = []
    for child in node.children:
        is_list = isinstance(child.module, nn.ModuleList | nn.ModuleDict)
        children += _callable_children(child) if is_list else [child]
    return children


def _matrix_count(node: Node) -> int:
    return sum(len(shape) > 1 for shape in node.all_shapes)


def is_attention(node: Node) -> bool:
    """It counts heads, or projects to three times its width and back, or has four square matrices."""
    if _matrix_count(node) < 2 or any(_is_composite(inner) and _is_stack(inner) for inner in node.walk()):
        return False
    for inner in node.walk():
        if any(
            _HEAD_ATTRIBUTE.search(key) and type(value) is int for key, value in vars(inner.module).items()
        ):
            return True
    sides = sorted(sorted(shape) for shape in node.all_shapes if len(shape) == 2)
    width = sides[0][0] if sides else 0
    return sides in ([[width, width], [width, 3 * width]], [[width, width]] * 4)


def _is_stack(node: Node) -> bool:
    return isinstance(node.module, _CONTAINERS) and sum(map(_is_composite, node.children)) > 1
