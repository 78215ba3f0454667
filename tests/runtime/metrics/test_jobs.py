"""Metrics of jobs that really run: their files, their sources, and a loss that becomes NaN."""

import math
import os
import signal
import struct

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.metrics import log_files, merging
from computeai_hpc.runtime.metrics.rows import MetricsRun
from tests.runtime.resuming.support import interrupt, start
from tests.support import until


def of_csv(tmp_path, content, name="log.csv", is_closed=True):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = merging.table(merging.surviving([MetricsRun(log_files.read_csv(str(tmp_path / name), is_closed))]), None)
    return [(row.epoch, row.values) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "epoch,loss,note\n0,0.5,a\n1,0.25,b",
        '\ufeff"Epoch", Loss\r\n0, 0.5\r\n\r\n1, 0.25\r\n',
        "epoch;loss\n0;0,5\nepoch;loss\n1;0,25\n",
        'epoch,loss\n0,"0,5"\n1,"0,25"\n',
        "Run of 3 May\nepoch,loss\n0,0.5\n1,0.25\n",
        "Run of 3 May, by me\n\nepoch\tloss\n0\t0,5\n1\t2,5e-1\n".encode("utf-16"),
        ",epoch,loss\n0,0.0,50%\n1,1.0,tensor(0.25)\n",
        "epoch,metric,value\n0,loss,0.5\n1,loss,0.25\n",
        "epoch,loss\n0,0.5\n1,0.9\n2,0.8\n1,0.25\n",
    ],
)
def test_csv_logs_as_people_save_them(tmp_path, content):
    assert of_csv(tmp_path, content) == [(0, {"loss": 0.5}), (1, {"loss": 0.25})]


def test_a_line_that_may_be_half_written_is_left_out(tmp_path):
    assert of_csv(tmp_path, "epoch,loss\n0,0.5\n1,0.", is_closed=False) == [(0, {"loss": 0.5})]


@pytest.mark.parametrize("column", ["phase", "type"])
def test_a_column_keeps_the_splits_apart(tmp_path, column):
    assert of_csv(tmp_path, f"epoch,{column},loss\n0,train,0.5\n0,val,0.7\n") == [(0, {"loss": 0.5, "val_loss": 0.7})]


