"""Send the supervisor samples of GPUs, as this rank's launcher would on a node whose GPUs can be read.

The file "percents" in the output folder says what the GPUs do. Each sample covers a minute, so hours pass in seconds.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

PERCENTS = Path(os.environ["JOB_OUTPUT_DIR"], "percents")


def save(*_):
    Path(os.environ["CHECKPOINT_DIR"], "epoch_1.bin").write_text("weights")
    sys.exit(0)


def send(channel, seconds, percents):
    gpus = [{"id": str(index), "index": index, "percent": percent} for index, percent in enumerate(percents)]
    sample = {"type": "usage", "host": "node", "seconds": seconds, "cpus": 1, "memory": 1, "gpus": gpus}
    report = json.dumps({"type": "sampled", "sample": sample, "is_staging": False})
    channel.write(f"@computeai 0.{report}\n".encode())


if os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
with open(f"/proc/{os.getppid()}/fd/1", "wb", buffering=0) as to_supervisor:
    print("sampling", flush=True)
    for minute in range(10_000):
        text = PERCENTS.read_text() if PERCENTS.exists() else ""
        send(to_supervisor, 60 * minute, list(map(int, (text or sys.argv[1]).split(","))))
        time.sleep(0.1)
