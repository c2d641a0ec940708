"""The modules whose calls the probe watches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from torch.nn import Module

from trainvitals import private
from trainvitals.layouts import dtensor
from trainvitals.layouts.survey import Survey
from trainvitals.protocol.frames import NO_STAGE
from trainvitals.structure.blocks import find_blocks
from trainvitals.structure.tree import Node


class Role(Enum):
    ROOT = auto()
    BLOCK = auto()
    PART = auto()
    TAP = auto()
    # Watched only because a script may call it without calling the root.
    OTHER = auto()


@dataclass(slots=True, eq=False)
class Site:
    name: str
    role: Role
    layer: str = ""
    stage: int = NO_STAGE
    # False where a rank may see only some of each token's features.
    whole_tokens: bool = True
    # What its model's names start with.
    prefix: str = ""
    # A block with attention, rather than any other repeated module or a model's mere child.
    is_layer: bool = False
    # Manifest ids by signal and cycle.
    entries: dict[tuple[str, int], int] = field(default_factory=dict)


def mark_out(found: Survey, prefix: str, stage: int) -> Iterator[tuple[Module, Site]]:
    """Yields the model's sites, and gives each of its holdings its final name and its layer."""
    all_blocks = find_blocks(found.tree)
    blocks = {block.node: block.parts for block in all_blocks}
    attending = {block.node for block in all_blocks if block.attends}
    layers = {node.name for node in blocks}
    for holding in found.holdings:
        pieces = holding.name.split(".")
        owners = (".".join(pieces[:length]) for length in range(1, len(pieces)))
        layer = next(filter(layers.__contains__, owners), holding.name.rpartition(".")[0] or holding.name)
        holding.name, holding.layer = prefix + holding.name, prefix + layer

    def site(node: Node, role: Role, layer: Node) -> Site:
        own = private.own_parameters(node.module).values()
        splits = bool(found.tensor_parallel) and any(dtensor.share_of(tensor).shards > 1 for tensor in own)
        return Site(
            prefix + node.name, role, prefix + layer.name, stage, not splits, prefix, node in attending
        )

    for module in found.tree.layers:
        yield module, Site(f"{prefix}output", Role.ROOT, f"{prefix}output", stage, prefix=prefix)
    pending = list(found.tree.children)
    while pending:
        node = pending.pop()
        # The outermost wrapper stands outside any compiled or checkpointed region.
        yield node.layers[0], site(node, Role.BLOCK if node in blocks else Role.OTHER, node)
        if node in blocks:
            yield from ((part.layers[0], site(part, Role.PART, node)) for part in blocks[node])
        else:
            pending += node.children
