"""One save that several ranks report, as those that Lightning starts itself do."""

import pytest

from computeai_hpc.runtime.probe_events.events import ProbedProcess, Save
from computeai_hpc.runtime.probe_events.writes import Writes, stamp_of


@pytest.mark.parametrize("earlier_file", [None, (3, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rank_that_joins_after_the_file_was_written_does_not_undo_the_save(tmp_path, earlier_file, order):
    path = tmp_path / "best.ckpt"
    path.write_text("weights")
    same = {"path": str(path), "library": "Lightning", "round": ("program", 4)}
    saves = [
        (ProbedProcess(1, "0-100"), Save(time=1, replaces=earlier_file, layout="layout-a", **same)),
        (ProbedProcess(1, "0-101"), Save(time=2, replaces=stamp_of(str(path)), layout="", **same)),
    ]
    writes = Writes()
    for process, save in saves[::order]:
        writes.add(process, save)
    found = writes.find(str(path))
    assert (found.save.layout, found.replaces) == ("layout-a", earlier_file)
