"""Hugging Face's Trainer, Accelerate and PEFT, used as their guides use them."""

import os

import torch
import torch.distributed as dist

from tests.jobs.deepspeed_engine import import_deepspeed
from tests.jobs.model import (
    BATCH,
    GPT,
    LENGTH,
    RATE,
    VOCABULARY,
    WIDTH,
    adamw,
    batch,
    cross_entropy,
    seed_everything,
    state_of,
)
from tests.jobs.reference import Witness

STEPS = 4
SENTENCES = [
    "The loss fell for an hour and then, without warning, it doubled.",
    "Nobody had looked at the gradients of the third layer since Monday.",
    "A learning rate that suits one model may well ruin the next one.",
    "She restarted the job from the last checkpoint and went back to bed.",
]


def _keep_local():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def _trainer(model, rows, **options):
    from transformers import Trainer, TrainingArguments

    arguments = {"output_dir": "out", "save_strategy": "no", "train_sampling_strategy": "sequential"}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    settings = TrainingArguments(**arguments | quiet | options)
    return Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:2])


def _outcome(trainer):
    log = [row for row in trainer.state.log_history if "loss" in row]
    return {"state": state_of(trainer.model.parameters()), "log": log}


def fine_tune():
    _keep_local()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = [tokenizer(sentence)["input_ids"][:12] for sentence in SENTENCES]
    rows = [{"input_ids": item, "labels": item} for item in tokens]
    trainer = _trainer(model, rows, max_steps=3, per_device_train_batch_size=2)
    trainer.train()
    return _outcome(trainer) | {"parameters": [name for name, _ in model.named_parameters()]}


def _llama(lora):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, use_cache=False, **sizes)
    )
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "down_proj"]
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False)
    )


def _trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train(accumulation=1, lora=False, zero=None, resume=None, **options):
    _keep_local()
    if zero:
        import_deepspeed()
        automatic = ("gradient_accumulation_steps", "gradient_clipping", "train_micro_batch_size_per_gpu")
        options["deepspeed"] = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": zero}}
    model, ranks = _llama(lora), dist.get_world_size() if dist.is_initialized() else 1
    tokens = torch.cat([batch(step)[0] for step in range(1, STEPS + 1)])
    trainer = _trainer(
        model,
        [{"input_ids": row, "labels": row} for row in tokens],
        learning_rate=RATE,
        adam_epsilon=1e-2,
        max_steps=STEPS,
        lr_scheduler_type="constant",
        per_device_train_batch_size=BATCH // ranks // accumulation,
        gradient_accumulation_steps=accumulation,
        **options,
    )
    trainer.train(resume_from_checkpoint=resume)
    return _outcome(trainer)


def expected(data_ranks=1, lora=False):
    """The same steps in a plain float64 loop. Each rank's loss is a mean over its own samples."""
    model = _llama(lora).double()
    plain = model.get_base_model() if lora else model
    blocks = [f"model.layers.{index}" for index in range(2)]
    witness = Witness(
        plain, [block + part for block in blocks for part in ("", ".self_attn", ".mlp")], blocks
    )
    optimizer = adamw(_trainable(model), weight_decay=0)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        total = 0.0
        for tokens in batch(step)[0].chunk(data_ranks):
            loss = cross_entropy(model(tokens).logits[:, :-1], tokens[:, 1:])
            loss.backward()
            total += loss.item() / data_ranks
        for parameter in _trainable(model):
            parameter.grad /= data_ranks
        witness.before_clipping(step, loss=total, tokens=BATCH * LENGTH, lr=RATE)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        witness.after_step(step, optimizer)
    return witness.result()


def accelerate(accumulation):
    _keep_local()
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = GPT()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    seed_everything()
    rank, ranks, norms = accelerator.process_index, accelerator.num_processes, []
    for step in range(1, STEPS + 1):
        for part in range(accumulation):
            inputs, targets = batch(step, rank * accumulation + part, ranks * accumulation)
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(inputs), targets))
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 1.0)))
                optimizer.step()
                optimizer.zero_grad()
    return {"state": state_of(model.parameters()), "norms": norms}
