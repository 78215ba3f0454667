"""What the probe costs a training script, and what many files cost the supervisor. Jobs run as local processes."""

import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support import CHECKOUT, User

STEP = 0.005
# One job runs a script in turn with the probe and without. Each run prints the seconds that it measured.
IN_TURN = """
import json, os, subprocess, sys, time
rounds, *command = sys.argv[1:]
times = {"probe": [], "bare": []}
for _ in range(int(rounds)):
    for name, variables in (("probe", {}), ("bare", {"COMPUTEAI_PROBE": ""})):
        began = time.perf_counter()
        printed = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True).stdout.split()
        times[name].append(float(printed[-1]) if printed else time.perf_counter() - began)
print(json.dumps(times))
"""
# The model is tiny, so that the machine's noise does not hide microseconds.
TIMED = """
import time, torch
marks = []

def report():
    blocks = [(later - earlier) / 20 for earlier, later in zip(marks[::20], marks[20::20])]
    print(sorted(blocks)[len(blocks) // 10])
"""
LOOPS = {
    "PyTorch": """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5000):
    marks.append(time.perf_counter())
    model(torch.ones(4)).backward()
    optimizer.step()
report()
""",
    "Lightning": """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        marks.append(time.perf_counter())
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_checkpointing=False, logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4000, 4)))
report()
""",
    "the Trainer": """
import transformers
class Net(torch.nn.Linear):
    def forward(self, x):
        marks.append(time.perf_counter())
        return {"loss": super().forward(x).sum()}
settings = transformers.TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True,
                                          save_strategy="no", logging_strategy="no", disable_tqdm=True)
transformers.Trainer(Net(4, 1), settings, train_dataset=[{"x": torch.ones(4)}] * 3000).train()
report()
""",
}
MANY_FILES = """
import os, pickle, sys
is_first = os.environ["COMPUTEAI_ATTEMPT"] == "1"
for number in range(200_000 if is_first else 0):
    path = os.environ["JOB_OUTPUT_DIR"] + "/" + sys.argv[1].format(number, number // 1000)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        pickle.dump(1, file)
sys.exit(is_first)
"""


def in_turn(user, rounds, *command):
    """Return the least time with the probe, and without."""
    user.write("in_turn.py", IN_TURN)
    name = user.run("--wait", "--env", "OMP_NUM_THREADS=1", "in_turn.py", rounds, *command, name=f"j{time.time_ns()}")
    times = json.loads(user.log(name=name["name"]))
    return min(times["probe"]), min(times["bare"])


def steps(user):
    for library, loop in LOOPS.items():
        user.write("loop.py", TIMED + loop)
        ours, bare = in_turn(user, 5, CHECKOUT / ".venv-heavy/bin/python", "loop.py")
        measured = f"{(ours - bare) * 1e6:.0f} µs more: {(ours - bare) / STEP:.2%} of 5 ms"
        print(f"| A step of {library} | {ours * 1e6:.0f} µs | {bare * 1e6:.0f} µs | {measured} | 1% |", flush=True)


def starts(user):
    parses = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--resume'); parser.parse_args()"
    for what, code in (("Python's start", "pass"), ("The same, and parsing a resume option", parses)):
        ours, bare = in_turn(user, 40, sys.executable, "-c", code)
        measured = f"{(ours - bare) * 1000:.1f} ms more"
        print(f"| {what} | {ours * 1000:.1f} ms | {bare * 1000:.1f} ms | {measured} | 20 ms |", flush=True)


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
        print(f"| The supervisor beside 200,000 files `{name}` | | | {peak:.0f} MB | 60 MB |", flush=True)
        user("rm", "job", "--yes")


if __name__ == "__main__":
    print("| What | With the probe | Without | Measured | Target, at most |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        someone = User(Path(folder))
        for part in (steps, starts, memory):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(someone)
