"""The modules whose calls the probe can watch, and what each of them is."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from torch.nn import Module

from trainvitals import private
from trainvitals.layouts import dtensor
from trainvitals.layouts.survey import Survey
from trainvitals.protocol.frames import NO_STAGE, Position
from trainvitals.structure import blocks
from trainvitals.structure.mixtures import Mixture, find_mixtures
from trainvitals.structure.tree import Node

Watcher: TypeAlias = Callable[[Any], object]


class Role(Enum):
    ROOT = auto()
    BLOCK = auto()
    PART = auto()
    TAP = auto()
    # Outside every block. Always watched, because a script may call it without calling the root.
    OTHER = auto()
    # Any other module within a block.
    INNER = auto()


class Watchers(NamedTuple):
    """Each is given the Call. Those `after` run even if it raised, and then find no output."""

    before: list[Watcher]
    after: list[Watcher]


@dataclass(slots=True, eq=False)
class Site:
    name: str
    role: Role
    layer: str = ""
    stage: int = NO_STAGE
    position: Position = field(default_factory=Position)
    # What its model's names start with.
    prefix: str = ""
    class_name: str = ""
    # False where a rank may see only some of each token's features.
    whole_tokens: bool = True
    # A block with attention, rather than any other repeated module or a model's mere child.
    is_layer: bool = False
    # Of a block: its children that hold a matrix, those of them that are parts, and its norms.
    members: list["Site"] = field(default_factory=list)
    parts: list["Site"] = field(default_factory=list)
    norms: list["Site"] = field(default_factory=list)
    mixture: "Mixture[Site] | None" = None
    # On other steps, and on those that take the periodic signals.
    watchers: list[Watchers | None] = field(default_factory=lambda: [None, None])
    # Manifest ids by signal and cycle.
    entries: dict[tuple[str, int], int] = field(default_factory=dict)

    @property
    def attends(self) -> bool:
        return self.role is Role.PART and self.position.part.startswith("attn")

    def watch(
        self, before: Watcher | None = None, after: Watcher | None = None, always: bool = False
    ) -> None:
        for periodic in (False, True) if always else (True,):
            watchers = self.watchers[periodic] = self.watchers[periodic] or Watchers([], [])
            watchers.before.extend(filter(None, [before]))
            watchers.after.extend(filter(None, [after]))


def mark_out(found: Survey, prefix: str, stage: int) -> Iterator[tuple[Module, Site]]:
    """Yields the model's sites, and gives each of its holdings its final name and its place."""
    sites: dict[Node, Site] = {}
    for node in found.tree.walk():
        own = private.own_parameters(node.module).values()
        splits = bool(found.tensor_parallel) and any(dtensor.share_of(tensor).shards > 1 for tensor in own)
        name, class_name = prefix + node.name, type(node.module).__name__
        sites[node] = Site(name, Role.OTHER, name, stage, Position(), prefix, class_name, not splits)
    for node, mixture in find_mixtures(found.tree):
        sites[node].mixture = mixture.mapped(sites.__getitem__)
    depths: Counter[str] = Counter()
    for block in blocks.find_blocks(found.tree):
        stack = block.stack and prefix + block.stack
        _mark_block(block, Position(stack, depths[stack]), sites)
        depths[stack] += 1
    _place_holdings(found, {node.name: (node, site) for node, site in sites.items()}, prefix)

    whole = sites.pop(found.tree)
    for module in found.tree.layers:
        root = Site(f"{prefix}output", Role.ROOT, f"{prefix}output", stage, prefix=prefix)
        root.class_name = type(module).__name__
        root.mixture = whole.mixture if module is found.tree.module else None
        yield module, root
    # The outermost wrapper stands outside any compiled or checkpointed region.
    yield from ((node.layers[0], site) for node, site in sites.items())


def _mark_block(block: blocks.Block, position: Position, sites: dict[Node, Site]) -> None:
    site = sites[block.node]
    for node in block.node.walk():
        sites[node].role, sites[node].layer, sites[node].position = Role.INNER, site.name, position
    site.role, site.is_layer = Role.BLOCK, block.attends
    site.members = [sites[node] for node in blocks.members(block.node)]
    site.norms = [sites[node] for node in blocks.norms(block.node)]
    site.parts = [sites[node] for node in block.parts]
    kinds: Counter[str] = Counter()
    for part in block.parts:
        routes = any(sites[node].mixture for node in (block.node, *part.walk())) or blocks.has_experts(part)
        kind = "attn" if blocks.is_attention(part) else "moe" if routes else "mlp"
        kinds[kind] += 1
        sites[part].role = Role.PART
        for node in (node for member in block.members_of(part) for node in member.walk()):
            sites[node].position = position._replace(part=f"{kind}{kinds[kind]}".removesuffix("1"))


def _place_holdings(found: Survey, by_name: dict[str, tuple[Node, Site]], prefix: str) -> None:
    for holding in found.holdings:
        owner, _, attribute = holding.name.rpartition(".")
        # Under expert parallelism, an expert may be numbered as in the whole job and not as in its list.
        nearest = owner
        while nearest not in by_name:
            nearest = nearest.rpartition(".")[0]
        node, site = by_name[nearest]
        shapes = node.shapes if nearest == owner else node.all_shapes
        holding.name = prefix + holding.name
        holding.layer, holding.position = site.layer if owner else holding.name, site.position
        is_affine = "weight" in attribute or "bias" in attribute
        holding.is_ordinary = is_affine and (blocks.is_norm(node) or any(len(it) > 1 for it in shapes))
