"""Accelerate, with no `accelerate launch` and no configuration file.

computeai run --nodes 2 --gpus-per-node 4 examples/accelerate_loop.py
"""

import os
import sys

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
batches = torch.utils.data.DataLoader(torch.randn(2560, 8), 64)
model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters()), batches)
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    accelerator.load_state(path)
    print(f"resuming from {os.path.basename(path)}")

for epoch in range(int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1, int(sys.argv[1]) if sys.argv[1:] else 20):
    for points in batches:
        optimizer.zero_grad()
        loss = (model(points) - points.sum(1, keepdim=True).sin()).square().mean()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.save_state(f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}")
    accelerator.wait_for_everyone()
    print(f"epoch {epoch} loss={loss:.5f}")
print(f"final sum {sum(weight.sum() for weight in model.parameters()):.5f} of {accelerator.num_processes} ranks")
accelerator.end_training()
