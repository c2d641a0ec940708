"""Scripts that use the public calls."""

import sys

import torch
import torch.distributed as dist

import trainvitals
from tests.jobs.loops import loss_at
from tests.jobs.model import GPT, adamw, batch, cross_entropy
from tests.support.expect import describe


def take_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_at(model, step).backward()
    optimizer.step()


def logging():
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(GPT())
    optimizer = adamw(model.parameters())
    for step in (1, 2, 3):
        loss = loss_at(model, step)
        for call in range(2):
            trainvitals.log(
                score=torch.tensor(10.0 * rank + call),
                tokens=[[100], [30, 70]][call],
                position_loss=[step, rank],
            )
        trainvitals.log(
            sample_ids=torch.tensor([2**40 + rank, step]), lr=7, ratio=float("inf"), junk=object()
        )
        # Rank 1's lengths never differ, and must not stand for the job.
        trainvitals.log(ragged=[1, 2])
        trainvitals.log(ragged=[3] if (step, rank) == (2, 0) else [3, 4])
        loss.backward()
        optimizer.step()
        if step == 2:
            trainvitals.log(loss=42.0)
        if step > 1 and rank == 0:
            with torch.no_grad():
                loss_at(model.module, 99)
            trainvitals.log(val_loss=step / 2)


def tapping():
    model = GPT()
    optimizer, seen = adamw(model.parameters()), []

    def tap_inside(_module, _inputs, output):
        trainvitals.tap("normed", output)
        seen.append(output.detach())

    model.norm.register_forward_hook(tap_inside)
    with torch.no_grad():
        model(batch(5)[0])
    inputs, targets = batch(1)
    logits = model(inputs)
    trainvitals.tap("=logits", logits)
    cross_entropy(logits, targets).backward()
    optimizer.step()
    return {
        (1, "activation", "normed"): describe(seen[1], by_token=True),
        (1, "activation", "=logits"): describe(logits, by_token=True),
    }


def numbering(numbers):
    model = GPT()
    optimizer = adamw(model.parameters())
    for number in numbers:
        if number is not None:
            trainvitals.set_step(number)
        trainvitals.log(given=number)
        take_step(model, optimizer, 1)


def _patchable():
    owners = (
        torch.nn.Module,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
        torch.autograd,
        torch.nn.utils,
        torch.nn.utils.clip_grad,
    )
    hooks = vars(sys.modules["torch.optim.optimizer"])
    return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners] + [
        len(hooks[name]) for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    ]


def attaching():
    """Without the variable: one step before attach, two with it, one after detach."""
    model = GPT()
    optimizer = adamw(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    trainvitals.log(ignored=1)
    trainvitals.set_step(50)
    take_step(model, optimizer, 1)
    before = _patchable()
    trainvitals.attach(model, optimizer)
    trainvitals.attach(model, optimizer)
    patched = _patchable() != before
    for step in (2, 3):
        schedule.step()
        take_step(model, optimizer, step)
    pending = loss_at(model, 4)
    trainvitals.detach()
    trainvitals.detach()
    pending.backward()
    optimizer.step()
    return {"patched": patched, "restored": _patchable() == before}
