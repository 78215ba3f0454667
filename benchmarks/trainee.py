"""The script of benchmarks/faults.py. As careful scripts do, it finds its own latest checkpoint."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

folder, trouble = Path(sys.argv[1]), sys.argv[2]
rank = int(os.environ["SLURM_PROCID"])
first_run = not (folder / f"ran-{rank}").exists()
(folder / f"ran-{rank}").touch()
saves = folder / "checkpoints"
saves.mkdir(exist_ok=True)


def save(epoch, length=None):
    if rank == 0:
        name = "ckpt.pkl" if trouble == "in-place" else f"epoch_{epoch}.pkl"
        (saves / name).write_bytes(pickle.dumps({"epoch": epoch, "weights": bytes(999)})[:length])


if trouble == "saves":
    signal.signal(signal.SIGTERM, lambda *_: (save(epoch), sys.exit(0)))
latest = max(saves.glob("*.pkl"), default=None)
start = pickle.loads(latest.read_bytes())["epoch"] + 1 if latest and trouble != "forgets" else 0
for epoch in range(start, 5):
    if epoch == 3 and first_run:
        if trouble in ("torn", "in-place"):
            save(epoch, 100)
        (folder / "stuck").touch()
        if trouble == "exits" or (trouble == "crashes" and rank == 1):
            raise ValueError("the loss is not a number")
        time.sleep(3600)
    time.sleep(1)
    print(f"epoch {epoch} loss=0.5", flush=True)
    if rank == 0:
        with (folder / "trained").open("a") as trained:
            trained.write(f"{epoch}\n")
    save(epoch)
(folder / "done").touch()
