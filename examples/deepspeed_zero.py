"""ZeRO stage 2, in which each rank saves its own shard of the optimizer.

computeai run --nodes 2 --gpus-per-node 4 deepspeed examples/deepspeed_zero.py
"""

import argparse
import os

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("epochs", type=int, nargs="?", default=20)
parser.add_argument("--local_rank", type=int, required=True)
arguments = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
settings = {"train_micro_batch_size_per_gpu": 64, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=settings)
first = 0
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    first = engine.load_checkpoint(*os.path.split(path))[1]["epoch"] + 1
    print(f"resuming from {os.path.basename(path)}")

for epoch in range(first, arguments.epochs):
    generator = torch.Generator().manual_seed(1000 * epoch + engine.global_rank)
    for points in torch.randn(20, 64, 8, generator=generator).to(engine.device):
        loss = (engine(points) - points.sum(1, keepdim=True).sin()).square().mean()
        engine.backward(loss)
        engine.step()
    engine.save_checkpoint(os.environ["CHECKPOINT_DIR"], client_state={"epoch": epoch})
    print(f"epoch {epoch} loss={loss:.5f}")
print(f"final sum {sum(weight.sum() for weight in model.parameters()):.5f} of {engine.world_size} ranks")
