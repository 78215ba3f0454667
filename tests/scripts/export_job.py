"""Train for four epochs, of which the second is the best. The argument says how the script, or its export, ends."""

import os
import signal
import sys
import time

import numpy
import torch

HOW = sys.argv[1]
os.environ["SCRIPT_PID"] = str(os.getpid())  # As a global that `forward` reads, it would make each attempt's model new.
FOLDER = os.environ["CHECKPOINT_DIR"]


class Net(torch.nn.Linear):
    def forward(self, x):
        while HOW == "hang" and os.getpid() != int(os.environ["SCRIPT_PID"]):
            time.sleep(1)
        return super().forward(x).tanh()


def main():
    net = Net(4, 3)
    start = int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1
    if start:
        net.load_state_dict(torch.load(os.environ["COMPUTEAI_RESUME_CHECKPOINT"]))
    for epoch in range(start, 4):
        net(torch.randn(8, 4)).sum().backward()
        net.weight.data -= 0.01 * net.weight.grad
        print(f"epoch {epoch} val_loss {abs(epoch - 1) + 0.5}")
        torch.save(net.state_dict(), f"{FOLDER}/epoch_{epoch}.pt")
        numpy.save(f"answer_{epoch}.npy", net(torch.arange(8.0).reshape(2, 4)).detach())
        if HOW == "pause" and epoch == 2 and not start:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            print("pausing")
            signal.pause()


main()
if HOW == "raise":
    raise ValueError("it went wrong")
sys.exit(3 if HOW == "exit" else 0)
