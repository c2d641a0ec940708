"""A tiny GPT and its data. Sizes are odd on purpose, so that shards are uneven or empty."""

import hashlib
import pickle
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEAD, LAYERS, LENGTH, BATCH = 61, 16, 8, 4, 6, 8
RATE = 1e-2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, hidden):
        heads = [part(hidden).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v)]
        scores = heads[0] @ heads[1].transpose(-1, -2) / HEAD**0.5
        return self.out((scores.softmax(-1) @ heads[2]).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return self.down(functional.gelu(self.up(hidden)))


class Experts(nn.Module):
    """Every expert sees every token, so that the parallel version needs no routing."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, WIDTH, 5) / 4)
        self.down = nn.Parameter(torch.randn(4, 5, WIDTH) / 4)

    def forward(self, hidden):
        return self.mix(hidden, self.up, self.down)

    @staticmethod
    def mix(hidden, up, down):
        return torch.einsum("bteh,ehd->btd", torch.einsum("btd,edh->bteh", hidden, up).tanh(), down)


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Experts() if experts else FeedForward()

    def forward(self, hidden):
        hidden = hidden + self.attn(self.norm1(hidden))
        return hidden + self.mlp(self.norm2(hidden))


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, VOCABULARY, bias=False)
        self.gain = nn.Parameter(torch.full((1,), 1.5))

    def forward(self, hidden):
        return super().forward(hidden) * self.gain


class GPT(nn.Module):
    """A pipeline stage is this with the other stages' modules deleted."""

    def __init__(self, tied=False, experts=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block(experts) for index in range(LAYERS)})
        self.norm = nn.LayerNorm(WIDTH)
        self.head = Head()
        nn.init.normal_(self.embed.weight, std=0.3)
        if tied:
            self.head.weight = self.embed.weight
        self.call_block = None

    def forward(self, hidden):
        if self.embed is not None:
            hidden = self.embed(hidden)
        for block in self.layers.values():
            hidden = block(hidden) if self.call_block is None else self.call_block(block, hidden)
        return hidden if self.head is None else self.head(self.norm(hidden))


def batch(step, index=0, count=1):
    """One of `count` equal parts of the step's global batch, as inputs and targets."""
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    tokens = tokens.chunk(count)[index]
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def cross_entropy(logits, targets):
    wide = logits if logits.dtype == torch.float64 else logits.float()
    return functional.cross_entropy(wide.flatten(0, 1), targets.flatten())


def adamw(parameters, **options):
    """The large epsilon keeps rounding in a tiny gradient from becoming a full-size update."""
    return torch.optim.AdamW(parameters, **{"lr": RATE, "eps": 1e-2, **options})


def state_of(parameters):
    """All that the probe must leave as it was."""
    weights = hashlib.sha256()
    for parameter in parameters:
        local = getattr(parameter, "_local_tensor", parameter).detach()
        weights.update(local.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    generators = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    groups = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return {
        "weights": weights.hexdigest(),
        "random": hashlib.sha256(pickle.dumps(generators)).hexdigest(),
        "collectives": [group._get_sequence_number_for_group() for group in groups],
    }


def seed_everything():
    torch.manual_seed(7)
    random.seed(7)
    np.random.seed(7)
