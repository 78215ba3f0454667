"""Answers on disk, and the one version that is made of them."""

import os
import signal
import sys
from itertools import count

import pytest

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.inference import journal, publish
from computeai_hpc.storage.inference.records import InferenceFolder, InferencePlan, ModelSettings, RowSource
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.workspace.layout import Workspace


def lines(first, stop):
    return b"".join(b'{"id":"%d","error":null}\n' % number for number in range(first, stop))


def write(folder, shard, first, data):
    with journal.begin(folder, shard, first) as file:
        file.write(data)


def test_torn_lines_and_an_attempt_that_lives_on(tmp_path):
    write(tmp_path, 1, 0, lines(0, 3) + b'{"id":"3","err')
    write(tmp_path, 1, 3, lines(3, 5) + b"\0\0" + lines(6, 8))
    write(tmp_path, 1, 5, lines(5, 12))
    write(tmp_path, 1, 10, lines(10, 14))
    write(tmp_path, 1, 15, lines(15, 20))
    write(tmp_path, 11, 0, lines(50, 90))
    assert b"".join(journal.read(tmp_path, 1)) == lines(0, 14)


def make_finished_job(root):
    workspace = Workspace(root)
    workspace.prepare()
    folder = InferenceFolder(workspace.job("job"))
    folder.path.mkdir(parents=True)
    for shard in range(2):
        write(folder.path, shard, 0, lines(shard * 5, shard * 5 + 5))
        files.replace(folder.finished(shard), 5)
    plan = InferencePlan(
        dataset="out", job="out", model="m@1", data="d@1", durable=str(root), shards=2, batch_size=1, python="",
        source=RowSource(root="", manifest=""), settings=ModelSettings(path="", format="", inputs=[], outputs=[]),
    )  # fmt: skip
    return folder, plan, VersionStore(workspace, "datasets")


def publish_in_child(folder, plan, step, number):
    """Publish in a process that gets a signal just before one of its operations on files."""
    pid = os.fork()
    if pid:
        return pid, os.waitpid(pid, os.WUNTRACED)[1]
    steps = count()

    def interrupt(event, _):
        if (event == "open" or event.startswith("os.")) and event != "os.kill" and next(steps) == step:
            os.kill(os.getpid(), number)

    status = 1
    try:
        sys.addaudithook(interrupt)
        publish.publish_if_finished(folder, plan)
        status = 0
    finally:
        os._exit(status)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "overtaken"])
def test_one_whole_version_wherever_a_shard_is_interrupted(tmp_path, number):
    for step in count():
        folder, plan, store = make_finished_job(tmp_path / str(step))
        pid, status = publish_in_child(folder, plan, step, number)
        for version in store.versions("out"):
            assert (store.path(version) / publish.RESULTS).read_bytes() == lines(0, 10)
        assert str(publish.publish_if_finished(folder, plan)) == "out@1"
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGCONT)
            assert os.waitpid(pid, 0)[1] == 0
        assert [version.number for version in store.history("out")] == [1]
        assert (store.links / "out" / publish.RESULTS).read_bytes() == lines(0, 10)
        assert not list(folder.path.glob("*.jsonl"))
        if status == 0:
            break
    assert step > 30


def test_no_version_while_rows_are_missing(tmp_path):
    folder, plan, store = make_finished_job(tmp_path)
    folder.finished(0).unlink()
    assert publish.publish_if_finished(folder, plan) is None
    files.replace(folder.finished(0), 6)
    with pytest.raises(ComputeAIError, match="answers to 5 of its 6 rows"):
        publish.publish_if_finished(folder, plan)
    assert store.latest("out") is None
