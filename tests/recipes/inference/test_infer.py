"""`computeai infer`, as local processes."""

import json
import os
import random
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.recipes.inference.support import OUTPUTS, WORDS, add_model, add_texts, add_words, expect, read_results
from tests.support import until

TEXTS = [f"row {'x' * (number % 7)}{number}" for number in range(200)]


def infer(user, *options, model="words", data="texts", status=0):
    return user("infer", model, "--data", data, "--name", "out", *options, status=status)


def test_a_folder_with_files_that_go_wrong_in_every_way(user):
    odd = {70: "refuse", 71: "crash decoder", 110: "crash model", 111: "raise", 150: "poison", 160: "nan"}
    for number, text in enumerate(TEXTS):
        (user.project / "photos/a").mkdir(parents=True, exist_ok=True)
        (user.project / f"photos/a/{number:03}.jpg").write_text(odd.get(number, text))
    user.write("photos/notes.csv", "not,read")
    user("data", "add", "photos")
    add_words(user, "image:bytes:-1")
    ran = infer(user, "--wait", "--env", f"CALLS={user.home}/calls", "--batch-size", "8", data="photos")
    assert "passes over 1 other file" in ran.stderr
    assert "200 of 200 rows (100%), 6 bad" in ran.stderr
    rows = read_results(user)
    assert [row["id"] for row in rows] == [f"a/{number:03}.jpg" for number in range(200)]
    assert {at: row["error"] for at, row in enumerate(rows) if row["error"]} == {
        70: "it is no picture",
        71: "the process that decodes it was killed by SIGSEGV",
        110: "the model's process was killed by SIGABRT",
        111: "IndexError: no such word",
        150: "RuntimeError: the device is lost",
        160: "the model's answer is all NaN",
    }
    assert [row["upper"] for row in rows] == [None if at in odd else text.upper() for at, text in enumerate(TEXTS)]
    assert "|".join(TEXTS[192:]) in (user.home / "calls").read_text()
    (version,) = user.json("data", "list", "out")
    assert (version["lineage"]["base"], version["lineage"]["datasets"]) == ("words@1", ["photos@1"])


def test_a_model_that_breaks_fails_the_job_and_no_row(user):
    texts = [*TEXTS[:100], "break", *TEXTS[100:]]
    add_texts(user, texts)
    add_words(user)
    variables = [f"--env={name}={user.home}/{name}" for name in ("GATE", "BROKEN")]
    ran = infer(user, "--wait", *variables, status=1)
    assert "the model no longer answers" in ran.stderr
    assert "out" not in user("data", "list").stdout
    (user.home / "GATE").touch()
    (user.home / "BROKEN").unlink()
    user("resume", "out", "--wait", "--env", "FITS=20")
    assert read_results(user) == expect(texts)
    assert "Going on after row 96" in user.log(name="out")
    assert "batches now have 16 rows" in user.log(name="out")


def test_rows_that_affect_each_other_go_one_at_a_time(user):
    code = "def load(path):\n    return lambda x: x.cumsum(axis=0)"
    add_model(user, "running", code, "--input-tensor=x:float32:-1,2", "--output-tensor=y:float32:-1,2")
    user.write("table/a.csv", "id;a;b\n" + "".join(f"{n:03};{n},5;1\n" for n in range(150)))
    user("data", "add", "table")
    infer(user, "--wait", "--shards", "2", model="running", data="table")
    assert read_results(user) == [{"id": f"{n:03}", "y": [n + 0.5, 1], "error": None} for n in range(150)]
    assert "one at a time, since rows that were sent together got other answers" in user.log(name="out/1")


@pytest.mark.heavy
@pytest.mark.timeout(90)
@pytest.mark.parametrize("helper", ["multiprocessing.get_context('fork').Pool(1)", "os.system('sleep 100 &')"])
def test_a_crash_is_noticed_though_the_loader_has_started_a_process(user, helper):
    code = f"{WORDS}\n    import multiprocessing\n    helper = {helper}\n"
    add_model(user, "words", code, "--input-tensor=text:string:-1", *OUTPUTS)
    add_texts(user, ["a", "crash model", "b"])
    infer(user, "--wait")
    assert [row["error"] for row in read_results(user)] == [None, "the model's process was killed by SIGABRT", None]


