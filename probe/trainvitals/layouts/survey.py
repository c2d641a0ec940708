"""Lists what this rank holds of a model, whichever wrappers spread it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from trainvitals import private
from trainvitals.layouts import dtensor, fsdp1, fsdp2
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import NO_STAGE
from trainvitals.structure.tree import Node, plain_tree

# DDP's and FSDP's, both false under no_sync.
_SYNC_FLAGS = ("require_backward_grad_sync", "_sync_gradients")


@dataclass
class Declared:
    """What attach() or a framework says about a model."""

    stage: int = NO_STAGE
    stage_count: int = 1
    # Global ranks, by a glob of parameter names.
    shards: Mapping[str, list[int]] = field(default_factory=dict)
    tensor_parallel: list[int] = field(default_factory=list)
    # For a framework whose optimizer is given other tensors than the model's parameters.
    refine: Callable[[Holding], Holding | None] | None = None


# A framework whose models show their own layout adds a function that declares it.
conventions: list[Callable[[Node, Declared], object]] = []


class Unreduced(NamedTuple):
    """Where backward accumulates this rank's own gradient of a parameter."""

    target: Callable[[], Tensor | None]
    span: tuple[int, int] | None = None


@dataclass
class Survey:
    tree: Node
    holdings: list[Holding] = field(default_factory=list)
    tensor_parallel: set[int] = field(default_factory=set)
    # Wrappers that have a no_sync.
    switches: list[Module] = field(default_factory=list)
    unreduced: dict[Holding, Unreduced] = field(default_factory=dict)


def survey(root: Module, declared: Declared) -> Survey:
    tree = plain_tree(root)
    for recognise in conventions:
        recognise(tree, declared)
    found = Survey(tree, tensor_parallel=set(declared.tensor_parallel))
    nodes = {id(layer): node for node in found.tree.walk() for layer in node.layers}
    layers = [layer for node in found.tree.walk() for layer in node.layers]
    found.switches = [layer for layer in layers if not vars(layer).keys().isdisjoint(_SYNC_FLAGS)]
    packed = [item for layer in layers for item in fsdp1.packed_by(layer)]
    managed = {(id(owner), name): item for layer in layers for owner, name, item in fsdp2.managed_by(layer)}
    flat_by_owner: dict[Node, list[fsdp1.Packed]] = {}
    for item in packed:
        flat_by_owner.setdefault(nodes[id(item.owner)], []).append(item)

    seen = {id(tensor) for item in packed for tensor in (item.tensor, item.flat)}
    for node in found.tree.walk():
        for item in flat_by_owner.get(node, []):
            _add_packed(found, node, item)
        for attribute, tensor in private.own_parameters(node.module).items():
            sharding = managed.get((id(node.module), attribute))
            tensor = sharding.sharded if sharding else tensor
            if not is_lazy(tensor):
                # DeepSpeed empties a partitioned parameter.
                node.shapes.append(tuple(getattr(tensor, "ds_shape", tensor.shape)))
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    _add_tensor(found, node, attribute, tensor, sharding)
    _apply(found, declared)
    return found


def synchronises(switch: Module) -> bool:
    return all(vars(switch).get(flag, True) for flag in _SYNC_FLAGS)


def _add_packed(found: Survey, node: Node, item: fsdp1.Packed) -> None:
    node.shapes.append(item.shape)
    holding = Holding(
        node.name_of(item.attribute), item.tensor, math.prod(item.shape), span=item.span, shape=item.shape
    )
    holding.shard, holding.shards, holding.reduced = item.shard, item.shards, True
    found.holdings.append(holding)
    found.unreduced[holding] = Unreduced(lambda: item.flat, item.unsharded_span)


def _add_tensor(
    found: Survey, node: Node, attribute: str, tensor: Tensor, fsdp: fsdp2.Managed | None
) -> None:
    share = dtensor.share_of(tensor)
    holding = Holding(node.name_of(attribute), tensor, math.prod(node.shapes[-1]), shape=node.shapes[-1])
    holding.shard, holding.shards = share.shard, share.shards
    holding.reduced, holding.in_order = fsdp is not None, dtensor.in_order(tensor)
    found.holdings.append(holding)
    found.unreduced[holding] = Unreduced(fsdp.gathered if fsdp else lambda: tensor)
    found.tensor_parallel |= dtensor.tensor_parallel_ranks(tensor, fsdp.data_dimensions if fsdp else 0)


def _apply(found: Survey, declared: Declared) -> None:
    rank, world_size = rank_and_world_size()
    alone = max(len(found.tensor_parallel), 1) * declared.stage_count >= world_size
    wrappers = (switch for switch in found.switches if isinstance(switch, DistributedDataParallel))
    averaged = {id(tensor) for wrapper in wrappers for tensor in _averaged_by(wrapper)}
    for holding in found.holdings:
        holding.stage = declared.stage
        # DDP around tensor parallelism averages the local tensors, under other identities.
        in_ddp = id(holding.tensor) in averaged or (bool(averaged) and dtensor.is_dtensor(holding.tensor))
        holding.reduced |= in_ddp or (alone and not declared.tensor_parallel) or world_size == 1
        for glob, ranks in declared.shards.items():
            if fnmatchcase(holding.name, glob):
                holding.split(ranks.index(rank), len(ranks))
                holding.enlarge(len(ranks), None)
                break
    if declared.refine is not None:
        refined = [(own, new) for own in found.holdings if (new := declared.refine(own))]
        for own, new in refined:
            new.model = None if new.tensor is own.tensor else own
        found.holdings = [new for _, new in refined]


def _averaged_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    named = wrapper.module.named_parameters()
    return [tensor for name, tensor in named if name not in wrapper.parameters_to_ignore]
