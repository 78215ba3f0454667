"""DistributedDataParallel, on GPUs or CPUs. Resumed, it ends with the same weights as a run left alone.

    computeai run --nodes 2 --gpus-per-node 4 examples/ddp.py --epochs 20

Only the lines that read CHECKPOINT_DIR and COMPUTEAI_RESUME_CHECKPOINT are about computeai.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--samples", type=int, default=8192)
parser.add_argument("--lr", type=float, default=1e-3)
arguments = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Three interleaved spirals.
torch.manual_seed(0)
labels = torch.randint(3, (arguments.samples,))
radius = torch.rand(arguments.samples)
angle = radius * 6 + labels * 2.094 + torch.randn(arguments.samples) * 0.25
points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).to(device)
labels = labels.to(device)

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=arguments.lr)
first_epoch = 0
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    state = torch.load(path, map_location=device)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first_epoch = state["epoch"] + 1
    if rank == 0:
        print(f"resuming from {Path(path).name}")
# With this flag DDP never regroups its buckets, which would change the order of sums after a resume.
parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

for epoch in range(first_epoch, arguments.epochs):
    # Seeded by the epoch, so that the order does not depend on where the job was interrupted.
    order = torch.randperm(arguments.samples, generator=torch.Generator().manual_seed(epoch))
    for batch in order[: len(order) // ranks * ranks][rank::ranks].split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(points[batch]), labels[batch]).backward()
        optimizer.step()
    if rank == 0:
        with torch.no_grad():
            scores = model(points)
        loss, accuracy = nn.functional.cross_entropy(scores, labels), (scores.argmax(1) == labels).float().mean()
        print(f"epoch {epoch} loss={loss:.4f} accuracy={accuracy:.3f}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, Path(os.environ.get("CHECKPOINT_DIR", "."), f"epoch_{epoch}.pt"))

if rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    print("final weights", hashlib.sha256(repr(weights).encode()).hexdigest()[:16])
dist.destroy_process_group()
