"""Published architectures, and the ways in which people write a block, a router or attention."""

import copy
from collections import defaultdict

import torch
from torch import nn
from torch.nn import functional

import trainvitals
from tests.jobs.model import VOCABULARY, WIDTH, Attention, FeedForward, adamw, batch, state_of

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "use_cache": False,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
OPTIONS = {
    "mixtral": ROUTED | {"num_local_experts": 6},
    "qwen2_moe": ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 12},
    "qwen3_moe": ROUTED | {"num_experts": 6},
    "olmoe": ROUTED | {"num_experts": 6},
    "gpt_oss": ROUTED | {"num_local_experts": 6},
    "deepseek_v3": ROUTED
    | LATENT
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 0}
    | {"num_key_value_heads": 4},
    "llama4_text": ROUTED | {"num_local_experts": 6, "intermediate_size_mlp": 24},
    "jetmoe": ROUTED | {"num_local_experts": 6, "kv_channels": 8},
    "bert": {"hidden_dropout_prob": 0},
}


def _one_step(model, *inputs, **keywords):
    optimizer = adamw(model.parameters())
    output = model(*inputs, **keywords)
    (output if isinstance(output, torch.Tensor) else output[0]).sin().mean().backward()
    optimizer.step()
    return state_of(model.parameters())


def published(kind, inputs_of=(), outputs_of=(), checkpointing=False, attention=None):
    """Returns the arguments and results of the modules named, from plain hooks."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SMALL | OPTIONS.get(kind, {}))
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    seen = defaultdict(list)

    def keep(name, values):
        values = values if isinstance(values, tuple) else (values,)
        seen[name].append([it.detach().double().numpy() for it in values if isinstance(it, torch.Tensor)])

    for name in inputs_of:
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, it=name: keep(it, args))
    for name in outputs_of:
        model.get_submodule(name).register_forward_hook(lambda *args, it=name: keep(it, args[2]))
    mask = torch.ones_like(batch(1)[0])
    mask[0, -2:] = 0
    return {"state": _one_step(model, batch(1)[0], attention_mask=mask), "seen": dict(seen)}


class Styled(nn.Module):
    def __init__(self, style, streams):
        super().__init__()
        self.style, self.streams = style, streams
        self.attn, self.mlp = Attention(), FeedForward()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, tables, hidden):
        normalise = lambda it: functional.rms_norm(it, (WIDTH,))  # noqa: E731
        if self.style == "functional post-norm":
            hidden = normalise(hidden + self.attn(hidden))
            return normalise(self._kept(hidden) + self.mlp(hidden))
        if self.style == "functional pre-norm":
            hidden = hidden + self.attn(normalise(hidden))
            return hidden + self.mlp(normalise(hidden))
        assert self.style == "in place"
        hidden += self.attn(self.norm1(hidden.clone()))
        return hidden + self.mlp(self.norm2(self._kept(hidden)))

    def _kept(self, stream):
        self.streams.append(stream.detach().double().numpy())
        return stream


class Looped(nn.Module):
    """One block, in no list, that runs three times."""

    def __init__(self, block):
        super().__init__()
        self.embed, self.block = nn.Embedding(VOCABULARY, WIDTH), block

    def forward(self, tokens):
        hidden = self.embed(tokens) * 1
        for _ in range(3):
            hidden = self.block(tables=(torch.ones(3), torch.ones(3)), hidden=hidden) * 1
        return hidden


class Unsummed(Styled):
    def forward(self, hidden, residual=None):
        residual = hidden if residual is None else hidden + residual
        residual = residual + self.attn(self.norm1(residual))
        return self.mlp(self.norm2(self._kept(residual))), residual


def unsummed():
    """The next block, or the script, adds what a block returns."""
    streams = []
    blocks = nn.ModuleList(Unsummed("", streams) for _ in range(2))
    optimizer = adamw(blocks.parameters())
    sum(blocks[1](*blocks[0](torch.randn(2, 3, WIDTH)))).sin().mean().backward()
    optimizer.step()
    return {"streams": streams}


def styled(style):
    streams = []
    return {"state": _one_step(Looped(Styled(style, streams)), batch(1)[0]), "streams": streams}


class Routed(nn.Module):
    def __init__(self, style, choices):
        super().__init__()
        self.style, self.choices = style, choices
        self.experts = nn.ModuleList(FeedForward() for _ in range(4))
        shows_choice = style in ("flags", "probabilities", "chunked", "asked again")
        self.router = Router(style) if shows_choice else nn.Linear(WIDTH, 4)

    def forward(self, hidden):
        chunks = hidden.flatten(0, 1).chunk(3 if self.style == "chunked" else 1)
        mixed, chosen, scores = map(torch.cat, zip(*map(self._mix, chunks), strict=True))
        counts = torch.bincount(chosen, minlength=4)
        self.choices.append((counts.tolist(), scores.detach().double().numpy()))
        if self.style == "told":
            trainvitals.experts("own", counts)
        if self.style == "asked again":
            self.router(chunks[0])
        return mixed.view_as(hidden)

    def _mix(self, tokens):
        scores = self.router(tokens)
        scores = scores[0] if isinstance(scores, tuple) else scores
        chosen = scores.argmax(-1) if self.style != "collapsed" else torch.full((len(tokens),), 3)
        chosen = chosen.clamp(max=2) if self.style == "masked or skipped" else chosen
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            if self.style in ("listed", "collapsed") and (rows := torch.where(chosen == index)[0]).numel():
                mixed.index_add_(0, rows, expert(tokens[rows]) * scores[rows, index, None])
            elif self.style not in ("listed", "collapsed") and (chosen == index).any():
                mixed = mixed + expert(tokens) * (scores[:, index] * (chosen == index))[:, None]
        return mixed, chosen, scores


class Router(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.weight = style, nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, tokens):
        logits = functional.linear(tokens, self.weight)
        if self.style == "flags":
            return logits.sigmoid(), functional.one_hot(logits.argmax(-1), 4).bool()
        return logits.softmax(-1), logits.argmax(-1, keepdim=True)


def routed(style):
    choices = []
    block = Styled("functional pre-norm", [])
    block.mlp = Routed(style, choices)
    model = Looped(block)
    state = _one_step(model, batch(1)[0])
    with torch.no_grad():
        model(batch(2)[0])
    return {"state": state, "choices": choices[:3]}


def encoder(norm_first, need_weights=False):
    """torch's own layers, whose attention hides within one function."""
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    hidden, padding = torch.randn(3, 5, WIDTH), torch.zeros(3, 5, dtype=torch.bool)
    padding[0, 3:] = True
    twin = copy.deepcopy(model.layers[0]).double()
    with torch.no_grad():
        fed = twin.norm1(hidden.double()) if norm_first else hidden.double()
        mixed, weights = twin.self_attn(fed, fed, fed, padding, average_attn_weights=False)
        stream = hidden + mixed if norm_first else twin.norm1(hidden + mixed)
    state = _one_step(model, hidden, src_key_padding_mask=padding)
    return {"state": state, "stream": stream.numpy(), "weights": weights.numpy()}


