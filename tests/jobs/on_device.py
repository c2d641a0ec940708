"""A small training job on any device, which measures its own gradient norms in float64."""

import contextlib
import os

import torch
from torch.nn.utils import clip_grad_norm_

from tests.jobs.model import GPT, adamw, batch, cross_entropy, seed_everything, state_of
from tests.support.expect import describe

# The first steps use the portable path, while each form of the kernel proves itself.
STEPS = 8


def _start(device, dtype="float32", **optimizer_options):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    model = GPT().to(device, getattr(torch, dtype))
    batches = [[part.to(device) for part in batch(step)] for step in range(STEPS)]
    seed_everything()
    return model, adamw(model.parameters(), **optimizer_options), batches


def _gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def _result(model, device, gradients):
    state = state_of(parameter.cpu() for parameter in model.parameters())
    if device == "cuda":
        state["device_random"] = torch.cuda.get_rng_state().tolist()
    gradients = [{name: gradient.cpu() for name, gradient in step.items()} for step in gradients]
    return {
        "state": state,
        "norms": [describe(*step.values())["norm"] for step in gradients],
        "tensors": {
            (number, "grad", name): describe(gradient)
            for number, step in enumerate(gradients, 1)
            for name, gradient in step.items()
        },
    }


@contextlib.contextmanager
def syncs_raise(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def train(device, dtype="float32", forbid_syncs=False):
    model, optimizer, batches = _start(device, dtype)
    torch.use_deterministic_algorithms(not forbid_syncs, warn_only=True)
    gradients = []
    with syncs_raise(device) if forbid_syncs else contextlib.nullcontext():
        for inputs, targets in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            gradients.append(_gradients(model))
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return _result(model, device, gradients)


def train_in_graph(device, eager_steps, whole_step):
    """Replays forward and backward, and the optimizer if `whole_step`. A CPU repeats the Python instead."""
    on_cuda = device == "cuda"
    model, optimizer, batches = _start(device, capturable=on_cuda)
    torch.use_deterministic_algorithms(True, warn_only=True)
    inputs, targets = (part.clone() for part in batches[0])
    gradients = []

    def recorded():
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        if whole_step:
            optimizer.step()

    def run(work, some_batches):
        for new_inputs, new_targets in some_batches:
            inputs.copy_(new_inputs)
            targets.copy_(new_targets)
            work()
            gradients.append(_gradients(model))
            if not whole_step:
                optimizer.step()

    if not on_cuda:
        run(recorded, batches)
        return _result(model, device, gradients)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(recorded, batches[:eager_steps])
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        recorded()
    run(graph.replay, batches[eager_steps:])
    return _result(model, device, gradients)
