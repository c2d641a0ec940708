"""The tiny GPT under DeepSpeed's CPU accelerator."""

import gc
import os
import weakref

import torch
import torch.distributed as dist

from tests.jobs.model import BATCH, GPT, RATE, adamw, batch, cross_entropy, seed_everything, state_of
from tests.support.expect import describe

STEPS, ACCUMULATION = 4, 2
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16 with fp32 gradients": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1, "hysteresis": 1}},
}


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # The shared-memory collective is compiled on first use, and leaves its segments behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It asks for native instructions, but torch computes in half precision without them.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    return deepspeed


def _configuration(zero, precision="fp32"):
    return PRECISIONS[precision] | {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


def _groups(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [{"params": [item for item in trained if (item.dim() > 1) == matrix]} for matrix in (True, False)]


def _gathered(engine, step, signal):
    """Whole tensors, by DeepSpeed's own collectives."""
    from deepspeed import utils

    read = {
        "grad": lambda it: utils.safe_get_full_grad(it) / getattr(engine.optimizer, "loss_scale", 1),
        "param": utils.safe_get_full_fp32_param,
    }[signal]
    return {(step, signal, name): describe(read(item)) for name, item in engine.module.named_parameters()}


def train(
    zero, precision="fp32", overflow_at=None, frozen=False, muon=False, gather=False, save=None, resume=None
):
    deepspeed = import_deepspeed()
    model = GPT()
    model.embed.requires_grad_(not frozen)
    model.head.gain.requires_grad_(not frozen)
    config = _configuration(zero, precision)
    if muon:
        torch._dynamo.config.disable = True
        config["optimizer"] = {"type": "muon", "params": {"lr": RATE}}
    optimizer = {"model_parameters": model.parameters()} if muon else {"optimizer": adamw(_groups(model))}
    engine = deepspeed.initialize(model=model, config=config, **optimizer)[0]
    if resume:
        engine.load_checkpoint(resume)
    seed_everything()
    rank, ranks, steps, tensors = dist.get_rank(), dist.get_world_size(), [], {}
    for step in range(engine.global_steps + 1, STEPS + 1):
        total = 0.0
        for part in range(ACCUMULATION):
            inputs, targets = batch(step, rank * ACCUMULATION + part, ranks * ACCUMULATION)
            loss = cross_entropy(engine(inputs), targets) * (1e6 if step == overflow_at else 1)
            engine.backward(loss)
            total += loss.item() / ACCUMULATION
            if gather and part == ACCUMULATION - 1 and step != overflow_at:
                tensors |= _gathered(engine, step, "grad")
            engine.step()
        steps.append({"loss": total, "norm": float(engine.get_global_grad_norm())})
        if gather:
            tensors |= _gathered(engine, step, "param")
        if save and step == 2:
            engine.save_checkpoint(save)
    state = state_of(getattr(item, "ds_tensor", item) for item in model.parameters())
    references = [weakref.ref(item) for item in (model, engine.optimizer, engine.basic_optimizer)]
    engine.destroy()
    del engine, model, optimizer, loss
    for _ in range(2):
        gc.collect()
    state["alive"] = [reference() is not None for reference in references]
    return {"state": state, "steps": steps, "tensors": tensors}


def pipeline():
    deepspeed = import_deepspeed()
    deepspeed.init_distributed("gloo")
    model = GPT()
    layers = [model.embed, *model.layers.values(), model.norm, model.head]
    module = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=cross_entropy, partition_method="uniform")
    engine = deepspeed.initialize(
        model=module, optimizer=adamw(module.parameters()), config=_configuration({"stage": 1})
    )[0]
    seed_everything()
    for step in range(1, STEPS + 1):
        engine.train_batch(batch(step, part, ACCUMULATION) for part in range(ACCUMULATION))
    return {"state": state_of(module.parameters())}
