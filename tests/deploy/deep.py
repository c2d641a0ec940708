"""A model of 126 layers, with one bad step."""

import time

import torch
from torch import nn

LAYERS, WIDTH, STEPS, SPIKE = 126, 8, 20, 15

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, norm_first=True) for _ in range(LAYERS))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for step in range(1, STEPS + 1):
        (model(torch.randn(4, 2, WIDTH)).square().mean() * (1000 if step == SPIKE else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # So that it spans several scrapes on any machine.
        time.sleep(0.1)
