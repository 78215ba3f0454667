"""Small training scripts, which are interrupted where they call pause()."""

import pickle
import textwrap
from pathlib import Path

from tests.support import until

# A pickle stands in for torch.save, so that these scripts start at once.
PRELUDE = """\
import os, pickle, signal, sys, time
CK, OUT = os.environ["CHECKPOINT_DIR"], os.environ["JOB_OUTPUT_DIR"]
ATTEMPT = int(os.environ["COMPUTEAI_ATTEMPT"])

def given():
    return os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"), int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1

def save(value, path, whole=True):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(pickle.dumps(value)[: None if whole else -3])
    time.sleep(0.02)  # Files that are written in turn get different times.

def load(path):
    with open(path, "rb") as file:
        return pickle.load(file)

def pause(attempts=1):
    if ATTEMPT <= attempts:
        print("pausing")
        signal.pause()

"""


def start(user, script, *options, words=(), name="job"):
    user.write("script.py", PRELUDE + textwrap.dedent(script))
    user.run("--no-register", *options, "script.py", *words, name=name)


def interrupt(user, attempt=1, name="job"):
    user.until_logged("pausing", attempt=attempt, name=name)
    user("requeue", name)


def interrupted(user, script, *options, words=()):
    """Run a script, interrupt it once, and return the completed job."""
    start(user, script, *options, words=words)
    interrupt(user)
    return user.wait()


def forecast(user, text):
    """Wait until the forecast has this text, and return the job."""
    return until(lambda: text in ((job := user.status())["restart"] or "") and job, 60)


def load_model(path):
    return pickle.loads(Path(path).read_bytes())


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
