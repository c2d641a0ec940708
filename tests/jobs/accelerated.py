"""The GPT on the stand-in device."""

import torch

import trainvitals
from tests.jobs import standin
from tests.jobs.model import GPT, adamw, batch, cross_entropy, state_of


def train(clip=True, lag=2, captured_step=None, stuck=False):
    """The device finishes its work only every `lag` steps."""
    device = standin.install()
    model = GPT().to(device)
    optimizer = adamw(model.parameters(), foreach=False)
    per_step = []
    for step in range(1, 5):
        standin.counts.clear()
        with standin.capture() if step == captured_step else torch.enable_grad():
            inputs, targets = (tensor.to(device) for tensor in batch(step))
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), targets)
            trainvitals.log(doubled=2 * loss, sample_ids=inputs[:2, 0] + 2**40)
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if step % lag == 0 and not (stuck and step > lag):
            standin.catch_up()
        per_step.append(dict(standin.counts))
    weights = [parameter.detach().cpu() for parameter in model.parameters()]
    return {"state": state_of(weights), "counts": per_step}


def weights_on_the_host():
    """As when parameters are offloaded: only the loss shows where the work is done."""
    device = standin.install()
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 5):
        with standin.capture() if step == 3 else torch.enable_grad():
            model(torch.ones(2, 4)).to(device).sum().backward()
            optimizer.step()
        standin.catch_up()
    return str(device)
