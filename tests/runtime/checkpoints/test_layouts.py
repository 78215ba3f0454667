"""The files that public training projects save, read by their names alone. No job is started."""

import json
from pathlib import Path

import pytest

from tests.runtime.resuming import replay
from tests.runtime.task import Task

LAYOUTS = [json.loads(line) for line in Path(replay.__file__).with_name("layouts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout["id"])
def test_each_is_read_rightly_and_nothing_is_moved(tmp_path, layout):
    def as_in_layout(path):
        return path.replace(str(task.checkpoints), "$CHECKPOINT_DIR").removeprefix(f"{task.cwd}/")

    task = Task(tmp_path, ranks=layout["ranks"])
    for entry in layout["files"]:
        task.make_newest(replay.write_entry(entry, task.path))
    choice, set_aside = task.restart()
    point = choice.point
    assert set_aside == []
    assert (point and as_in_layout(point.path)) in layout["starred"]
    assert layout["step"] in ("any", point and point.step)
    # Without the probe, nothing may show that `last` and a numbered file are of one save.
    assert (point and point.epoch) in [*layout["epoch"], None]
    assert [as_in_layout(save.path) for save in task.catalog().all() if save.problem] == layout["torn"]
