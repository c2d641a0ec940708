"""What the archive should hold: one process, float64, plain hooks, and nothing of the product."""

from collections import defaultdict

import torch

from tests.jobs.model import BATCH, GPT, LENGTH, RATE, adamw, batch, cross_entropy
from tests.support.expect import describe


class Witness:
    """Collects the rows of any model. `sites` are the modules whose outputs count, by name."""

    def __init__(self, model, sites, blocks):
        self.model, self.tensors, self.steps = model, {}, []
        self._seen = defaultdict(list)
        for name in sites:
            model.get_submodule(name).register_forward_hook(self._hook(name, name in blocks))

    def _hook(self, name, is_block):
        def record(_module, _inputs, output):
            output = output if isinstance(output, torch.Tensor) else output[0]
            self._seen["activation", name].append(output.detach().clone())
            if is_block and output.requires_grad:
                output.register_hook(
                    lambda gradient: self._seen["activation_grad", name].append(gradient.clone())
                )

        return record

    def watch_residual(self, block, norm, attention, feed_forward):
        def record(name, tensor):
            self._seen["residual", name].append(tensor.detach().clone())

        self.model.get_submodule(norm).register_forward_pre_hook(lambda _, args: record(attention, args[0]))
        self.model.get_submodule(block).register_forward_hook(lambda *args: record(feed_forward, args[2]))

    def before_clipping(self, step, **columns):
        for (signal, name), tensors in self._seen.items():
            self.tensors[step, signal, name] = describe(*tensors, by_token=True)
        self._seen.clear()
        self.weights = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        gradients = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        self.tensors |= {(step, "grad", name): describe(gradient) for name, gradient in gradients.items()}
        self.steps.append({"step": step, "grad_norm": describe(*gradients.values())["norm"], **columns})

    def after_step(self, step, *optimizers):
        for name, parameter in self.model.named_parameters():
            self.tensors[step, "param", name] = describe(parameter)
            for optimizer in optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    if key != "step" and isinstance(value, torch.Tensor):
                        self.tensors[step, key, name] = describe(value)

    def result(self):
        return {"tensors": self.tensors, "steps": self.steps}


def witness_of(model):
    blocks = [f"layers.{index}" for index in model.layers]
    witness = Witness(model, [block + part for block in blocks for part in ("", ".attn", ".mlp")], blocks)
    for block in blocks:
        witness.watch_residual(block, f"{block}.norm2", f"{block}.attn", f"{block}.mlp")
    return witness


def expected(
    data_ranks=1, micro_batches=(1, 1, 1, 1), clip="norm", spike_at=None, divide_loss=True, **model_options
):
    """`divide_loss` is off for a pipeline, which divides the gradients instead."""
    model = GPT(**model_options).double()
    optimizer, witness, local = adamw(model.parameters()), witness_of(model), {}
    for step, parts in enumerate(micro_batches, 1):
        total, sums = 0.0, defaultdict(int)
        for rank in range(data_ranks):
            model.zero_grad()
            for part in range(parts):
                inputs, targets = batch(step, rank * parts + part, data_ranks * parts)
                loss = cross_entropy(model(inputs), targets) * (1000 if step == spike_at else 1)
                loss = loss / parts if divide_loss else loss
                loss.backward()
                total += loss.item() / data_ranks
            for name, parameter in model.named_parameters():
                local[step, "grad_local", name, rank] = describe(parameter.grad)
                sums[parameter] = sums[parameter] + parameter.grad
        for parameter, gradient in sums.items():
            parameter.grad = gradient / data_ranks / (1 if divide_loss else parts)
        witness.before_clipping(step, loss=total, tokens=BATCH * LENGTH, lr=RATE)
        if clip == "norm":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        elif clip == "rarely":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 50.0)
        elif clip == "value":
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
        witness.after_step(step, optimizer)
        for name, parameter in model.named_parameters():
            witness.tensors[step, "update", name] = describe(parameter - witness.weights[name])
    return witness.result() | {"grad_local": local}
