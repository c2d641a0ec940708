"""Loops in which one forward, one backward and one step do not simply follow each other."""

import atexit
import contextlib
import copy
import gc
import os
import threading
import time
import weakref

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import trainvitals
from tests.support.expect import describe


class Script:
    """Keeps the rows that `steps` should have."""

    def __init__(self):
        self.steps = []

    def backward(self, model, factor=1.0):
        loss = model(torch.randn(32, 4)).sub(1).square().mean() * factor
        loss.backward()
        return loss.item()

    def record(self, loss, *models):
        norm = describe(*(p.grad for model in models for p in model.parameters()))["norm"]
        self.steps.append({"step": len(self.steps) + 1, "loss": loss, "grad_norm": norm})

    def iterate(self, model, optimizer):
        optimizer.zero_grad()
        self.record(self.backward(model), model)
        optimizer.step()


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def adam(model, rate=1e-5):
    return torch.optim.Adam(model.parameters(), rate)


def second_model_later(script):
    kept = []
    for count in (5, 20):
        kept.append((model := network(), optimizer := adam(model)))
        for _ in range(count):
            script.iterate(model, optimizer)


def two_optimizers_made_up_front(script):
    model = network()
    for optimizer in [adam(model)] * 5 + [torch.optim.SGD(model.parameters(), 1e-3)] * 20:
        script.iterate(model, optimizer)


def shared_encoder(script):
    encoder, heads = nn.Linear(4, 4), [network(), network()]
    tasks = [nn.Sequential(encoder, head) for head in heads]
    optimizers = list(map(adam, tasks))
    for _ in range(4):
        loss, gradients = 0, []
        for task, optimizer, counted in zip(tasks, optimizers, (tasks[0], heads[1]), strict=True):
            optimizer.zero_grad()
            loss += script.backward(task)
            gradients += [parameter.grad.clone() for parameter in counted.parameters()]
            optimizer.step()
        script.steps.append(
            {"step": len(script.steps) + 1, "loss": loss, "grad_norm": describe(*gradients)["norm"]}
        )


def numbered_outer_loop(script):
    model = network()
    optimizer = adam(model)
    for iteration in range(1, 5):
        trainvitals.set_step(iteration)
        for _ in range(3):
            script.iterate(model, optimizer)


def gradient_surgery(script):
    model = network()
    optimizer = adam(model)
    for _ in range(4):
        loss, tasks = 0, []
        for factor in (10, 1):
            optimizer.zero_grad()
            loss += script.backward(
                nn.Sequential(model, nn.Identity() if factor == 1 else nn.Softsign()), factor
            )
            tasks.append([parameter.grad for parameter in model.parameters()])
        for parameter, first, second in zip(model.parameters(), *tasks, strict=True):
            parameter.grad = first + second
        script.record(loss, model)
        optimizer.step()


def skipped_by_hand(script):
    model = network()
    optimizer = adam(model)
    for step in range(1, 8):
        trainvitals.set_step(step)
        optimizer.zero_grad()
        script.record(script.backward(model, 1e4 if step == 4 else 1), model)
        if clip_grad_norm_(model.parameters(), 1.0) < 100:
            optimizer.step()


def delayed_actor(script):
    critic, actor = network(), network(16)
    for_critic, for_actor = adam(critic), adam(actor, 2e-5)
    for step in range(1, 81):
        script.iterate(critic, for_critic)
        if step % 5 == 0:
            loss = script.steps.pop()["loss"]
            for_actor.zero_grad()
            script.record(loss + script.backward(actor, 20), critic, actor)
            for_actor.step()


def attack_between_steps(script):
    model = network()
    optimizer = adam(model)
    for _ in range(3):
        script.iterate(model.train(), optimizer)
        for _ in range(5):
            script.backward(model.eval())


def clipper_only_for_its_norm(script):
    model = network()
    optimizer = adam(model)
    for step in range(1, 8):
        optimizer.zero_grad()
        script.record(script.backward(model), model)
        if step % 3 == 0:
            clip_grad_norm_(model.parameters(), float("inf"))
        for parameter in model.parameters():
            parameter.grad.mul_(0.01)
        optimizer.step()


def thousands_of_micro_batches(script):
    model = network()
    optimizer = adam(model)
    for _ in range(2):
        optimizer.zero_grad()
        script.record(sum(script.backward(model, 1e-3) for _ in range(1500)), model)
        optimizer.step()


def discarded_iterations(script):
    model = nn.Sequential(nn.Embedding(9, 4), network())
    optimizer = adam(model)
    for turn, factor in enumerate([1, 1, 5, 1, 1, 1, float("nan"), float("nan"), 1, 1, 7, 1]):
        optimizer.zero_grad()
        loss = model(torch.randint(9, (32,))).sub(1).square().mean() * factor
        loss.backward()
        if factor == 1:
            script.record(loss.item(), model)
            if turn > 6:
                clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()


def accumulated_through_data(script):
    model = network()
    optimizer = adam(model)
    for _ in range(3):
        loss, sums = 0, [torch.zeros_like(parameter) for parameter in model.parameters()]
        for _ in range(3):
            optimizer.zero_grad()
            loss += script.backward(model)
            sums = [total + parameter.grad for total, parameter in zip(sums, model.parameters(), strict=True)]
        for total, parameter in zip(sums, model.parameters(), strict=True):
            parameter.grad.data.copy_(total)
        script.record(loss, model)
        optimizer.step()


def stuck_on_nan():
    model = network()
    optimizer = adam(model)
    Script().iterate(model, optimizer)
    for _ in range(1500):
        optimizer.zero_grad()
        Script().backward(model, float("nan"))


