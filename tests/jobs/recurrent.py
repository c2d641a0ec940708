"""A two-level recurrent model with experts, which writes down every tensor that a signal should describe."""

import contextlib
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.jobs import standin
from tests.jobs.model import BATCH, LENGTH, VOCABULARY, WIDTH, adamw, batch, cross_entropy, state_of

EXPERTS, TOP_K, HEADS, STEPS = 5, 2, 2, 3
TOKENS = BATCH * LENGTH

# By kind and name: for each forward of the step, a tensor per call.
_forward = []


def _note(kind, name, tensor):
    if torch._C._current_graph_task_id() == -1:
        _forward[-1][kind, name].append(_on_host(tensor))


def _on_host(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().cpu().double().numpy().copy()


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fused = fused

    def forward(self, hidden):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(LENGTH, LENGTH).triu(1).bool().to(hidden.device)
        logits = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        _note("logits", self.name, logits)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = logits.softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 7) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 7, WIDTH) / 4)

    def forward(self, tokens, chosen, weights):
        every = torch.einsum("teh,ehd->ted", torch.einsum("td,edh->teh", tokens, self.up).tanh(), self.down)
        return (every.gather(1, chosen[..., None].expand(-1, -1, WIDTH)) * weights[..., None]).sum(1)


class Mixture(nn.Module):
    """The choice has a bias that the logits do not show."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Stacked()

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        logits = self.gate(tokens)
        chosen = (logits - torch.tensor([0, 0.3, 0, 0, 99.0]).to(logits.device)).topk(TOP_K).indices
        _note("router", self.name, logits)
        _note("chosen", self.name, chosen)
        return self.experts(tokens, chosen, logits.softmax(-1).gather(1, chosen)).view_as(hidden)


class Block(nn.Module):
    def __init__(self, is_high):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(fused=is_high), nn.LayerNorm(WIDTH)
        dense = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))
        self.mlp = Mixture() if is_high else dense

    def forward(self, hidden):
        _note("input", self.name, hidden)
        hidden = hidden + 0.7 * self.attn(self.norm1(hidden))
        _note("residual", self.attn.name, hidden)
        hidden = hidden + self.mlp(self.norm2(hidden))
        _note("residual", self.mlp.name, hidden)
        return hidden


class Level(nn.Module):
    def __init__(self, is_high, call):
        super().__init__()
        self.layers = nn.ModuleList(Block(is_high) for _ in range(2 if is_high else 3))
        self.lambdas, self.beta = nn.Parameter(torch.linspace(-1, 1, 7)), nn.Parameter(torch.full((1,), 0.4))
        self.call = call

    def forward(self, state, given, cycle):
        hidden = state + functional.softplus(self.lambdas[cycle]) * given
        for block in self.layers:
            hidden = self.call(block, hidden) if torch.is_grad_enabled() else block(hidden)
        return hidden * self.beta.sigmoid()


class Recurrent(nn.Module):
    def __init__(self, checkpointing):
        super().__init__()
        torch.manual_seed(0)
        reentrant = checkpointing == "reentrant"
        call = partial(checkpoint, use_reentrant=reentrant) if checkpointing else lambda block, it: block(it)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.H_level, self.L_level = Level(True, call), Level(False, call)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for name, module in self.named_modules():
            module.name = name

    def forward(self, tokens, cycles):
        _forward.append(defaultdict(list))
        question = self.embed(tokens)
        high = low = question.detach()
        with torch.no_grad():
            for cycle in range(cycles - 1):
                low = self.L_level(self.L_level(low, high, 2 * cycle), high, 2 * cycle + 1)
                high = self.H_level(high, low, cycle)
        low = self.L_level(low, high + question, 6)
        return self.head(self.H_level(high, low, 6))


def train(layout="single", cycles=(2,), parts=1, checkpointing=None, scaled=False, on_device=False):
    """`cycles` are by rank. Returns, by step, the forwards' diaries and each parameter's tensors."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = standin.install() if on_device else "cpu"
    model = plain = Recurrent(checkpointing).to(device)
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    for module in (*plain.H_level.layers, *plain.L_level.layers, plain) if layout == "fsdp2" else ():
        fully_shard(module)
    optimizer = adamw(model.parameters(), foreach=False)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    steps = {}
    for step in range(1, STEPS + 1):
        _forward.clear()
        optimizer.zero_grad()
        for part in range(parts):
            inputs, targets = (it.to(device) for it in batch(step, rank * parts + part, ranks * parts))
            with model.no_sync() if layout == "ddp" and part < parts - 1 else contextlib.nullcontext():
                loss = cross_entropy(model(inputs, cycles[rank % len(cycles)]), targets) / parts
                scaler.scale(loss).backward()
        facts = {
            name: {"before": _on_host(it), "grad": _on_host(it.grad) / scaler.get_scale()}
            | {f"old_{key}": _on_host(value) for key, value in optimizer.state.get(it, {}).items()}
            for name, it in plain.named_parameters()
        }
        scaler.step(optimizer)
        scaler.update()
        for name, it in plain.named_parameters():
            facts[name] |= {
                key: _on_host(value) for key, value in {"after": it, **optimizer.state[it]}.items()
            }
        steps[step] = {"forwards": list(map(dict, _forward)), "parameters": facts}
        standin.catch_up()
    weights = [it.detach().cpu() if on_device else it for it in model.parameters()]
    return {"state": state_of(weights), "steps": steps, "counts": dict(standin.counts)}
