"""Megatron-Core's GPTModel with its own schedules, data parallelism and optimizers, moved to the CPU."""

import contextlib
import functools
import gc
import re
import weakref
import zlib

import torch
import torch.distributed as dist

from tests.jobs.model import BATCH, LENGTH, RATE, WIDTH, adamw, batch, seed_everything, state_of
from tests.jobs.reference import Witness

STEPS, MICRO_BATCHES, LAYERS, EXPERTS = 3, 2, 4, 4


def _pretend_cuda():
    """Megatron names its device in many places, but computes with ordinary operations."""

    def on_cpu(make):
        return lambda *args, device=None, **kwargs: make(*args, **kwargs)

    torch.tensor, torch.zeros = on_cpu(torch.tensor), on_cpu(torch.zeros)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda self: self
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: (
        plain_type(self, *to) if to else plain_type(self).replace("torch.", "torch.cuda.")
    )
    # Its small fused functions would each be compiled.
    torch._dynamo.config.disable = True
    from megatron.core import tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    # The router reads this name, which exists only with Transformer Engine.
    moe_utils.te_general_gemm = None
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()


def _start(tensor=1, pipeline=1, expert=1, chunks=None, experts=False, dtype=torch.float32):
    _pretend_cuda()
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sizes = {
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": pipeline,
        "virtual_pipeline_model_parallel_size": chunks,
        "expert_model_parallel_size": expert,
    }
    parallel_state.initialize_model_parallel(**sizes)
    routing = {
        "num_moe_experts": EXPERTS,
        "moe_token_dispatcher_type": "allgather",
        "moe_router_load_balancing_type": "none",
    }
    return TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=not experts,
        use_cpu_initialization=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        deallocate_pipeline_outputs=pipeline > 1,
        **sizes | (routing if experts else {}),
    )


def _model(config, chunk=None):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    model = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts),
        vocab_size=64,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(False, chunk),
        post_process=parallel_state.is_pipeline_last_stage(False, chunk),
        share_embeddings_and_output_weights=True,
        vp_stage=chunk,
    )
    for name, parameter in model.named_parameters():
        _initialise(parameter, _whole_name(model, name), config.tensor_model_parallel_size)
    return model


def _whole_name(model, name):
    """As the model on one rank calls it."""
    if block := re.match(r"decoder\.layers\.(\d)", name):
        layer = model.get_submodule(block[0])
        name = name.replace(block[0], f"decoder.layers.{layer.layer_number - 1}")
        name = re.sub(
            r"(?<=local_experts\.)\d", lambda it: str(layer.mlp.local_expert_indices[int(it[0])]), name
        )
    return name.replace("output_layer", "embedding.word_embeddings")


def _initialise(parameter, name, tensor):
    """The same weights in every layout."""
    from megatron.core import parallel_state

    shape, split = list(parameter.shape), getattr(parameter, "tensor_model_parallel", False)
    if split:
        shape[parameter.partition_dim] *= tensor
    whole = 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    whole += "norm.weight" in name
    if split:
        whole = whole.chunk(tensor, parameter.partition_dim)[parallel_state.get_tensor_model_parallel_rank()]
    parameter.data.copy_(whole)


def _forward(model, inputs, targets):
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(inputs, torch.arange(LENGTH).expand_as(inputs), mask, labels=targets)


def expected(data_ranks=1, experts=False):
    """The whole model on one rank, in a plain loop."""
    model = _model(_start(experts=experts))
    blocks = [f"decoder.layers.{index}" for index in range(LAYERS)]
    parts = [block + part for block in blocks for part in ("", ".self_attention", ".mlp")]
    optimizer, witness = adamw(model.parameters(), weight_decay=0), Witness(model, parts, blocks)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        total, count = 0.0, data_ranks * MICRO_BATCHES
        for part in range(count):
            loss = _forward(model, *batch(step, part, count)).mean() / MICRO_BATCHES
            loss.backward()
            total += loss.item() / data_ranks
        for parameter in model.parameters():
            parameter.grad /= data_ranks
        witness.before_clipping(step, loss=total, tokens=BATCH * LENGTH, lr=RATE)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        witness.after_step(step, optimizer)
    for (_, _, name), row in witness.tensors.items():
        # The keys' bias has no gradient but rounding, which is exactly zero only by chance.
        if name.endswith("linear_qkv.bias"):
            del row["zeros"]
    return witness.result()


def with_torch_optimizer():
    """Only the model is Megatron's. Each rank clips by the whole model's norm, which it works out itself."""
    model = _model(_start(tensor=2))
    optimizer = adamw(model.parameters(), weight_decay=0)
    seed_everything()
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for part in range(MICRO_BATCHES):
            (_forward(model, *batch(step, part, MICRO_BATCHES)).mean() / MICRO_BATCHES).backward()
        squares = sum(
            item.grad.pow(2).sum() / (1 if getattr(item, "tensor_model_parallel", False) else 2)
            for item in model.parameters()
        )
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squares.sqrt())
        optimizer.step()
    return {"state": state_of(model.parameters())}


def _wrap(config, distributed):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer.module import Float16Module

    chunks = config.virtual_pipeline_model_parallel_size
    models = [_model(config, chunk) for chunk in (range(chunks) if chunks else [None])]
    if config.fp16 or config.bf16:
        models = [Float16Module(config, model) for model in models]
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed)
    models = [DistributedDataParallel(config, buffers, model) for model in models]
    settings = OptimizerConfig(
        lr=RATE,
        adam_eps=1e-2,
        weight_decay=0.0,
        clip_grad=1.0,
        fp16=config.fp16,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        initial_loss_scale=256.0,
        loss_scale_window=1,
        hysteresis=1,
        use_distributed_optimizer=distributed,
    )
    return models, get_megatron_optimizer(settings, models)


def _forward_step(factor, batches, model):
    return _forward(model, *next(batches)), lambda losses: (losses.mean() * factor, losses.mean().item())


def train(distributed=False, dtype="float32", overflow_at=None, **layout):
    config = _start(dtype=getattr(torch, dtype), **layout)
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    models, optimizer = _wrap(config, distributed)
    config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads
    first = parallel_state.get_data_parallel_rank() * MICRO_BATCHES
    count = parallel_state.get_data_parallel_world_size() * MICRO_BATCHES
    seed_everything()
    norms = []
    for step in range(1, STEPS + 1):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        parts = [batch(step, first + part, count) for part in range(MICRO_BATCHES)]
        get_forward_backward_func()(
            forward_step_func=functools.partial(_forward_step, 1e6 if step == overflow_at else 1),
            data_iterator=[iter(parts) for _ in models],
            model=models,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH // count,
        )
        norms.append(optimizer.step()[1])
    state = state_of([parameter for model in models for parameter in model.parameters()])
    # Megatron's own hooks keep the model alive, but only the config holds the optimizer.
    reference = weakref.ref(optimizer.chained_optimizers[0].optimizer)
    optimizer = config.grad_scale_func = None
    gc.collect()
    assert reference() is None
    return {"state": state, "norms": norms}
