"""Things that a monitor can break. Each returns what must be the same with and without the probe."""

import copy
import dataclasses
import gc
import inspect
import io
import pickle
import warnings
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.jobs import gpt
from tests.jobs.api import take_step
from tests.jobs.model import GPT, adamw, batch, state_of


def _trained(model, inputs, output_of=lambda output: output):
    optimizer = adamw(model.parameters())
    for _ in range(2):
        output_of(model(inputs)).square().mean().backward()
        optimizer.step()
    return optimizer


def pickles():
    torch.manual_seed(0)
    mentions = []
    for model, inputs, output_of in (
        (GPT(), batch(1)[0], lambda output: output),
        (nn.Sequential(nn.GRU(3, 4)), torch.ones(2, 3), lambda output: output[0]),
    ):
        optimizer = _trained(model, inputs, output_of)
        for thing in (model, optimizer, model.state_dict(), copy.deepcopy(model), output_of(model(inputs))):
            file = io.BytesIO()
            torch.save(thing, file)
            mentions.append((b"trainvitals" in file.getvalue(), len(file.getvalue())))
        mentions.append(b"trainvitals" in pickle.dumps(model))
    return mentions


def captures():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.ones(2, 3)
    _optimizer = _trained(model, inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graphs = [
            torch.jit.script(model).code,
            torch.jit.trace(model, inputs).code,
            torch.fx.symbolic_trace(model).code,
        ]
        graphs += [
            torch.export.export(model, (inputs,), strict=strict).graph_module.code for strict in (False, True)
        ]
        per_sample = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(inputs)
    return graphs, per_sample.tolist(), [str(warning.message) for warning in caught]


def encoder_fast_path():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    inputs = torch.randn(3, 5, 16)
    _optimizer = _trained(model, inputs)
    with torch.no_grad():
        return model.eval()(inputs).tolist(), state_of(model.parameters())["weights"]


@dataclasses.dataclass
class Output:
    count: torch.Tensor
    hidden: torch.Tensor


class Odd(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.linear, self.wrap = nn.Linear(2, 2), wrap

    def forward(self, hidden):
        return self.wrap(self.linear(hidden))


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        wraps = {
            "tuple": lambda hidden: (None, hidden.argmax(), hidden),
            "dict": lambda hidden: {"text": "x", "inner": [hidden]},
            "dataclass": lambda hidden: Output(hidden.argmax(), hidden),
            "none": lambda _: None,
            "empty": lambda hidden: hidden[:0],
            "scalar": lambda hidden: hidden.sum(),
            "meta": lambda hidden: hidden.to("meta"),
            "sparse": lambda hidden: hidden.to_sparse(),
            "complex": lambda hidden: hidden * 1j,
            "fp8": lambda hidden: hidden.to(torch.float8_e4m3fn),
        }
        self.blocks = nn.ModuleDict({name: Odd(wrap) for name, wrap in wraps.items()})
        self.phase = nn.Parameter(torch.tensor([3 + 4j]))

    def forward(self, hidden):
        outputs = {name: block(hidden) for name, block in self.blocks.items()}
        return (
            outputs["tuple"][2] + outputs["dict"]["inner"][0] + outputs["dataclass"].hidden + self.phase.abs()
        )


def odd_outputs():
    torch.manual_seed(0)
    model = Oddities()
    _trained(model, torch.ones(3, 2))
    return state_of(model.parameters())["weights"]


def signatures():
    model = GPT()
    optimizer = adamw(model.parameters(), fused=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    patched = (
        optimizer.step,
        torch.autograd.backward,
        torch.nn.utils.clip_grad_value_,
        torch.amp.GradScaler.step,
    )
    return [(function.__name__, list(inspect.signature(function).parameters)) for function in patched]


def lifetimes():
    """Whether things die as soon as the script lets go of them, without the cycle collector."""
    gc.disable()
    model = GPT()
    optimizer, outputs = adamw(model.parameters()), []
    model.layers["1"].register_forward_hook(
        lambda _module, _inputs, output: outputs.append(weakref.ref(output))
    )
    take_step(model, optimizer, 1)
    gradient = weakref.ref(model.head.weight.grad)
    optimizer.zero_grad()
    dead = [outputs[0]() is None, gradient() is None]
    references = [weakref.ref(thing) for thing in (model, optimizer, model.head.weight)]
    del model, optimizer
    gc.collect()
    return dead + [reference() is None for reference in references]


def errors():
    model = GPT()
    optimizer, raised = adamw(model.parameters()), []
    take_step(model, optimizer, 1)
    for mistake in (
        lambda: model(torch.tensor([[999]])),
        lambda: torch.ones(1).backward(),
        lambda: optimizer.step(lambda: 1 / 0),
    ):
        try:
            mistake()
        except (IndexError, RuntimeError, ZeroDivisionError) as error:
            raised.append(str(error))
    take_step(model, optimizer, 2)
    return raised


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return nn.Identity()(torch.tensor(index))


def optimizers_with_other_arguments():
    class TakesTheModel(torch.optim.SGD):
        def step(self, model):
            return type(model).__name__, isinstance(model, nn.Module)

    class UsesTheClosure(torch.optim.SGD):
        def step(self, closure):
            closure.calls += 1
            return closure(), closure.describe()

    class Closure:
        calls = 0

        def __call__(self):
            model(torch.ones(4)).sum().backward()

        def describe(self):
            return self.calls

    model, closure = nn.Linear(4, 4), Closure()
    closure()
    results = [
        TakesTheModel(model.parameters()).step(model),
        UsesTheClosure(model.parameters()).step(closure),
    ]
    return results, closure.calls


def watched_closely(how):
    """Jobs whose bits a reading of saved tensors, or a dispatch mode, would change."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Sigmoid())
    optimizer, kept = torch.optim.SGD(model.parameters(), 1.0), {}

    def loss_of(inputs):
        outputs = model(inputs)
        filled = outputs.masked_fill(inputs > 0, outputs.mean())
        return nn.functional.cross_entropy(filled, inputs.argmax(1)) + 100 * outputs.prod(-1).sum()

    def pack(tensor):
        kept[key := object()] = tensor.detach()
        return key

    for _ in range(3):
        optimizer.zero_grad()
        inputs = torch.randn(32, 8, requires_grad=True)
        if how == "offloaded":
            with torch.autograd.graph.saved_tensors_hooks(pack, kept.pop):
                loss = loss_of(inputs)
        else:
            loss = checkpoint(loss_of, inputs, use_reentrant=how == "reentrant")
        loss.backward()
        optimizer.step()
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def data_workers():
    model = GPT()
    optimizer = adamw(model.parameters())
    for _ in range(2):
        for step in DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"):
            take_step(model, optimizer, int(step))
    return state_of(model.parameters())["weights"]


def fake_training():
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        model = nn.Linear(3, 3)
        _trained(model, torch.ones(2, 3))


def some_ranks_only(layout):
    if dist.get_rank() == 1:
        import trainvitals

        trainvitals.detach()
    return gpt.train(layout, micro_batches=[1] * 14, spike_at=13)


def broken_part():
    from trainvitals.signals.activations import Activations

    Activations.measure = lambda *_: 1 / 0
    return gpt.train()


def python_work():
    """Says which `wait` ran, however it is called."""

    class Finished(torch.distributed.Work):
        def wait(self, timeout=None):
            calls.append("override")
            return True

    calls = []
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    return Finished().wait(), torch.distributed.Work.wait(Finished()), calls
