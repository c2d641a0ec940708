"""An ordinary training script, with no mention of trainvitals in its code.

trainvitals run -- torchrun --standalone --nproc-per-node 2 examples/train.py --fsdp --spike-at 25
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY, WIDTH, LENGTH = 100, 64, 32

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--fsdp", action="store_true", help="use FSDP2 rather than DDP")
parser.add_argument("--spike-at", type=int, help="multiply this step's loss by 1,000")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(3)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
if options.fsdp:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

torch.manual_seed(1 + dist.get_rank())
for step in range(1, options.steps + 1):
    tokens = torch.randint(VOCABULARY, (8, LENGTH))
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (7 * tokens + 1) % VOCABULARY)
    if step == options.spike_at:
        loss = loss * 1000
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    norm = norm.full_tensor() if options.fsdp else norm
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.4f} grad_norm {norm.item():.8g}", flush=True)
dist.destroy_process_group()