class Long(nn.Module):
    """Too large to be read in full: grouped queries, an additive bias, and three million weights."""

    def __init__(self):
        super().__init__()
        self.heads = 4
        self.query, self.key = nn.Linear(64, 32, bias=False), nn.Linear(64, 16, bias=False)
        self.out = nn.Linear(32, 64, bias=False)

    def forward(self, hidden):
        query, key = (part(hidden).unflatten(-1, (-1, 8)).transpose(1, 2) for part in (self.query, self.key))
        positions = torch.arange(hidden.shape[1])
        bias = -0.05 * (positions[:, None] - positions).abs()
        self.logits = (query @ key.repeat_interleave(2, 1).mT * 0.9 + bias).detach()
        mixed = functional.scaled_dot_product_attention(query, key, key, bias, scale=0.9, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Large(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(64), Long(), nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 64))
        self.table = nn.Parameter(torch.randn(2048, 1536) * torch.linspace(0.1, 2, 1536))
        self.mix, self.offset = torch.randn(rank, 64), 300 * torch.randn(64)

    def forward(self, hidden):
        hidden = hidden + self.attn(self.norm1(hidden))
        hidden = self.mlp(self.norm2(hidden))[..., : len(self.mix)] @ self.mix + self.offset
        return hidden + self.table.square().mean()


def large(rank=3):
    model = nn.Sequential(Large(rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e3)
    before = model[0].table.detach().double()
    output = model(torch.randn(3, 640, 64))
    output.mean().backward()
    optimizer.step()
    logits, table = model[0].attn.logits.double(), model[0].table.detach().double()
    return {
        "change": (table - before).numpy(),
        "values": torch.linalg.svdvals(table).numpy(),
        "max_logit": float(logits.max()),
        "entropy": float(torch.special.entr(logits.softmax(-1)).sum(-1).mean()),
        "output": output.detach().double().numpy(),
    }
