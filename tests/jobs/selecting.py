"""Jobs whose settings change while they run, and one that makes collective calls of its own."""

import inspect
import os
import time

import torch
import torch.distributed as dist
from torch.distributed import all_reduce

from tests.jobs.model import GPT, adamw, batch, cross_entropy, state_of
from tests.support.processes import eventually, trainvitals
from trainvitals_daemon.ingest.status import ask


def _step(model, optimizer, step):
    inputs, targets = batch(step)
    optimizer.zero_grad()
    cross_entropy(model(inputs), targets).backward()
    optimizer.step()


def changed(commands, deaf_until=0, compiled=False, steps=8):
    """Rank 0 runs each `trainvitals set` after step 2. Rank 1 hears of none before step `deaf_until`."""
    from trainvitals.hooks import state

    rank, model = dist.get_rank() if dist.is_initialized() else 0, GPT()
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer, answers = adamw(model.parameters()), []
    run = torch.compile(model, backend="aot_eager") if compiled else model
    endpoint, ticket = os.environ["TRAINVITALS_ENDPOINT"], os.environ["TRAINVITALS_TICKET"]
    for step in range(1, steps + 1):
        if rank == 1 and step == 1 and deaf_until:
            state.session.sender.take_changes = list
        elif rank == 1 and step == deaf_until:
            del state.session.sender.take_changes
        _step(run, optimizer, step)
        if step == 2 and rank == 0:
            eventually(
                lambda: any(it.ticket == ticket and it.steps == 2 for it in ask(endpoint, 30).attempts)
            )
            answers = [trainvitals("set", *it, "--endpoint", endpoint, check=False) for it in commands]
            time.sleep(0.3)
        if dist.is_initialized():
            dist.barrier()
    return [(answer.returncode, answer.stdout + answer.stderr) for answer in answers]


def _line():
    return inspect.currentframe().f_back.f_lineno


def communicates():
    model, rank = GPT(), dist.get_rank()
    optimizer, calls = adamw(model.parameters()), {}
    for step in (1, 2):
        model(batch(step)[0]).sum().backward()
        own = torch.arange(6.0) + 10 * rank
        summed, gathered, spread, late, never = (
            own.clone(),
            torch.empty(12),
            own.clone(),
            own.clone(),
            own.clone(),
        )
        calls["sum"] = all_reduce(summed) or _line()
        calls["gather"] = dist.all_gather(list(gathered.chunk(2)), own) or _line()
        calls["broadcast"] = dist.broadcast(spread, 1) or _line()
        work, calls["late"] = dist.all_reduce(late, dist.ReduceOp.MAX, async_op=True), _line()
        work.wait()
        late.zero_()
        work, calls["never"] = dist.all_reduce(never, async_op=True), _line()
        work.get_future().wait()
        calls["send"] = _line(), dist.recv(spread, 0) if rank else dist.send(own, 1)
        optimizer.step()
    return {"state": state_of(model.parameters()), "lines": calls | {"send": calls["send"][0]}}


def intercepted():
    """The function modes in force within attention on each step, and afterwards."""
    model, modes = GPT(), []
    model.layers["0"].attn.q.register_forward_hook(
        lambda *_: modes.append(torch._C._len_torch_function_stack())
    )
    optimizer = adamw(model.parameters())
    for step in (1, 2):
        _step(model, optimizer, step)
    return modes, torch._C._len_torch_function_stack()


def example(steps):
    """The example's own model and loop, in the process group that the lab has made."""
    from examples import recurrent_moe

    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    recurrent_moe.main(steps)
