"""A healthy job on any layout, with a switch for each fault that a cluster or a script can have."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import trainvitals
from examples import recurrent_moe
from tests.jobs import layouts
from tests.jobs.model import GPT, VOCABULARY, WIDTH, cross_entropy, seed_everything, state_of

AT, BLOCK, DELAY = 12, "2", 0.2


class Fault(torch.autograd.Function):
    """An operation within a block that goes wrong, one way or the other."""

    @staticmethod
    def forward(context, tensor, forward, backward):
        context.backward = backward
        return forward(tensor.clone())

    @staticmethod
    def backward(context, gradient):
        return context.backward(gradient), None, None


class Router(torch.nn.Linear):
    bias_of_choice = 0

    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, (logits + self.bias_of_choice).topk(2).indices


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router(WIDTH, 4, bias=False)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden):
        logits, chosen = self.router(hidden)
        weights = logits.softmax(-1) * torch.zeros_like(logits).scatter(-1, chosen, 1)
        return sum(expert(hidden) * weights[..., [index]] for index, expert in enumerate(self.experts))


def _slowly(tensor):
    time.sleep(DELAY)
    return tensor


def _signalled(number, for_seconds=None):
    def send(tensor):
        if for_seconds:
            wake = f"import os, time; time.sleep({for_seconds}); os.kill({os.getpid()}, {signal.SIGCONT})"
            subprocess.Popen([sys.executable, "-S", "-c", wake])
        os.kill(os.getpid(), number)
        return tensor

    return send


def _effects(pause):
    return {
        "nan": lambda tensor: tensor * torch.nan,
        "x10000": lambda tensor: tensor * 1e4,
        "delay": _slowly,
        "stop": _signalled(signal.SIGSTOP, pause),
        "kill": _signalled(signal.SIGKILL),
        "terminate": _signalled(signal.SIGTERM),
        "raise": lambda tensor: 1 / 0,
        "exit": lambda tensor: sys.exit(3),
        "interrupt": _signalled(signal.SIGINT),
        "deadlock": lambda tensor: time.sleep(pause) or tensor,
    }


def _flip_a_bit(parameter, bit):
    with torch.no_grad():
        getattr(parameter, "_local_tensor", parameter).view(-1).view(torch.int32)[3] ^= 1 << bit


def train(
    layout="ddp",
    fault=None,
    phase=None,
    culprit=2,
    steps=24,
    lasts=1,
    parts=1,
    routed=False,
    pause=0,
    bit=0,
):
    rank = dist.get_rank() if dist.is_initialized() else 0
    plain = GPT()
    for name in ("1", "3") if routed else ():
        plain.layers[name].mlp = Mixture()
    block, now = plain.layers[BLOCK], {}
    block.attn.register_forward_hook(lambda *args: Fault.apply(args[2], now["forward"], now["backward"]))
    spread = getattr(layouts, layout)(plain)
    model, optimizer = spread.model, spread.make_optimizer(spread.model.parameters(), lr=1e-3)
    seed_everything()
    heard = {}
    for step in range(1, steps + 1):
        is_due = AT <= step < AT + lasts
        strikes = is_due and rank == culprit
        if strikes and fault == "flip":
            _flip_a_bit(block.mlp.up.weight, bit)
        if is_due and fault == "router":
            plain.layers["1"].mlp.router.bias_of_choice = torch.tensor([0, 0, 99.0, 99.0])
        optimizer.zero_grad()
        for part in range(parts):
            effect = _effects(pause).get(fault) if strikes and part == parts - 1 else None
            now = {
                name: effect if effect and phase == name else torch.clone
                for name in ("data", "forward", "backward")
            }
            seed = 1000 * step + 10 * part + (0 if fault == "duplicates" else spread.data_index)
            tokens = now["data"](
                torch.randint(VOCABULARY, (4, 9), generator=torch.Generator().manual_seed(seed))
            )
            trainvitals.set_step(step)
            trainvitals.log(sample_ids=[seed])
            with spread.no_sync() if part < parts - 1 else contextlib.nullcontext():
                loss = cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]) / parts
                (loss * (1000 if strikes and fault == "batch" else 1)).backward()
        if "tensor_parallel" not in layout:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if is_due and fault == "chores":
            _chores(plain, rank, pause)
        if fault and is_due and lasts == 1 and not pause:
            # Long enough for the daemon's answer, which a real step would be.
            time.sleep(0.3)
        heard[step] = trainvitals.incidents()
    return {"state": state_of(model.parameters()), "heard": heard}


def _chores(model, rank, pause):
    """Rank 0 evaluates and then writes a checkpoint. The others go on, and wait for it in the next step."""
    if rank == 0:
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline:
            with torch.no_grad():
                model(torch.zeros(1, 4, dtype=torch.int64))
            time.sleep(0.05)
        time.sleep(pause / 2)


def recompiles(pause):
    """From step 4 on, rank 0 calls a function whose compiler is slow."""

    def slow_backend(graph, _inputs):
        time.sleep(pause)
        return graph

    spread = layouts.ddp(GPT())
    optimizer = spread.make_optimizer(spread.model.parameters())
    compiled = torch.compile(torch.nn.functional.softsign, backend=slow_backend)
    for step in range(1, 7):
        if step == 4 and dist.get_rank() == 0:
            spread.model.module.norm.register_forward_hook(lambda *args: compiled(args[2]))
        tokens = torch.randint(
            VOCABULARY, (4, 9), generator=torch.Generator().manual_seed(step + 10 * dist.get_rank())
        )
        cross_entropy(spread.model(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


def numbers_then_fails():
    """Its data runs out in step 3, which it has numbered by then."""
    model = GPT()
    optimizer, batches = torch.optim.SGD(model.parameters(), 1e-3), [torch.zeros(2, 4, dtype=torch.int64)] * 2
    for step in range(1, 4):
        trainvitals.set_step(step)
        trainvitals.log(sample_ids=[step])
        if not batches:
            # Until the daemon has met the rank alive.
            time.sleep(1)
        tokens = batches.pop()
        cross_entropy(model(tokens), tokens).backward()
        optimizer.step()


def resumed(checkpoint, first_step, steps, with_state, numbered):
    """Learns to repeat its input."""
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if first_step > 1:
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        if with_state:
            optimizer.load_state_dict(saved["optimizer"])
    for step in range(first_step, first_step + steps):
        if numbered:
            trainvitals.set_step(step)
        tokens = torch.randint(VOCABULARY, (16, 8), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)


def collapses_unseen():
    """The example's router shows no choice. From step 4 on it gives every token to the same two experts."""
    torch.manual_seed(0)
    model = recurrent_moe.Block(recurrent_moe.Mixture())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(1, 7):
        if step == 4:
            model.mlp.router.register_forward_hook(lambda *args: args[2] + torch.tensor([0, 0, 99, 99]))
            # The probe surveys the model anew, as it does for an incident's signals.
            trainvitals.attach(model)
        model(torch.randn(4, 8, recurrent_moe.WIDTH)).mean().backward()
        optimizer.step()


def drifts(fault):
    """From step 40 on, a fault within one block of a job on one rank."""
    model = GPT()
    optimizer, block = torch.optim.SGD(model.parameters(), 1e-3), model.layers[BLOCK]
    changes = {
        "growth": (block, lambda output: output * 300),
        "logits": (block.attn.q, lambda output: (output * 3e4).detach()),
        "collapse": (block, lambda output: output * 1e-3 + torch.arange(16.0) / 8),
        "overflow": (block, lambda output: (output * 1e5).half().float()),
    }
    scaler = torch.amp.GradScaler("cpu", enabled=fault == "overflow")
    for step in range(1, 56):
        if step == 40:
            changes[fault][0].register_forward_hook(lambda *args: changes[fault][1](args[2]))
        tokens = torch.randint(VOCABULARY, (4, 9), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])).backward()
        scaler.step(optimizer)
        scaler.update()
