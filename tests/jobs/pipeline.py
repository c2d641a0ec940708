"""The GPT under torch.distributed.pipelining, with its embedding tied across the first and last stage."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.jobs.gpt import squared_norm
from tests.jobs.model import GPT, LAYERS, adamw, batch, cross_entropy, seed_everything, state_of

MICRO_BATCHES = 2


def _stage_module(index, count, tied, renumber):
    model = GPT(tied=tied)
    own = [(name, block) for name, block in model.layers.items() if int(name) * count // LAYERS == index]
    model.layers = nn.ModuleDict(
        {str(at) if renumber else name: block for at, (name, block) in enumerate(own)}
    )
    if index > 0:
        model.embed = None
    if index < count - 1:
        model.norm = model.head = None
    return model


def _divide_once_more(stage, ranks):
    scale = stage.scale_grads

    def scale_grads(factor):
        scale(factor)
        for parameter in stage.submod.parameters():
            parameter.grad.div_(ranks)

    stage.scale_grads = scale_grads


def train(
    schedule="Schedule1F1B", stages_per_rank=1, tied=False, renumber=False, clip=True, divides_twice=False
):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    rank, group, count = mesh["pp"].get_local_rank(), mesh["pp"].get_group(), 2 * stages_per_rank
    modules = {index: _stage_module(index, count, tied, renumber) for index in range(rank, count, 2)}
    if mesh["dp"].size() > 1:
        for module in modules.values():
            fully_shard(module, mesh=mesh["dp"])
    stages = [
        pipelining.PipelineStage(module, index, count, torch.device("cpu"), group=group)
        for index, module in modules.items()
    ]
    for stage in stages if divides_twice else ():
        _divide_once_more(stage, mesh["dp"].size())
    runner = getattr(pipelining, schedule)(
        stages if stages_per_rank > 1 else stages[0], MICRO_BATCHES, cross_entropy
    )
    parameters = [parameter for module in modules.values() for parameter in module.parameters()]
    optimizer = adamw(parameters)
    shared = modules[0].embed.weight if rank == 0 else modules[count - 1].head.weight
    seed_everything()
    for step in range(1, 5):
        optimizer.zero_grad()
        inputs, targets = batch(step, mesh["dp"].get_local_rank(), mesh["dp"].size())
        runner.step(inputs) if rank == 0 else runner.step(target=targets)
        if tied:
            dist.all_reduce(getattr(shared.grad, "_local_tensor", shared.grad), group=group)
        if clip:
            squares = squared_norm([p.grad for p in parameters if not (tied and rank == 1 and p is shared)])
            dist.all_reduce(squares, group=group)
            for parameter in parameters:
                parameter.grad.mul_(min(1 / (float(squares) ** 0.5 + 1e-6), 1))
        optimizer.step()
    return {"state": state_of(parameters)}
