"""What trainvitals is compared with. Each attaches itself to a job."""

import json
import os
from pathlib import Path

import torch


def _watch(job, measure, finish=lambda: None):
    """Gives `measure` the tensors that trainvitals reads at interval 1."""

    def after_forward(_module, _inputs, output, is_block):
        measure([output.detach()])
        if is_block:
            output.register_hook(lambda gradient: measure([gradient]))

    for name in job.blocks + job.parts:
        hook = lambda *arguments, name=name: after_forward(*arguments, name in job.blocks)  # noqa: E731
        job.model.get_submodule(name).register_forward_hook(hook)
    parameters = list(job.model.parameters())

    @torch.no_grad()
    def after_step(optimizer, *_):
        measure([parameter.grad for parameter in parameters])
        measure(parameters)
        for key in ("exp_avg", "exp_avg_sq"):
            measure([optimizer.state[parameter][key] for parameter in parameters])
        finish()

    job.optimizer.register_step_post_hook(after_step)


def careful_hook(job):
    """Norm, min, max, mean, zeros and NaNs from torch's own reductions, with one host read a step."""
    floats, counts = [], []

    def measure(tensors):
        floats.extend(torch._foreach_norm(tensors))
        for tensor in tensors:
            floats.extend((*tensor.aminmax(), tensor.sum()))
            counts.extend((tensor.count_nonzero(), tensor.isnan().count_nonzero()))

    def finish():
        for values in (floats, counts):
            torch.stack(values).tolist()
            values.clear()

    _watch(job, measure, finish)


def one_read(job):
    """The limit on large tensors: one sum() over the same bytes."""

    def measure(tensors):
        for tensor in tensors:
            (tensor if tensor.dtype == torch.float32 else tensor.view(torch.float32)).sum()

    _watch(job, measure)


def msprobe(job):
    """Writes its files to the current folder."""
    os.environ["MONITOR_OUTPUT_DIR"] = str(Path("msprobe").absolute())
    from msprobe.pytorch import TrainerMon

    settings = {
        "targets": {
            name: {}
            for name in [
                *job.blocks,
                *job.parts,
                *(n for n, _ in job.model.named_children() if n != "layers"),
            ]
        },
        "ops": ["norm", "min", "max", "mean", "zeros", "nans"],
        **dict.fromkeys(
            ("xy_distribution", "wg_distribution", "param_distribution", "mv_distribution"), True
        ),
    }
    Path("msprobe.json").write_text(json.dumps(settings))
    job.monitor = TrainerMon("msprobe.json", params_have_main_grad=False)
    job.monitor.set_monitor(job.model, job.optimizer, job.shape.micro_batches)
