"""torchtitan's own Trainer and Llama, on the CPU and with the tests' data."""

import dataclasses
import os
import zlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from tests.jobs.model import BATCH, LENGTH, RATE, WIDTH, batch, cross_entropy, seed_everything, state_of
from tests.jobs.reference import Witness

STEPS, LAYERS = 3, 2
# The rate rises over all the steps, so that a stale one would show.
RATES = [RATE * step / STEPS for step in range(1, STEPS + 1)]


def _use_cpu():
    """It asks its device for a name and for memory figures, and for nothing else that the CPU lacks."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda _: "cpu"
    torch.cpu.get_device_properties = lambda _: SimpleNamespace(total_memory=1)
    torch.cpu.memory_stats = lambda _: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None


def _sizes():
    from torchtitan.models.llama3 import TransformerModelArgs

    return TransformerModelArgs(dim=WIDTH, n_layers=LAYERS, n_heads=2, vocab_size=64, multiple_of=8)


def _initialise(model):
    """The same weights in every layout."""
    for name, parameter in model.named_parameters():
        seed = zlib.crc32(name.replace("._checkpoint_wrapped_module", "").encode())
        whole = 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)) + (
            "norm" in name
        )
        if isinstance(parameter, DTensor):
            whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements)
        parameter.detach().copy_(whole)


def train(data_ranks=1, tensor=1, pipeline=1, checkpointing="none"):
    _use_cpu()
    from torchtitan.config import JobConfig
    from torchtitan.protocols import train_spec
    from torchtitan.train import Trainer

    llama = train_spec.get_train_spec("llama3")
    tiny = dataclasses.replace(
        llama, model_args={"tiny": _sizes()}, build_tokenizer_fn=None, build_dataloader_fn=None
    )
    train_spec.register_train_spec("tiny", tiny)
    config = JobConfig()
    config.model.name = config.model.flavor = "tiny"
    config.debug.seed, config.metrics.log_freq = 0, 1
    config.optimizer.lr, config.optimizer.eps = RATE, 1e-2
    config.training.steps = config.lr_scheduler.warmup_steps = STEPS
    config.training.seq_len, config.training.mixed_precision_param = 2 * LENGTH, "float32"
    config.training.global_batch_size, config.training.local_batch_size = BATCH, BATCH // data_ranks // 2
    config.parallelism.tensor_parallel_degree = tensor
    config.parallelism.pipeline_parallel_degree = pipeline
    config.activation_checkpoint.mode = checkpointing
    trainer = Trainer(config)
    (model,) = trainer.model_parts
    _initialise(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Gloo has no sum that multiplies first.
            module.set_force_sum_reduction_for_comms(True)
    log = []
    trainer.metrics_processor.log = lambda step, loss, _, norm, **__: log.append({"loss": loss, "norm": norm})
    seed_everything()
    first = 2 * (dist.get_rank() // tensor % data_ranks)
    for trainer.step in range(1, STEPS + 1):
        parts = (batch(trainer.step, first + part, 2 * data_ranks) for part in range(2))
        trainer.train_step(({"input": inputs}, targets) for inputs, targets in parts)
    # Mesh dimensions of size 1 get groups that communicate, and count, nothing.
    for group in list(dist.distributed_c10d._world.pg_map):
        if dist.get_backend(group) == "fake":
            dist.destroy_process_group(group)
    return {"state": state_of(model.parameters()), "log": log}


def expected():
    """The same model in a plain float64 loop."""
    _use_cpu()
    from torchtitan.models.llama3 import Transformer

    model = Transformer(_sizes())
    _initialise(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.double()
    blocks = [f"layers.{index}" for index in range(LAYERS)]
    parts = [block + part for block in blocks for part in ("", ".attention", ".feed_forward")]
    witness = Witness(model, parts, blocks)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-2, weight_decay=0.1)
    for step, rate in enumerate(RATES, 1):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = rate
        inputs, targets = batch(step)
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        witness.before_clipping(step, loss=loss.item(), tokens=BATCH * LENGTH, lr=rate)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        witness.after_step(step, optimizer)
    return witness.result()
