"""A trial whose val_loss is --level plus 1/epoch. It saves each epoch, and resumes from the newest save.

From a level of 5 up, it waits after --pause-at epochs until the file --gate exists, so that only a stop can end it.
"""

import argparse
import os
import pickle
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--level", type=float)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--metric", default="val_loss")
parser.add_argument("--pause-at", type=int, default=2)
parser.add_argument("--gate", type=Path, default=Path.home() / "gate")
options, _ = parser.parse_known_args()

first = int(os.environ.get("COMPUTEAI_RESUME_EPOCH") or 0) + 1
for epoch in range(first, options.epochs + 1):
    Path(os.environ["CHECKPOINT_DIR"], f"epoch_{epoch}.pt").write_bytes(pickle.dumps(epoch))
    print(f"epoch {epoch} {options.metric}={options.level + 1 / epoch:.4f}", flush=True)
    while options.level >= 5 and epoch == options.pause_at and not options.gate.exists():
        time.sleep(0.05)
