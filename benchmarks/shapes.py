"""The jobs that are timed. Only `deep` and `wide` were used for tuning."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(width // 64, 1)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, hidden):
        parts = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(
            functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        )


class FeedForward(nn.Module):
    def __init__(self, width, gated):
        super().__init__()
        self.gate = nn.Linear(width, 4 * width) if gated else None
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        inner = self.up(hidden)
        return self.down(
            functional.gelu(inner) if self.gate is None else inner * functional.silu(self.gate(hidden))
        )


class Mixture(nn.Module):
    """32 small experts, of which a token goes to 4."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 32, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 64), nn.Linear(64, width)) for _ in range(32)
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(4)
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed.view_as(hidden)


class Block(nn.Module):
    def __init__(self, width, gated, routed):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mixture(width) if routed else FeedForward(width, gated)

    def forward(self, hidden):
        hidden = hidden + self.attn(self.norm1(hidden))
        return hidden + self.mlp(self.norm2(hidden))


class GPT(nn.Module):
    def __init__(self, layers, width, vocabulary=256, table=None, gated=False, tied=False, routed=False):
        super().__init__()
        self.embed = nn.Embedding(table or vocabulary, width)
        self.layers = nn.Sequential(*(Block(width, gated, routed) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens)))).flatten(0, 1)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, image):
        return (image + self.norm2(self.second(self.norm1(self.first(image)).relu()))).relu()


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 64, 3, padding=1)
        self.layers = nn.Sequential(*(Residual(64) for _ in range(8)))
        self.head = nn.Linear(64, 256)

    def forward(self, image):
        return self.head(self.layers(self.stem(image)).mean((2, 3)))


@dataclass
class Shape:
    model: object
    batch: tuple
    dtype: torch.dtype = torch.float32
    micro_batches: int = 1
    autocast: bool = False


SHAPES = {
    "deep": Shape(partial(GPT, 32, 64), (2, 32)),
    "wide": Shape(partial(GPT, 6, 512), (4, 256)),
    "bf16": Shape(partial(GPT, 8, 384), (4, 256), torch.bfloat16),
    "conv": Shape(ConvNet, (8, 3, 32, 32)),
    "tiny-tensors": Shape(partial(GPT, 250, 8), (2, 8)),
    "embedding": Shape(partial(GPT, 2, 128, table=250_000), (4, 128)),
    "moe": Shape(partial(GPT, 4, 256, routed=True), (4, 256)),
    "gpt2-124m": Shape(partial(GPT, 12, 768, 50304, tied=True), (16, 1024), micro_batches=4, autocast=True),
    "llama-1b": Shape(
        partial(GPT, 16, 2048, 128256, gated=True, tied=True), (2, 2048), torch.bfloat16, micro_batches=16
    ),
}
CPU_SHAPES = list(SHAPES)[:7]


class Job:
    def __init__(self, name, device="cpu", compiled=False):
        torch.manual_seed(0)
        self.shape, self.device = SHAPES[name], torch.device(device)
        self.model = self.shape.model().to(self.device, self.shape.dtype)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), 1e-4, fused=self.device.type == "cuda" or None
        )
        self._forward = torch.compile(self.model) if compiled else self.model
        self.blocks = [f"layers.{index}" for index in range(len(self.model.layers))]
        self.parts = [name for name, _ in self.model.named_modules() if name.endswith((".attn", ".mlp"))]

    def step(self):
        batch, is_text = self.shape.batch, len(self.shape.batch) == 2
        self.optimizer.zero_grad()
        for _ in range(self.shape.micro_batches):
            inputs = (partial(torch.randint, 256) if is_text else torch.randn)(batch, device=self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.shape.autocast):
                logits = self._forward(inputs)
                loss = functional.cross_entropy(
                    logits, torch.randint(256, logits.shape[:1], device=self.device)
                )
            loss.backward()
        self.optimizer.step()
