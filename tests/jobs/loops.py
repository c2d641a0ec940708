"""Single-process loops that do not fit gpt.train. Each returns what it saw with its own eyes."""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from tests.jobs.model import GPT, adamw, batch, cross_entropy, seed_everything, state_of
from tests.jobs.reference import Witness, witness_of
from tests.support.expect import describe


def loss_at(model, step):
    inputs, targets = batch(step)
    return cross_entropy(model(inputs), targets)


def _optimizers(model, kind):
    matrices = [p for name, p in model.named_parameters() if name.startswith("layers") and p.dim() == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    if kind == "Muon":
        return [torch.optim.Muon(matrices, lr=0.02), adamw(rest)]
    if kind == "SparseAdam":
        model.embed.sparse = True
        return [
            adamw([p for p in model.parameters() if p is not model.embed.weight]),
            torch.optim.SparseAdam([model.embed.weight]),
        ]
    options = {"SGD": {"momentum": 0.9}, "AdamW": {"amsgrad": True}}.get(kind, {})
    return [
        getattr(torch.optim, kind)([p for p in model.parameters() if p.requires_grad], lr=0.01, **options)
    ]


def witnessed(optimizer="AdamW", precision="float32", frozen=False):
    """The witness watches the very same run, so that low precision needs no second one."""
    model = GPT().to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    model.unused = nn.Parameter(torch.ones(3))
    model.embed.requires_grad_(not frozen)
    model.layers["0"].requires_grad_(not frozen)
    optimizers, witness = _optimizers(model, optimizer), witness_of(model)
    seed_everything()
    for step in range(1, 4):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = loss_at(model, step)
        loss.backward()
        sparse = model.embed.weight.grad
        model.embed.weight.grad = sparse if sparse is None else sparse.to_dense()
        witness.before_clipping(step, loss=loss.item())
        model.embed.weight.grad = sparse
        for each in optimizers:
            each.step()
        witness.after_step(step, *optimizers)
    return witness.result() | {"state": state_of(model.parameters())}


def overflowing(fused, unscale, overflows=(2,), steps=4):
    model = GPT()
    optimizer, scaler = adamw(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    norms = []
    model.head.weight.register_hook(lambda gradient: gradient * (torch.inf if step in overflows else 1))
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        scaler.scale(loss_at(model, step)).backward()
        norms.append(describe(*(p.grad for p in model.parameters()))["norm"] / scaler.get_scale())
        if unscale:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return {"norms": norms, "state": state_of(model.parameters())}


class Generator(nn.Sequential):
    pass


class Critic(nn.Sequential):
    pass


def adversarial(critic_steps):
    torch.manual_seed(0)
    generator = Generator(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    critic = Critic(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    for_generator = torch.optim.Adam(generator.parameters(), 1e-3)
    for_critic = torch.optim.Adam(critic.parameters(), 4e-3)
    steps = []
    for iteration in range(6):
        for_critic.zero_grad()
        loss = (critic(generator(torch.randn(5, 4)).detach()) - critic(torch.randn(5, 3))).tanh().mean()
        loss.backward()
        gradients, total = [p.grad.clone() for p in critic.parameters()], loss.item()
        for_critic.step()
        if (iteration + 1) % critic_steps == 0:
            for_generator.zero_grad()
            loss = -critic(generator(torch.randn(5, 4))).mean()
            loss.backward()
            gradients, total = gradients + [p.grad for p in generator.parameters()], total + loss.item()
            for_generator.step()
        steps.append({"step": iteration + 1, "loss": total, "grad_norm": describe(*gradients)["norm"]})
    return {"steps": steps, "state": state_of([*generator.parameters(), *critic.parameters()])}


def line_search():
    model = GPT()
    optimizer, steps = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3), []

    def closure():
        optimizer.zero_grad()
        loss = loss_at(model, step)
        loss.backward()
        if len(steps) < step:
            norm = describe(*(p.grad for p in model.parameters()))["norm"]
            steps.append({"step": step, "loss": loss.item(), "grad_norm": norm, "tokens": 48})
        return loss

    for step in range(1, 4):  # noqa: B007 - the closure reads it
        optimizer.step(closure)
    return {"steps": steps, "state": state_of(model.parameters())}


def optimizer_in_backward():
    model, reference = GPT(), GPT()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}

    def apply(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(apply)
    steps = []
    for step in range(1, 4):
        reference.load_state_dict(model.state_dict())
        loss_at(model, step).backward()
        loss = loss_at(reference, step)
        gradients = torch.autograd.grad(loss, list(reference.parameters()))
        steps.append({"step": step, "loss": loss.item(), "grad_norm": describe(*gradients)["norm"]})
    return {"steps": steps, "state": state_of(model.parameters())}


def resumable(checkpoint_file, steps, save_at=None, load=None):
    model = GPT()
    optimizer = adamw(model.parameters())
    if load:
        saved = torch.load(checkpoint_file)
        model.load_state_dict(saved["model"])
        if load == "all":
            optimizer.load_state_dict(saved["optimizer"])
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        if step == save_at:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(checkpoint_file)
            )
    return {"state": state_of(model.parameters())}


def second_phase():
    """A new optimizer for the same weights, while the old one is still referenced."""
    model = GPT()
    optimizers = [adamw(model.parameters())]
    for step in range(1, 7):
        if step == 4:
            optimizers.append(torch.optim.SGD(model.parameters(), 0.5))
        model.zero_grad()
        loss_at(model, step).backward()
        optimizers[-1].step()


class Looped(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = GPT(), reentrant
        self.outputs = []

    def forward(self, tokens):
        embedded = hidden = self.inner.embed(tokens)
        block = self.inner.layers["0"]
        with torch.no_grad():
            for _ in range(2):
                self.outputs.append(hidden := block(hidden))
        for _ in range(2):
            given = hidden + embedded
            hidden = checkpoint(block, given, use_reentrant=True) if self.reentrant else block(given)
            hidden.retain_grad()
            self.outputs.append(hidden)
            hidden = hidden * 2
        return self.inner.head(hidden)


def looped(reentrant):
    model = Looped(reentrant)
    optimizer = adamw(model.parameters())
    loss_at(model, 1).backward()
    optimizer.step()
    name, outputs = "inner.layers.0", model.outputs
    rows = {(1, "activation", name, cycle): describe(it, by_token=True) for cycle, it in enumerate(outputs)}
    rows |= {(1, "activation_grad", name, at): describe(outputs[at].grad, by_token=True) for at in (2, 3)}
    rows[1, "activation", name] = describe(*outputs, by_token=True)
    rows[1, "activation_grad", name] = describe(outputs[2].grad, outputs[3].grad, by_token=True)
    return rows


def root_never_called(copied):
    """Calls forward() directly, on a model that may never have run __init__."""
    model = copy.deepcopy(GPT()) if copied else GPT()
    optimizer, witness = adamw(model.parameters()), witness_of(model)
    for step in (1, 2):
        optimizer.zero_grad()
        loss = loss_at(model.forward, step)
        loss.backward()
        witness.before_clipping(step, loss=loss.item(), tokens=48)
        optimizer.step()
        witness.after_step(step, optimizer)
    return witness.result()


def without_blocks():
    """In-place operations follow the modules whose outputs are read."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 2))
    witness = Witness(model, ["0", "1", "2", "3"], ["0", "1", "2", "3"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = model(torch.randn(2, 3, 5, 5)).square().mean()
    loss.backward()
    witness.before_clipping(1, loss=loss.item(), tokens=None)
    optimizer.step()
    witness.after_step(1, optimizer)
    return witness.result() | {"state": state_of(model.parameters())}
