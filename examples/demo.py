"""`make demo`: train on two local ranks, interrupt the job, and see it resume."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def computeai(line):
    print(f"\n$ computeai {line}", flush=True)
    subprocess.run(["computeai", *shlex.split(line)], check=True)


def ask(command):
    return json.loads(subprocess.check_output(["computeai", command, "demo", "--json"]))


with tempfile.TemporaryDirectory() as workspace:
    os.environ |= {"COMPUTEAI_SITE": "local", "COMPUTEAI_WORKSPACE": workspace, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    os.chdir(Path(__file__).parent)
    computeai("run --name demo --ntasks-per-node 2 --keep-last 3 ddp.py --epochs 12 --samples 32768")
    try:
        while not any(checkpoint["epoch"] >= 3 for checkpoint in ask("checkpoints")):
            if ask("status")["state"] not in ("PENDING", "RUNNING"):
                computeai("why demo")
                sys.exit(1)
            time.sleep(0.1)
        for line in ("requeue demo", "logs -f demo", "why demo", "checkpoints demo", "metrics demo --plot"):
            computeai(line)
        sys.exit(ask("status")["state"] != "COMPLETED")
    finally:
        subprocess.run(["computeai", "cancel", "demo"], stdout=subprocess.DEVNULL, check=False)
