"""The same training on any layout, with a switch for each mistake that a port or a resume can make."""

import contextlib
import dataclasses
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import trainvitals
from tests.jobs import layouts
from tests.jobs.model import GPT, VOCABULARY, batch, cross_entropy, seed_everything, state_of

AT, VICTIM = 3, "layers.2.mlp.up.weight"


def _clip(parameters):
    """clip_grad_norm_ cannot take gradients on several meshes."""
    gradients = [parameter.grad for parameter in parameters]
    norm = (
        sum((it.full_tensor() if isinstance(it, DTensor) else it).float().pow(2).sum() for it in gradients)
        ** 0.5
    )
    for gradient in gradients:
        gradient.mul_(min(1, 1 / float(norm)))


def train(
    layout="single", parts=1, steps=(1, 4), fault=None, checkpoint=None, autocast=False, log=None, **options
):
    plain = GPT()
    spread = getattr(layouts, layout)(plain, **options)
    model, optimizer = spread.model, spread.make_optimizer(spread.model.parameters())
    rank, victim = dist.get_rank() if dist.is_initialized() else 0, dict(plain.named_parameters()).get(VICTIM)
    if checkpoint and Path(checkpoint).exists():
        weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        if fault != "state":
            optimizer.load_state_dict(state)
    seed_everything()
    weights = {}
    for step in range(steps[0], steps[1] + 1):
        trainvitals.set_step(step)
        now = fault if step == AT else None
        if now == "decay":
            optimizer.param_groups[0]["weight_decay"] *= 2
        if now == "bit" and rank == 1:
            victim.data.view(torch.int32)[3, 5] ^= 1
        optimizer.zero_grad()
        for part in range(parts):
            inputs, targets = batch(step, spread.data_index * parts + part, spread.data_ranks * parts)
            if now in ("token", "target") and rank == 0:
                changed = inputs if now == "token" else targets
                changed[1, 2] = (changed[1, 2] + 1) % VOCABULARY
            with spread.no_sync() if part < parts - 1 else contextlib.nullcontext():
                with torch.autocast("cpu", enabled=autocast):
                    logits = model(inputs)
                (cross_entropy(logits, targets) / parts).backward()
        own = victim.grad.clone() if now == "reduce" else None
        spread.reduce()
        if own is not None:
            victim.grad.copy_(own)
        for parameter in model.parameters() if now == "division" else ():
            parameter.grad *= dist.get_world_size()
        if "tensor_parallel" in layout:
            _clip(list(model.parameters()))
        else:
            norm = (
                spread.library_clip or (lambda it: torch.nn.utils.clip_grad_norm_(model.parameters(), it))
            )(1.0)
            if log and rank == 0:
                with Path(log).open("a") as file:
                    print(f" iteration {step:8}/ 100 | lm loss: 4.0E+00 | grad norm: {norm:.3f} |", file=file)
        optimizer.step()
    if checkpoint:
        torch.save((model.state_dict(), optimizer.state_dict()), checkpoint)
    if layout == "single":
        weights = {name: it.detach().numpy() for name, it in plain.named_parameters()}
    return {"state": state_of(model.parameters()), "weights": weights}


@dataclasses.dataclass
class Sample:
    tokens: torch.Tensor
    extras: dict


def context_parallel(zigzag=False, change=False):
    """Each rank has half of every sample's columns. The lengths are on both."""
    model = GPT()
    optimizer = layouts.single(model).make_optimizer(model.parameters())
    tokens, targets = batch(1)
    tokens[5, 4] += change
    split, columns = {}, torch.arange(6)
    if dist.is_initialized() and dist.get_world_size() == 2:
        columns = (torch.tensor([0, 5, 1, 2, 3, 4]) if zigzag else columns).chunk(2)[dist.get_rank()]
        split = {"context_parallel": dist.group.WORLD, "replicated": ["*.spans"]}
        split |= {"positions": columns} if zigzag else {}
    extras = {"targets": [targets[:, columns]], "spans": torch.arange(16).view(8, 2)}
    trainvitals.inputs(Sample(tokens[:, columns], extras), **split)
    cross_entropy(model(tokens[:, columns] % VOCABULARY), targets[:, columns]).backward()
    optimizer.step()


def audited(dtype="float32", wrong=None, layout="single"):
    """`wrong` is the phase in which an operator is off by a thousandth, in float32 only."""

    def off(tensor, phase):
        return tensor * 1.001 if wrong == phase and tensor.dtype == torch.float32 else tensor

    @torch.library.custom_op("port::cube", mutates_args=())
    def cube(tensor: torch.Tensor) -> torch.Tensor:
        return off(tensor**3, "forward")

    @torch.library.custom_op("port::cube_backward", mutates_args=())
    def cube_backward(gradient: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return off(3 * gradient * tensor**2, "backward")

    cube.register_autograd(
        lambda context, gradient: cube_backward(gradient, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    plain = GPT().to(getattr(torch, dtype))
    plain.layers["1"].attn.register_forward_hook(lambda *args: torch.dropout(cube(args[2]), 0.1, True))
    spread = getattr(layouts, layout)(plain)
    optimizer = spread.make_optimizer(spread.model.parameters())
    seed_everything()
    for step in range(1, 4):
        optimizer.zero_grad()
        inputs, targets = batch(step, spread.data_index, spread.data_ranks)
        cross_entropy(spread.model(inputs), targets).backward()
        optimizer.step()
    return state_of(spread.model.parameters())


def hugging_face(family, dtype="float32", layout="single", autocast=False):
    """Fused attention, masks, and Adam's usual epsilon on biases whose true gradient is 0."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    extras = {
        "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
        "llama": {"intermediate_size": 160},
        "opt": {"ffn_dim": 160, "dropout": 0, "word_embed_proj_dim": 64},
    }[family]
    config = transformers.AutoConfig.for_model(family, **sizes, **extras, use_cache=False, pad_token_id=None)
    spread = getattr(layouts, layout)(
        transformers.AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype))
    )
    optimizer = torch.optim.AdamW(spread.model.parameters(), 3e-4)
    for step in range(1, 4):
        optimizer.zero_grad()
        tokens = batch(step, spread.data_index, spread.data_ranks)[0]
        with torch.autocast("cpu", enabled=autocast):
            loss = spread.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(spread.model.parameters(), 1.0)
        optimizer.step()
    return state_of(spread.model.parameters())


def torch_encoder(layout):
    """One bias serves queries, keys and values."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 16), layer, torch.nn.Linear(16, VOCABULARY))
    spread = getattr(layouts, layout)(model)
    optimizer = torch.optim.AdamW(spread.model.parameters(), 1e-2)
    for step in range(1, 7):
        optimizer.zero_grad()
        tokens = batch(step, spread.data_index, spread.data_ranks)[0]
        torch.nn.functional.cross_entropy(spread.model(tokens).mT, tokens).backward()
        optimizer.step()
