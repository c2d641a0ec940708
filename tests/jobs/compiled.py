"""The GPT under torch.compile."""

import copy
import warnings

import torch
from torch._dynamo.utils import counters

from tests.jobs import layouts
from tests.jobs.gpt import use_checkpointing
from tests.jobs.model import GPT, adamw, batch, cross_entropy, state_of


def _compile(model, scope, **options):
    if scope == "model":
        return torch.compile(model, fullgraph=True, **options)
    for name, block in model.layers.items():
        if scope == "blocks":
            model.layers[name] = torch.compile(block, fullgraph=True, **options)
        elif scope == "blocks_in_place":
            block.compile(fullgraph=True, **options)
    return model


def published(kind, precision):
    """Inductor fuses each architecture differently, so the same bits must be shown on several."""
    import transformers

    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    sizes |= {"num_key_value_heads": 2, "head_dim": 32} if kind == "gemma2" else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, pad_token_id=0, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config).to(
        torch.bfloat16 if precision == "bfloat16" else torch.float32
    )
    optimizer, compiled = adamw(model.parameters()), torch.compile(model, fullgraph=True)
    for step in (1, 2):
        optimizer.zero_grad()
        inputs, targets = batch(step)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            cross_entropy(compiled(input_ids=inputs).last_hidden_state, targets).backward()
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return {
        "state": state_of([*model.parameters(), *gradients]) | {"graphs": counters["stats"]["unique_graphs"]}
    }


def train(
    scope="model",
    backend="inductor",
    precision="float32",
    layout="single",
    checkpointing=None,
    first=None,
    calls=False,
    **options,
):
    # Small enough for DDP to split even this model's graph.
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 4096
    model = GPT().to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    use_checkpointing(model, checkpointing)
    if calls:
        import trainvitals

        model.norm.register_forward_hook(lambda _module, _inputs, output: trainvitals.tap("normed", output))
        model.head.register_forward_hook(lambda _module, _inputs, output: trainvitals.log(top=output.max()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if first == "copy":
            _compile(copy.deepcopy(model), scope, backend=backend)(batch(9)[0])
        model = _compile(model, scope, backend=backend, **options)
        if first == "warm_up":
            model(batch(9)[0])
        spread = getattr(layouts, layout)(model, **{"bucket_cap_mb": 0.01} if layout == "ddp" else {})
        model = spread.model
        optimizer = adamw(model.parameters())

        def loss_of(inputs, targets):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                return cross_entropy(model(inputs), targets)

        def update(inputs, targets):
            optimizer.zero_grad()
            loss_of(inputs, targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        if scope == "loss":
            loss_of = torch.compile(loss_of, fullgraph=True, backend=backend)
        elif scope == "step":
            update = torch.compile(update, backend=backend)
        for step in range(1, 5):
            update(*batch(step, spread.data_index, spread.data_ranks))
    compiler = {"graphs": counters["stats"]["unique_graphs"], "breaks": sum(counters["graph_break"].values())}
    return {
        "state": state_of(model.parameters())
        | compiler
        | {"warnings": sorted({str(item.message) for item in caught})}
    }