def losses_scaled_together(script):
    models, scaler = [network(), network()], torch.amp.GradScaler("cpu")
    optimizers = list(map(adam, models))
    for _ in range(3):
        losses = [model(torch.randn(32, 4)).square().mean() for model in models]
        for loss, optimizer in zip(scaler.scale(losses), optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            scaler.step(optimizer)
        scaler.update()
        script.record(sum(losses).item(), *models)


def optimizer_raises_after_its_closure(script):
    class Fragile(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            if turn == 2:
                raise MemoryError
            script.record(loss, model)

    def closure():
        optimizer.zero_grad()
        return script.backward(model)

    model = network()
    optimizer = Fragile(model.parameters())
    for turn in range(6):  # noqa: B007
        with contextlib.suppress(MemoryError):
            optimizer.step(closure)


def file_name_that_is_not_utf8(script):
    model = network()
    optimizer = adam(model)
    for _ in range(3):
        trainvitals.log(sample_ids=[name := os.fsdecode(b"caf\xe9.jpg")], **{name: 1})
        script.iterate(model, optimizer)


def ends_within_a_long_step(script):
    model = network()
    optimizer = adam(model)
    script.iterate(model, optimizer)
    for _ in range(1500):
        script.backward(model)


def run(name):
    script = Script()
    globals()[name](script)
    return {"steps": script.steps}


def resumed_with_a_rarely_used_parameter():
    model = network()
    optimizer = adam(model)
    for parameter, count in zip(model.parameters(), (3.0, 12.0, 12.0, 12.0), strict=True):
        optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter]["step"] = torch.tensor(count)
    Script().iterate(model, optimizer)


def logs_its_batch(when):
    model = network()
    optimizer = adam(model)
    trainvitals.log(val_loss=1)
    for step in range(1, 5):
        if when == "before":
            trainvitals.log(sample_ids=[step], tokens=step)
        Script().iterate(model, optimizer)
        if when == "after":
            trainvitals.log(sample_ids=[step], tokens=step)
        else:
            trainvitals.log(sample_ids=[-1], tokens=100)
        with torch.no_grad():
            model.eval()(torch.ones(4))
        model.train()
        trainvitals.log(val_loss=step)


def short_last_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer, inputs = adam(model, 1e-3), torch.randn(1025, 20)
    labels = (inputs @ torch.randn(20, 5)).argmax(1)
    for step, chosen in enumerate((it for _ in range(50) for it in torch.randperm(1025).split(32)), 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs[chosen]), labels[chosen])
        (loss * (100 if step == 1600 else 1)).backward()
        optimizer.step()


def never_steps():
    from trainvitals.cycle import journal
    from trainvitals.hooks import state

    journal._MAX_PENDING, journal._MAX_FORWARDS = 64, 100
    model = network()
    optimizer = adam(model)
    Script().iterate(model, optimizer)
    for _ in range(1000):
        Script().backward(model)
    return max(state.session.journal.draft.lengths())


def clipped_per_layer():
    model = network()
    optimizer = adam(model)
    Script().backward(model)
    for layer in (model[0], model[2]):
        clip_grad_norm_(layer.parameters(), 0.01)
    optimizer.step()


def fresh_model_with_larger_gradients():
    script = Script()
    for factor in (1, 1000):
        optimizer = adam(model := network())
        for _ in range(20):
            optimizer.zero_grad()
            script.backward(model, factor)
            optimizer.step()


def two_threads():
    """They take turns, an iteration each. Returns what the first saw."""
    scripts, turn = [Script(), Script()], threading.Barrier(2)

    def train(number):
        optimizer = adam(model := network())
        for tick in range(10):
            turn.wait()
            if tick % 2 == number:
                scripts[number].iterate(model, optimizer)
        turn.wait()

    other = threading.Thread(target=train, args=(1,))
    other.start()
    train(0)
    other.join()
    return {"steps": scripts[0].steps}


class Keeper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.online, self.average = model, copy.deepcopy(model).requires_grad_(False)


def hidden_model(how):
    optimizer = adam(model := network())
    _keeper = Keeper(model)
    if how == "frozen heap":
        gc.freeze()
        nn.Identity()(torch.ones(1))
    else:
        trainvitals.set_step(1)
    Script().iterate(model, optimizer)


def frozen_weights_die_with_the_model():
    model = network()
    model[0].requires_grad_(False)
    optimizer = adam(model[2])
    Script().backward(model)
    optimizer.step()
    weight = weakref.ref(model[0].weight)
    del model
    return weight() is None


def taps_outside_the_model():
    optimizer = adam(model := network())
    output = model(torch.ones(3, 4))
    trainvitals.tap("aside", output.exp())
    with torch.no_grad():
        trainvitals.tap("0", torch.ones(2))
    output.sum().backward()
    optimizer.step()
    trainvitals.tap("afterwards", output)
    with torch.no_grad():
        trainvitals.tap("evaluated", model(torch.ones(3, 4)))


def ended_while_saving():
    optimizer = adam(model := network())
    Script().iterate(model, optimizer)
    time.sleep(0.3)
    trainvitals.log(val_loss=0.5)
    atexit._clear()


def restarted(optimizer_count=0, skip=False, given=()):
    optimizer = adam(model := network())
    model(torch.ones(1, 4))
    for parameter in model.parameters() if optimizer_count else ():
        optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter]["step"] = torch.tensor(float(optimizer_count))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(1, 5):
        if step in given:
            trainvitals.set_step(step)
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1, 4)).sum() * (torch.inf if skip and step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
