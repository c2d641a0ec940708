"""A model as its author wrote it, seen through the wrappers that training put around its modules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch.nn import Module

from trainvitals import private

# Under which name DDP, DataParallel, DeepSpeed, Megatron, torch.compile, FSDP, activation
# checkpointing and Lightning Fabric keep the module that they wrap.
_ALWAYS_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
_WRAPPED_AT_ROOT = "module"
# PEFT's two wrappers use names that are common in plain models, so they are known by a base class.
_WRAPPED_BY_CLASS = {"PeftModel": "base_model", "BaseTuner": "model", "DistributedDataParallel": "module"}


@dataclass(eq=False)
class Node:
    name: str
    # From the outermost wrapper to the plain module.
    layers: list[Module]
    children: list["Node"] = field(default_factory=list)
    # The full shapes of its own parameters, filled in by the layouts.
    shapes: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def module(self) -> Module:
        return self.layers[-1]

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    def name_of(self, attribute: str) -> str:
        return f"{self.name}.{attribute}" if self.name else attribute

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def all_shapes(self) -> list[tuple[int, ...]]:
        """Adapters are left out: they say nothing about what a module is."""
        below = (child.all_shapes for child in self.children if not child.name.endswith(("lora_A", "lora_B")))
        return [shape for shapes in (self.shapes, *below) for shape in shapes]


def plain_tree(root: Module) -> Node:
    """A module that is registered twice appears once, under its first name."""
    return _node("", root, set())


def _node(name: str, outermost: Module, seen: set[int]) -> Node:
    layers = [outermost]
    while (inner := _wrapped(layers[-1], is_root=not name)) is not None:
        layers.append(inner)
    seen.update(map(id, layers))
    node = Node(name, layers)
    for attribute, child in private.children(node.module):
        if id(child) not in seen:
            node.children.append(_node(node.name_of(attribute), child, seen))
    return node


def _wrapped(module: Module, is_root: bool) -> Module | None:
    children = dict(private.children(module))
    for name in _ALWAYS_WRAPPED:
        if name in children:
            return children[name]
    # Deeper down, or beside other parameters, `module` may well be the author's own name.
    known = filter(None, (_WRAPPED_BY_CLASS.get(base.__name__) for base in type(module).__mro__))
    inner = children.pop(next(known, _WRAPPED_AT_ROOT if is_root else ""), None)
    if inner is None or private.own_parameters(module):
        return None
    return None if any(next(other.parameters(), None) is not None for other in children.values()) else inner
