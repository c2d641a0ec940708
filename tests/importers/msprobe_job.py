"""Trains under mindstudio-probe's monitor, and saves what plain torch says of the same tensors."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, SPIKE, MICRO_BATCHES = 40, 30, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

    def forward(self, hidden):
        return self.layers(hidden)


def main():
    os.environ["MONITOR_OUTPUT_DIR"] = str(Path("msprobe").absolute())
    from msprobe.pytorch import TrainerMon

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    settings = {
        "targets": {f"layers.{index}": {} for index in range(3)},
        "ops": ["norm", "min", "max", "mean", "zeros", "nans"],
        "ndigits": 10,
        "step_count_per_record": 25,
        **{f"{what}_distribution": True for what in ("xy", "wg", "param", "mv")},
    }
    Path(f"{rank}.json").write_text(json.dumps(settings))
    TrainerMon(f"{rank}.json", params_have_main_grad=False).set_monitor(model, optimizer, MICRO_BATCHES)
    torch.manual_seed(1 + rank)
    seen = []
    for step in range(1, STEPS + 1):
        outputs = []
        for _ in range(MICRO_BATCHES):
            outputs.append(model(torch.randn(16, 8, requires_grad=True)))
            (outputs[-1].square().mean() * (1000 if step == SPIKE else 1)).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad()
        weight = model.layers[0].weight
        state = {"param": weight.detach().clone(), "exp_avg": optimizer.state[weight]["exp_avg"].clone()}
        seen.append({"grad": gradients, "output": torch.cat(outputs).detach(), **state})
    torch.save(seen, f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
