"""A script that has never heard of computeai, and overwrites one checkpoint file.

After an interruption its --resume is filled in, since the file holds the optimizer's state.

    computeai run examples/plain_torch.py
"""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--resume")
arguments = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(32768, 16)
targets = inputs.sum(1, keepdim=True).sin()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
done = 0
if arguments.resume:
    state = torch.load(arguments.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]

for epoch in range(done + 1, arguments.epochs + 1):
    for x, y in zip(inputs.split(32), targets.split(32), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"Epoch {epoch}/{arguments.epochs} loss: {loss:.4f}")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, "checkpoint.pth.tar")