def test_no_row_of_an_evaluation_by_picture_is_taken_for_the_whole(tmp_path):
    assert of_csv(tmp_path, "epoch,image,loss\n1,a.png,0.9\n1,b.png,0.1\n2,a.png,0.8\n2,b.png,0.2\n", "val.csv") == []


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("epoch,loss,acc\n1,0.5,0.5\n2,,0.1\n", {"loss": None, "acc": 0.1}),
        ("epoch,loss,test_acc\n1,0.5,\n2,,0.9\n", {"test_acc": 0.9}),
    ],
)
def test_an_empty_cell_is_nan_where_the_loss_was_due(tmp_path, content, last):
    assert of_csv(tmp_path, content)[-1] == (2, last)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch,loss\n0,0,5\n", "line 2: it has more values"),
        ("epoch,loss,loss\n0,0.5,0.7\n", "two columns are called loss"),
        ('epoch,loss\n0,"1,234"\n', "decimal comma or a thousands"),
        ('epoch,loss\n0,"0.5\n1,0.4\n', "line 2: a quote"),
        ("epoch,loss,note\n0,0.5,süß\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_csv_logs_that_are_ambiguous(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        of_csv(tmp_path, content)


def test_files_keep_the_splits_apart_and_one_that_cannot_be_read_is_named(user):
    script = """
        open("train.csv", "w").write("epoch,loss\\n1,0.9\\n2,0.5")
        open("val.csv", "w").write("epoch,loss\\n1,1.0\\n2,1.2")
        open("broken.csv", "w").write('epoch,acc\\n1,"0.5')
        open("predictions.csv", "w").write('id,text\\n1,"open')
        print("epoch 1 loss=7")
        """
    start(user, script, "--wait")
    assert [(row["loss"], row["val_loss"]) for row in user.json("metrics", "job")] == [(0.9, 1.0), (0.5, 1.2)]
    said, work = user("metrics", "job").stderr, user.folder("work")
    assert f"From {work}/train.csv, {work}/val.csv." in said
    assert f"Not read: {work}/broken.csv, line 2" in said and "predictions" not in said
    assert user.json("metrics", "job", "--source", "printed")[0]["loss"] == 7


def event(step, tag, value):
    """A record of an event file. Its checksums are not read."""
    scalar = b"\x0a" + bytes([len(tag)]) + tag.encode() + b"\x15" + struct.pack("<f", value)
    summary = b"\x0a" + bytes([len(scalar)]) + scalar
    record = b"\x09" + struct.pack("<d", 1e9) + bytes([0x10, step, 0x2A, len(summary)]) + summary
    return struct.pack("<QI", len(record), 0) + record + bytes(4)


def test_event_files_that_are_cut_short_or_damaged(user):
    user.write("train", event(1, "loss", 0.9) + event(2, "loss", 0.5) + event(3, "loss", 0.1)[:-9])
    user.write("val", event(2, "loss", 0.7))
    user.write("other", b"\xff" * 40)
    copy = "for x in train val other; do mkdir -p runs/$x; cp $x runs/$x/events.out.tfevents.1.node; done"
    user.run("--wait", "sh", "-c", copy)
    assert [(row["step"], row["loss"], row.get("val_loss")) for row in user.json("metrics", "job")] == [
        (1, 0.9, None),
        (2, 0.5, 0.7),
    ]
    assert "other/events.out.tfevents.1.node is damaged" in user("metrics", "job").stderr


def test_rows_past_the_checkpoint_are_gone_as_soon_as_the_script_has_loaded_it(user):
    script = """
        path, first = given()
        if path:
            load(path)
        pause(2 * bool(path))
        for epoch in range(first, 6):
            print(f"epoch {epoch + 1} loss=1")
            if epoch < 3:
                save(epoch, f"{CK}/epoch_{epoch}.pt")
        pause()
        """
    start(user, script)
    interrupt(user)
    until(lambda: [row["epoch"] for row in user.json("metrics", "job")] == [1, 2, 3], 30)


@pytest.mark.parametrize("how", ["print(f'epoch {epoch} loss={loss}')", "log.write(f'{epoch},{loss}\\n')"])
def test_a_loss_that_becomes_nan_is_shown_and_warned_of(user, how):
    script = f"""
        log = open("log.csv", "a", buffering=1)
        log.write("epoch,loss\\n")
        for epoch in range(4):
            loss = 0.5 if epoch < 2 else float("nan")
            {how}
        while not os.path.exists("go"):
            time.sleep(0.1)
        """
    start(user, script)
    warning = "Its loss has been NaN or infinite since epoch 2."
    until(lambda: warning in user("status", "job").stdout)
    (user.folder("work") / "go").touch()
    assert warning in user("wait", "job").stderr and warning in user("why", "job").stdout
    assert user("metrics", "job").stdout.split()[-6:] == ["1", "0.5", "2", "NaN", "3", "NaN"]
    assert user.json("metrics", "job")[-1]["loss"] is None
    assert math.isnan(float(user("metrics", "job", "--csv").stdout.split(",")[-1]))


def test_a_loss_that_recovers_leaves_no_warning(user):
    user.run("--wait", "printf", "step 1 loss=nan\\nstep 2 loss=0.5 best_loss=inf")
    assert user.status()["warnings"] == []


def test_a_flood_of_lines_loses_no_epoch_and_is_reported(user):
    script = """
        for epoch in range(3):
            for _ in range(200):
                sys.stdout.write(f"epoch {epoch} [1/9] loss=0.9 lr=0.1\\n" * 1000)
            print(f"epoch {epoch} mean loss 0.{epoch + 1}\\nval loss 1.{epoch}")
            sys.stdout.write("fetched another object from the store\\n" * 200_000)
        """
    start(user, script, "--wait")
    assert [(row["loss"], row["val_loss"]) for row in user.json("metrics", "job")] == [(0.1, 1), (0.2, 1.1), (0.3, 1.2)]
    assert "Only some lines of" in user("metrics", "job").stderr


@pytest.mark.parametrize("recorded", [0, 2, 4])
def test_the_lines_that_a_killed_launcher_had_not_read_are_not_lost(user, recorded):
    code = """
        import os, time
        for epoch in range(4):
            print(f"epoch {epoch} loss={4 - epoch}")
        print("launcher", os.getppid())
        time.sleep(600)
        """
    user.run(user.write("loop.py", code))
    until(lambda: len(user.json("metrics", "job")) == 4 and "launcher" in user.log())
    os.kill(int(user.log().split()[-1]), signal.SIGKILL)
    assert user.wait(state="FAILED")["cause"] == "lost"
    parsed = user.folder("job") / "tasks/0/attempts/1/parsed-0.jsonl"
    parsed.write_text("".join(parsed.read_text().splitlines(keepends=True)[:recorded]))
    assert [(row["epoch"], row["loss"]) for row in user.json("metrics", "job")] == [(0, 4), (1, 3), (2, 2), (3, 1)]
