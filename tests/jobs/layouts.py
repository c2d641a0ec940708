"""Ways of spreading the GPT over ranks, written as their users write them."""

import contextlib
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

from tests.jobs.model import GPT, Block, Experts, adamw


@dataclass
class Layout:
    model: nn.Module
    data_index: int = 0
    data_ranks: int = 1
    no_sync: object = contextlib.nullcontext
    # Runs after the step's last backward.
    reduce: object = lambda: None
    make_optimizer: object = adamw
    library_clip: object = None
    # Parameters of which each rank has a different part, unknown to torch.
    split: list = field(default_factory=list)


def _data_parallel(model, **options):
    return Layout(model, dist.get_rank(), dist.get_world_size(), **options)


def single(model):
    return Layout(model)


def ddp(model, **options):
    model = DistributedDataParallel(model, **options)
    return _data_parallel(model, no_sync=model.no_sync)


def zero_optimizer(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layout = ddp(model)
    layout.make_optimizer = partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=1e-2, eps=1e-2
    )
    return layout


def by_hand(model, flat=False):
    def each():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.data)
            parameter.grad.data /= dist.get_world_size()

    def at_once():
        gradients = [parameter.grad for parameter in model.parameters()]
        buffer = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
        dist.all_reduce(buffer, async_op=True).wait()
        for gradient, piece in zip(
            gradients, buffer.split([item.numel() for item in gradients]), strict=True
        ):
            gradient.copy_(piece.view_as(gradient))

    return _data_parallel(model, reduce=at_once if flat else each)


def fsdp1(model, use_orig_params=False, hybrid=False):
    options = (
        {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": _square("replicate", "shard")}
        if hybrid
        else {}
    )
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
        **options,
    )
    return _data_parallel(model, no_sync=model.no_sync, library_clip=model.clip_grad_norm_)


def _shard(model, mesh, **options):
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh, **options)

    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return no_sync


def _line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _square(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def fsdp2(model):
    return _data_parallel(model, no_sync=_shard(model, _line()))


def fsdp2_from_meta(source):
    with torch.device("meta"):
        model = GPT()
    layout = fsdp2(model)
    model.to_empty(device="cpu")
    sharded = {
        name: distribute_tensor(value, _line(), [Shard(0)]) for name, value in source.state_dict().items()
    }
    model.load_state_dict(sharded)
    return layout


def hsdp(model):
    return _data_parallel(model, no_sync=_shard(model, _square("replicate", "shard")))


def replicated_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("dp_replicate", "dp_shard"))
    return _data_parallel(model, no_sync=_shard(model, mesh))


def tensor_parallel(model, sequence=False, mesh=None):
    mesh = mesh or _line()
    rowwise = partial(parallel.RowwiseParallel, output_layouts=Shard(1) if sequence else Replicate())
    plan = {name: parallel.ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")}
    plan |= {"attn.out": rowwise(), "mlp.down": rowwise()}
    if sequence:
        gather = partial(
            parallel.PrepareModuleInput, input_layouts=Shard(1), desired_input_layouts=Replicate()
        )
        plan |= {"norm1": parallel.SequenceParallel(), "norm2": parallel.SequenceParallel()}
        plan |= {"attn": gather(), "mlp": gather()}
        scatter = parallel.PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
        ends = {"embed": scatter, "norm": parallel.SequenceParallel(), "head": gather(use_local_output=True)}
        parallel.parallelize_module(model, mesh, ends)
    for block in model.layers.values():
        parallel.parallelize_module(block, mesh, plan)
    return Layout(model)


def fsdp2_and_tensor_parallel(model, sequence=False):
    mesh = _square("dp", "tp")
    tensor_parallel(model, sequence, mesh["tp"])
    return Layout(model, mesh["dp"].get_local_rank(), 2, _shard(model, mesh["dp"]))


class _SpreadExperts(Experts):
    def forward(self, hidden):
        from torch.distributed.nn import functional as differentiable

        weights = [getattr(weight, "to_local", lambda it=weight: it)() for weight in (self.up, self.down)]
        everyone = torch.cat(
            [differentiable.all_reduce(hidden * (rank == dist.get_rank())) for rank in range(2)]
        )
        return differentiable.all_reduce(self.mix(everyone, *weights)).chunk(2)[dist.get_rank()]


def expert_parallel(model, plain=False, declare=False):
    """Each of two ranks has half the experts, and its own samples."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    experts = []
    for block in model.layers.values():
        block.mlp.__class__ = _SpreadExperts
        for name, weight in list(block.mlp.named_parameters()):
            half = weight.detach().chunk(2)[dist.get_rank()].clone()
            experts.append(nn.Parameter(half if plain else distribute_tensor(weight, mesh, [Shard(0)])))
            setattr(block.mlp, name, experts[-1])
    if declare:
        import trainvitals

        trainvitals.attach(model, shards={"*.mlp.*": dist.group.WORLD})

    def reduce():
        for parameter in model.parameters():
            if not any(parameter is expert for expert in experts):
                dist.all_reduce(parameter.grad)
            parameter.grad /= 2

    return _data_parallel(model, reduce=reduce, split=experts if plain else [])
