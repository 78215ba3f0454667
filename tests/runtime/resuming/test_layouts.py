"""The files that public training projects save, in jobs whose saves the probe sees.

The expected readings in layouts.jsonl are model-labelled. checkpoints/test_layouts.py reads the same files with no job.
"""

import json
from pathlib import Path

import pytest

from computeai_hpc.jobs.status import results
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder

HERE = Path(__file__).parent
LAYOUTS = [json.loads(line) for line in (HERE / "layouts.jsonl").read_text().splitlines()]


def reading(history):
    """Return what the second attempt was given, and what is listed as torn, by the names that the layouts use."""

    def short(path):
        path = path.replace(f"{history.task.checkpoints}/", "$CHECKPOINT_DIR/")
        return path.removeprefix(f"{history.task.cwd}/")

    path, epoch = json.loads(history.attempts[1].folder.log(0).read_text())
    listed = results.checkpoints(history)
    star = next((one for one in listed if one.resumes), None)
    assert (star and star.path) == path
    assert history.attempts[1].set_aside == []
    return path and short(path), epoch and int(epoch), star and star.step, [short(c.path) for c in listed if c.problem]


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_the_probe_each_is_read_rightly_and_nothing_is_moved(user, ranks):
    for name in ("replay.py", "layouts.jsonl"):
        user.write(name, (HERE / name).read_bytes())
    tasks = [task for task, layout in enumerate(LAYOUTS) if layout["ranks"] == ranks]
    options = ["--ntasks", ranks, "--retries", 1, "--no-register", "--max-parallel", 4]
    job = user.run("--wait", *options, "--array", ",".join(map(str, tasks)), "replay.py", "{task}")
    (folder,) = user.home.glob(f"**/jobs/{job['id']}")
    wrong = {}
    for task in tasks:
        layout = LAYOUTS[task]
        path, epoch, step, torn = found = reading(TaskRecords(JobFolder(folder), task))
        is_right = path in layout["starred"] and torn == layout["torn"] and layout["step"] in ("any", step)
        if not is_right or epoch not in layout["epoch"]:
            wrong[layout["id"]] = found
    assert wrong == {}
