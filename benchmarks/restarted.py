"""The script of benchmarks/restart.py: `light` imports next to nothing, and `torch` trains with DDP.

`stubborn` is as light, and ignores SIGTERM.
Each rank loads the latest checkpoint, makes a step, and writes down when. The ranks then wait, and use no CPU.
"""

import os
import sys
import time

kind, folder = sys.argv[1:]
rank = int(os.environ["SLURM_PROCID"])
saves = f"{folder}/checkpoints"
epoch = len(os.listdir(saves))
latest = f"{saves}/epoch_{epoch - 1}.pt"
following = f"{saves}/epoch_{epoch}.pt"


def write_down(name, text):
    with open(f"{folder}/{name}-{rank}", "w") as file:
        file.write(text)


def wait_for_the_others():
    """Wait until the benchmark has seen every rank's step, so that what follows slows down no rank's start."""
    write_down("stepped", f"{os.getpid()} {time.time()}\n")
    with open(f"{folder}/gate-{rank}") as gate:
        gate.read()


def train_lightly():
    if epoch:
        with open(latest) as file:
            assert file.read() == str(epoch - 1)
    wait_for_the_others()
    if rank == 0:
        with open(following, "w") as file:
            file.write(str(epoch))
    write_down("saved", "\n")
    time.sleep(3600)


def train_with_torch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["SLURM_NTASKS"]))
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters())
    if epoch:
        state = torch.load(latest)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(torch.randn(16, 512)).square().mean().backward()
    optimizer.step()
    wait_for_the_others()
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, following)
    write_down("saved", "\n")
    # The last rank is the one that is killed. The others meet its death in a collective, as they would in training.
    if rank == dist.get_world_size() - 1:
        time.sleep(3600)
    dist.barrier()


if kind == "stubborn":
    import signal

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(f"epoch {epoch}")
if kind == "torch":
    train_with_torch()
else:
    train_lightly()
