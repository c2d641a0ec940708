"""One training loop with a switch for each thing that people do in theirs."""

import contextlib
import copy
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.jobs import layouts
from tests.jobs.model import GPT, batch, cross_entropy, seed_everything, state_of

# What a careless hook would call too.
_SAVED = [getattr(torch.ops.aten, name) for name in ("mm", "addmm", "max", "sum", "amax", "amin", "stack")]


def use_checkpointing(model, kind):
    selective = [getattr(packet, overload) for packet in _SAVED for overload in packet.overloads()]
    selective = [operator for operator in selective if isinstance(operator, torch._ops.OpOverload)]
    if kind == "wrapper":
        for name, block in model.layers.items():
            model.layers[name] = checkpoint_wrapper(block)
    elif kind == "selective":
        contexts = partial(create_selective_checkpoint_contexts, selective)
        model.call_block = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    elif kind:
        model.call_block = partial(checkpoint, use_reentrant=kind == "reentrant")


def squared_norm(gradients, split=()):
    total = torch.zeros(())
    for gradient in gradients:
        squares = (gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).float().pow(2).sum()
        if any(gradient is parameter.grad for parameter in split):
            dist.all_reduce(squares)
        total += squares
    return total


def apply_clip(layout, kind):
    parameters = [parameter for parameter in layout.model.parameters() if parameter.grad is not None]
    gradients = [parameter.grad for parameter in parameters]
    if kind == "norm":
        norm = layout.library_clip(1.0) if layout.library_clip else clip_grad_norm_(parameters, 1.0)
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
    if kind == "value":
        clip_grad_value_(parameters, 0.02)
    elif kind == "value_by_hand":
        for gradient in gradients:
            gradient.data.clamp_(-0.02, 0.02)
    elif kind in ("norm_by_hand", "rarely_by_hand"):
        limit, norm = (
            1.0 if kind == "norm_by_hand" else 50.0,
            float(squared_norm(gradients, layout.split)) ** 0.5,
        )
        if norm > limit:
            for gradient in gradients:
                gradient.data.mul_(limit / (norm + 1e-6))
    return None


def evaluate(model, kind, step):
    model.eval()
    with torch.no_grad() if kind == "no_grad" else contextlib.nullcontext():
        logits = model(batch(100 + step)[0])
    if kind == "saliency":
        torch.autograd.grad(logits.sum(), model.embed.weight)
    model.train()


def train(
    layout="single",
    layout_options=None,
    micro_batches=(1, 1, 1, 1),
    no_sync=True,
    clip="norm",
    spike_at=None,
    checkpointing=None,
    evaluation=None,
    ema=False,
    scaler=None,
    closure=False,
    optimizer_options=None,
    **model_options,
):
    model = GPT(**model_options)
    use_checkpointing(model, checkpointing)
    spread = getattr(layouts, layout)(model, **(layout_options or {}))
    model = spread.model
    optimizer = spread.make_optimizer(model.parameters(), **(optimizer_options or {}))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    scaling = torch.amp.GradScaler("cpu", enabled=scaler is not None, growth_interval=2)
    seed_everything()
    norms, average = [], None

    def compute_gradients(step, parts):
        optimizer.zero_grad()
        for part in range(parts):
            inputs, targets = batch(step, spread.data_index * parts + part, spread.data_ranks * parts)
            with spread.no_sync() if no_sync and part < parts - 1 else contextlib.nullcontext():
                loss = cross_entropy(model(inputs), targets) * (1000 if step == spike_at else 1) / parts
                scaling.scale(loss).backward()
        spread.reduce()
        if scaler == "unscale":
            scaling.unscale_(optimizer)
        norms.append(apply_clip(spread, clip))

    for step, parts in enumerate(micro_batches, 1):
        if closure:
            optimizer.step(partial(compute_gradients, step, parts))
        else:
            compute_gradients(step, parts)
            scaling.step(optimizer)
            scaling.update()
        schedule.step()
        if evaluation:
            evaluate(model, evaluation, step)
        if ema:
            average = average or copy.deepcopy(model)
            average(batch(step)[0]).sum()
    return {"state": state_of(model.parameters()), "norms": norms}
