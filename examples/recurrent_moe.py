"""A small hierarchical recurrent model with experts, which learns to sort digits.

    trainvitals run --config examples/recurrent_moe.toml -- python examples/recurrent_moe.py
    trainvitals export vitals/recurrent-moe --table cycles

It also runs under torchrun. The probe finds both stacks, their cycles and the routers unaided.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import trainvitals

DIGITS, LENGTH, WIDTH, HEADS, EXPERTS, TOP_K = 10, 12, 48, 4, 4, 2
H_CYCLES, L_CYCLES = 2, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(feed_forward() for _ in range(EXPERTS))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(TOP_K)
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed.view_as(hidden)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = nn.RMSNorm(WIDTH), Attention(), nn.RMSNorm(WIDTH), mlp

    def forward(self, hidden):
        hidden = hidden + self.attn(self.norm1(hidden))
        return hidden + self.mlp(self.norm2(hidden))


class Level(nn.Module):
    """Each call adds its input at a learnt scale of its own, and mixes the new state with the old."""

    def __init__(self, make_mlp, calls):
        super().__init__()
        self.layers = nn.ModuleList(Block(make_mlp()) for _ in range(2))
        self.norm = nn.RMSNorm(WIDTH)
        self.input_lambda = nn.Parameter(torch.full((calls,), 0.5))
        self.mix_beta = nn.Parameter(torch.tensor(1.5))

    def forward(self, state, given, call):
        hidden = state + functional.softplus(self.input_lambda[call]) * given
        for block in self.layers:
            hidden = block(hidden)
        return torch.lerp(state, self.norm(hidden), self.mix_beta.sigmoid())


class Reasoner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.H_level = Level(Mixture, H_CYCLES)
        self.L_level = Level(feed_forward, H_CYCLES * L_CYCLES)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits):
        question = self.embed(digits) + self.position.weight
        high = low = torch.zeros_like(question)
        wants_grad = torch.is_grad_enabled()
        for outer in range(H_CYCLES):
            # Only the last call of each level is differentiated.
            for inner in range(L_CYCLES):
                with torch.set_grad_enabled(wants_grad and (outer, inner) == (H_CYCLES - 1, L_CYCLES - 1)):
                    low = self.L_level(low, high + question, outer * L_CYCLES + inner)
            with torch.set_grad_enabled(wants_grad and outer == H_CYCLES - 1):
                high = self.H_level(high, low, outer)
            trainvitals.tap("high_state", high)
        return self.head(high)


def losses_by_position(model, generator):
    digits = torch.randint(DIGITS, (32, LENGTH), generator=generator)
    return functional.cross_entropy(model(digits).mT, digits.sort().values, reduction="none").mean(0)


def main(steps):
    torch.manual_seed(0)
    model = trained = Reasoner()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.15)
    rank = int(os.environ.get("RANK", 0))
    generator = torch.Generator().manual_seed(rank)
    for step in range(1, steps + 1):
        losses = losses_by_position(trained, generator)
        trainvitals.log(position_loss=losses)
        optimizer.zero_grad()
        losses.mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            with torch.no_grad():
                val_loss = losses_by_position(model, torch.Generator().manual_seed(1000 + rank)).mean()
            if dist.is_initialized():
                dist.all_reduce(val_loss.div_(dist.get_world_size()))
            trainvitals.log(val_loss=val_loss)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a small recurrent mixture of experts.")
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