@pytest.mark.heavy
def test_too_many_bad_rows(user):
    add_words(user)
    add_texts(user, ["raise"] * 20, "hopeless")
    assert "answers none of the first 20 rows" in infer(user, "--wait", data="hopeless", status=1).stderr
    user("rm", "out", "--yes")
    add_texts(user, ["fine"] + ["refuse"] * 1500)
    assert "over --max-bad 50" in infer(user, "--wait", status=1).stderr
    user("resume", "out", "--wait", "--", "--max-bad", "100")
    assert [row["error"] for row in read_results(user)] == [None] + ["it is no picture"] * 1500


@pytest.mark.heavy
def test_refusals_leave_nothing(user):
    add_words(user)
    add_texts(user, ["a"])
    for options, message in {
        ("--name", "texts"): "is the dataset that is read",
        ("--shards", "0"): "out of range",
        ("--max-parallel", "2"): "add --shards",
        ("--column", "body"): 'no column "body"',
        ("--data", "texts/other"): "has no files",
        ("--system", "Be brief."): "for language models",
        ("--gpus", "2"): "--gpus 1 --shards 2",
    }.items():
        assert message in infer(user, *options, status=2).stderr
    infer(user, "--dry-run")
    assert user.json("jobs") == []
    assert not list(user.scratch.glob("**/recipes/*"))
    infer(user, "--shards", "3", "--wait")
    assert read_results(user) == expect(["a"])


@pytest.mark.heavy
def test_from_python(user):
    add_words(user)
    add_texts(user, TEXTS)
    script = """if True:
        import computeai_hpc
        cluster = computeai_hpc.connect()
        job = cluster.infer("words", cluster.datasets.list()[0], name="out", shards=2, column="text", max_bad=5)
        job.wait(check=True)
        print(job.dataset().reference, job.status().progress.done)
    """
    assert user.shell("python", "-c", script).stdout == "out@1 200\n"
    assert read_results(user) == expect(TEXTS)


def list_processes(job):
    """Return the job's shards, its models' processes and their preparers."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_own = f"COMPUTEAI_ATTEMPT_DIR={job['folders']['job']}/".encode() in (process / "environ").read_bytes()
            if is_own and re.search(rb"(shard|infer)\.py", (process / "cmdline").read_bytes()):
                found.append(int(process.name))
    return found


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_sigkill_at_many_points(user):
    texts = [f"row {number}" for number in range(6000)]
    add_texts(user, texts)
    user.write("words.py", WORDS)
    add_model(user, "words", WORDS, "--input-tensor=text:string:-1", *OUTPUTS)
    variables = ("--env", "PAUSE=0.02", "--env", f"CALLS={user.home}/calls")
    infer(user, "--shards", "2", "--batch-size", "4", "--retries", "90", *variables)
    job = user.status("out")
    chance = random.Random(1)
    kills = 0
    published = Path(job["folders"]["job"], "answers/published.json")
    while not published.exists() and kills < 60:
        time.sleep(chance.uniform(0, 1.5))  # The moment of each kill is what this test varies.
        if victims := list_processes(job):
            with suppress(ProcessLookupError):
                os.kill(chance.choice(victims), signal.SIGKILL)
                kills += 1
    assert user.wait("out")["attempts_in_all"] > 4
    assert read_results(user) == expect(texts)
    until(lambda: not list_processes(job))
    # A kill costs the batches that were on their way. The first rows are also those of each trial.
    answered = [word for word in (user.home / "calls").read_text().replace("\n", "|").split("|") if word in texts[16:]]
    assert len(answered) - len(set(answered)) <= kills * 16
    print(json.dumps({"kills": kills, "again": len(answered) - len(set(answered))}))
