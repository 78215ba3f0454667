"""What the probe costs a training script, and what many files cost the supervisor. Jobs run as local processes."""

import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from tests.support import CHECKOUT, User

STEP = 0.005
# Each of these two runs as a job, and prints pairs of times: with the probe, and without.
STARTS_IN_TURN = """
import json, os, subprocess, sys, time

def timed(variables):
    began = time.perf_counter()
    subprocess.run(sys.argv[1:], env=os.environ | variables, check=True)
    return time.perf_counter() - began

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(json.dumps([(timed({}), timed({"COMPUTEAI_PROBE": ""})) for _ in range(100)]))
"""
# The machine's speed drifts by more than the probe costs, so two live scripts take turns on one core.
STEPS_IN_TURN = """
import json, os, sys
from subprocess import PIPE, Popen

def start(variables):
    # The two scripts cannot both listen on the job's port.
    variables["MASTER_PORT"] = "0"
    return Popen(sys.argv[1:], env=os.environ | variables, stdin=PIPE, stdout=PIPE, bufsize=0)

def timed(script):
    script.stdin.write(b"\\n")
    return float(script.stdout.readline())

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
pairs = []
for _ in range(5):
    with start({}) as ours, start({"COMPUTEAI_PROBE": ""}) as bare:
        blocks = [(timed(ours), timed(bare)) for _ in range(140)]
        ours.kill()
        bare.kill()
    pairs += blocks[20:]
print(json.dumps(pairs))
"""
# The model is tiny, so that the machine's noise does not hide microseconds.
TIMED = """
import sys, time, torch

# What the libraries log must not mix with the times.
times, sys.stdout = sys.stdout, sys.stderr

def blocks_of_steps():
    while True:
        input()
        began = time.perf_counter()
        yield from range(20)
        print((time.perf_counter() - began) / 20, file=times, flush=True)

steps = blocks_of_steps()
"""
LOOPS = {
    "PyTorch": """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(5000, 4)):
    next(steps)
    model(batch).backward()
    optimizer.step()
""",
    "Lightning": """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        next(steps)
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_checkpointing=False, logger=False,
                            enable_model_summary=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4000, 4)))
""",
    "the Trainer": """
import transformers
class Net(torch.nn.Linear):
    def forward(self, x):
        next(steps)
        return {"loss": super().forward(x).sum()}
settings = transformers.TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True,
                                          save_strategy="no", logging_strategy="no", disable_tqdm=True)
transformers.Trainer(Net(4, 1), settings, train_dataset=[{"x": torch.ones(4)}] * 3000).train()
""",
}
MANY_FILES = """
import os, pickle, sys
is_first = os.environ["COMPUTEAI_ATTEMPT"] == "1"
for number in range(100_000) if is_first else range(100_000, 200_000):
    path = os.environ["JOB_OUTPUT_DIR"] + "/" + sys.argv[1].format(number, number // 1000)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        pickle.dump(1, file)
sys.exit(is_first)
"""


def in_turn(user, driver, *command):
    """Return the median time with the probe and without, and the median of the pairs' differences."""
    name = f"j{time.time_ns()}"
    user.write("in_turn.py", driver)
    user.run("--wait", "--env", "OMP_NUM_THREADS=1", "in_turn.py", *command, name=name)
    pairs = json.loads(user.log(name=name).splitlines()[-1])
    with_probe, without = zip(*pairs, strict=True)
    return median(with_probe), median(without), median(ours - bare for ours, bare in pairs)


def steps(user):
    for library, loop in LOOPS.items():
        user.write("loop.py", TIMED + loop)
        ours, bare, more = in_turn(user, STEPS_IN_TURN, CHECKOUT / ".venv-heavy/bin/python", "loop.py")
        measured = f"{more * 1e6:.0f} µs more: {more / STEP:.2%} of 5 ms"
        print(f"| A step of {library} | {ours * 1e6:.0f} µs | {bare * 1e6:.0f} µs | {measured} |", flush=True)


def starts(user):
    parses = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--resume'); parser.parse_args()"
    for what, code in (("Python's start", "pass"), ("The same, and parsing a resume option", parses)):
        ours, bare, more = in_turn(user, STARTS_IN_TURN, sys.executable, "-c", code)
        print(f"| {what} | {ours * 1000:.1f} ms | {bare * 1000:.1f} ms | {more * 1000:.1f} ms more |", flush=True)


def memory(user):
    user.write("many.py", MANY_FILES)
    for pattern in ("d{1}/{0:06}.pt", "epoch_{0}.pt", "model_seed{0}_epoch_1.pt"):
        user.run("--retries", 1, "many.py", pattern)
        receipt = json.loads((user.folder("job") / "requests/1.receipt.json").read_text())
        status, peak = Path(f"/proc/{receipt['processes'][0]['pid']}/status"), 0
        with suppress(FileNotFoundError, ProcessLookupError):
            while found := re.search(r"VmHWM:\s+(\d+)", status.read_text()):
                peak = int(found[1]) / 1024
                time.sleep(0.02)
        user.wait()
        name = pattern.replace("{0:06}", "N").replace("{0}", "N").replace("{1}", "K")
        print(f"| The supervisor beside 200,000 files `{name}` | | | {peak:.0f} MB |", flush=True)
        user("rm", "job", "--yes")


if __name__ == "__main__":
    print("| What | With the probe | Without | Measured |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        someone = User(Path(folder))
        del someone.environ["COMPUTEAI_EXPORT_SECONDS"]  # The probe then also looks for a model to export.
        for part in (steps, starts, memory):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(someone)
