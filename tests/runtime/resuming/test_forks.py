"""--from: a job starts from another's checkpoint, in each of the ways in which a restart resumes."""

import json
import re
import textwrap

import pytest

from tests.runtime.resuming.support import PRELUDE, interrupt, load_model
from tests.support import SCRIPTS, until

# Each script keeps the list of the epochs that its weights have been through, and of who trained each.
TRAINS = """
for epoch in range(len(state), arguments.epochs):
    if epoch == arguments.pause_at:
        pause()
    state.append(f"{arguments.tag}{epoch}")
    save(state, path.format(epoch))
print("weights", *state)
"""
PARSES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--pause-at", type=int)
parser.add_argument("--tag", default="a")
parser.add_argument("--to", "--out-dir", default="out")
"""
WAYS = {
    "variables": """
        arguments = parser.parse_args()
        path = CK + "/epoch_{}.pt"
        state = load(given()[0]) if given()[0] else []
        assert given()[1] == len(state)
    """,
    "option": """
        parser.add_argument("--resume")
        arguments = parser.parse_args()
        path = arguments.to + "/epoch_{}.pt"
        state = load(arguments.resume) if arguments.resume else []
    """,
    "switch": """
        parser.add_argument("--resume", action="store_true")
        arguments = parser.parse_args()
        path = arguments.to + "/model.pt"
        state = load(path) if arguments.resume else []
    """,
    "itself": """
        arguments = parser.parse_args()
        path = arguments.to + "/last.pt"
        state = load(path) if os.path.exists(path) else []
    """,
    "none": """
        parser.add_argument("--weights")
        arguments = parser.parse_args()
        path = OUT + "/epoch_{}.pt"
        state = load(arguments.weights) if arguments.weights else []
    """,
}


def train(user, way, *options, words=()):
    user.write("script.py", PRELUDE + PARSES + textwrap.dedent(WAYS[way]) + TRAINS)
    return user.run("--wait", *options, "script.py", *words, name="a")


def weights(user, name):
    return user.log(name=name).rpartition("weights ")[2].strip()


def snapshot(*folders):
    files = (path for folder in folders for path in folder.rglob("*.pt"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("way", ["variables", "option", "switch", "itself"])
def test_a_fork_goes_on_from_the_first_job_and_then_from_its_own_saves(user, way):
    train(user, way)
    before = snapshot(user.scratch, user.home)
    user.run("--from", "a", "script.py", "--epochs", "5", "--tag", "b", "--pause-at", "4")
    interrupt(user)
    job = user.wait()
    assert weights(user, "job") == "a0 a1 a2 b3 b4" and "epoch_2" not in job["attempts"][1]["origin"]
    assert [attempt["origin"].split()[0] for attempt in job["attempts"]] == ["from", "from"]
    assert job["fork"]["loaded"] and job["warnings"] == []
    assert before and before.items() <= snapshot(user.scratch, user.home).items()


def test_the_start_outlives_the_first_job_an_interruption_and_a_rerun(user):
    train(user, "none", "--resume-args", "--weights {checkpoint}")
    user.write("job.toml", 'from = "a@1"\nscript = "script.py"\nargs = "--tag b --pause-at 2"')
    user.run("job.toml")
    user("rm", "a", "--yes")
    interrupt(user)
    assert user.wait()["options"]["from"] == "a@1" and weights(user, "job") == "a0 a1 b2"
    assert "forked from  epoch_1.pt of a\n" in user("status", "job").stdout
    user("rerun", "job", "--wait", "--", "--tag", "c", "--pause-at", "9")
    model = user.json("models", "show", "job@2")
    assert load_model(model["path"]) == ["a0", "a1", "c2"]
    assert model["lineage"]["rerun_of"] == "job"
    assert [model["lineage"]["fork"][key] for key in ("job", "epoch", "loaded")] == ["a", 1, True]
    afresh = json.loads(user("rerun", "job", "--unset", "from", "--dry-run", "--json").stdout)
    assert "fork" not in afresh["plan"]["ancestry"]
    without = user("rerun", "job", "--from", "job", "--unset", "resume-args", "--dry-run", "--json")
    assert not json.loads(without.stdout)["plan"]["checkpoints"].get("resume_args")


def test_a_rerun_is_refused_once_a_part_of_the_start_is_gone(user):
    saves = "for name in 'model.pt', 'optimizer.pt':\n    save([], f'{CK}/checkpoint-1/{name}')"
    user.write("script.py", f"{PRELUDE}\n{saves}")
    user.run("--wait", "script.py", name="a")
    user.run("--wait", "--from", "a", "true")
    user("rerun", "job", "--dry-run")
    next((user.folder("job") / "start/files").rglob("optimizer.pt")).unlink()
    assert "the checkpoint that job started from is gone" in user("rerun", "job", status=2).stderr


@pytest.mark.parametrize(("way", "option"), [("itself", "--log-dir"), ("option", "--results-dir")])
def test_no_copy_goes_to_a_new_folder_where_the_script_will_not_look(user, way, option):
    train(user, way)
    script = (user.project / "script.py").read_text()
    user.write(
        "script.py", script.replace("arguments = parser", f"parser.add_argument('{option}'); arguments = parser")
    )
    user("rerun", "a", "--from", "a", "--wait", "--", "--epochs", "4", "--tag", "b", option, user.scratch / "other")
    assert weights(user, "a-2") == "a0 a1 a2 b3" and not (user.scratch / "other").exists()


def test_a_fork_needs_its_folder_to_itself(user):
    train(user, "itself", words=["--out-dir", user.scratch / "first"])
    fork = ("run", "--dry-run", "--from", "a")
    other = user.write(user.scratch / "other/last.pt").parent
    assert "other/last.pt exists already" in user(*fork, "script.py", "--out-dir", other, status=2).stderr
    assert "may load another" in user(*fork, "--overwrite", "script.py", "--out-dir", other).stderr
    sweep = (*fork, "--sweep", "tag=b,c", "script.py", "--tag={tag}", "--out-dir")
    assert "would all save in" in user(*sweep, user.scratch / "new", status=2).stderr
    user(*sweep, user.scratch / "new/{tag}")
    assert "as a does" in user("rerun", "a", "--", "--out-dir", f"{user.scratch}/first/", status=2).stderr


@pytest.mark.heavy
def test_each_task_saves_over_a_copy_of_its_own_in_the_folder_that_it_is_given(user):
    out = user.scratch / "out"
    train(user, "itself", words=["--to", out])
    assert (
        "Try: {job.output} as the script's to" in user("run", "--from", "a", "script.py", "--to", out, status=2).stderr
    )
    sweep = ["--sweep", "tag=b,c", "script.py", "--epochs", "4", "--tag", "{tag}", "--to", "{job.output}/{tag}"]
    user.run("--wait", "--from", "a", *sweep)
    assert [weights(user, f"job/{task}") for task in (0, 1)] == ["a0 a1 a2 b3", "a0 a1 a2 c3"]
    user.run("--wait", "--from", "job/1@last.pt", "script.py", "--epochs", "5", "--to", f"{out}2", name="more")
    assert weights(user, "more") == "a0 a1 a2 c3 a4" and load_model(out / "last.pt") == ["a0", "a1", "a2"]


def test_a_script_that_ignores_the_checkpoint_is_reported(user):
    train(user, "none")
    done = user("run", "--name", "job", "--wait", "--from", "a", "script.py", "--epochs", "1", "--tag", "b")
    assert "showed no way to load a checkpoint" in done.stderr
    assert "warning: The script did not load epoch_2.pt of a, so its weights do not come from there" in done.stderr
    shown = user("models", "show", "job").stdout
    assert "epoch_2.pt of a, which the script did not use" in shown and "at epoch 0" in shown
    unseen = user.run("--wait", "--from", "a", "true", name="unseen")
    assert "was not seen to load epoch_2.pt of a" in unseen["warnings"][0] and unseen["model"] is None


def test_a_crash_on_the_checkpoint_is_not_followed_by_training_from_the_start(user):
    train(user, "option")
    user.write("script.py", (user.project / "script.py").read_text().replace("load(arguments.resume)", "1 / 0"))
    job = user.run("--wait", "--from", "a", "script.py", status=1)
    assert [attempt["cause"] for attempt in job["attempts"]] == ["crashed"]
    assert "crashed before it was seen to load epoch_2.pt of a" in job["warnings"][0]


@pytest.mark.heavy
def test_a_script_that_is_now_told_where_to_write_finds_the_checkpoint_there(user):
    train(user, "switch")
    user("rerun", "a", "--from", "a", "--wait", "--", "--out-dir", "{job.output}", "--tag", "b", "--epochs", "4")
    assert weights(user, "a-2") == "a0 a1 a2 b3"


@pytest.mark.heavy
def test_a_running_job_is_forked_as_it_is_now(user):
    user.write("script.py", PRELUDE + PARSES + textwrap.dedent(WAYS["itself"]) + TRAINS)
    user.run("script.py", "--pause-at", "2", name="a")
    user.until_logged("pausing", name="a")
    assert "Try: computeai wait a first" in user("run", "--from", "a", "--after", "a", "script.py", status=2).stderr
    user.run("--wait", "--from", "a", "script.py", "--tag", "b")
    assert weights(user, "job") == "a0 a1 b2"


def test_what_cannot_be_started_from_is_refused(user):
    train(user, "variables")
    user.run("--wait", "--sweep", "n=1,2", "true", name="a@sweep")
    (user.folder("checkpoints", "a") / "epoch_1.pt").write_bytes(b"\x80\x04\x95")
    mistakes = {
        "a@7": "It has these epochs: 0-2.",
        "a@1": "epoch_1.pt is not whole",
        "b@1": 'there is no job "b"',
        "a@sweep": "Say which task you mean",
        "a@sweep/1": "a@sweep/1 has no checkpoint to start from",
    }
    for typed, message in mistakes.items():
        assert message in user("run", "--from", typed, "script.py", status=2).stderr
    user.configure('[defaults]\nfrom = "a"')
    assert '"from" is for one job' in user("run", "script.py", status=2).stderr


def test_a_fork_that_waits_in_slurm_needs_nothing_more_of_the_first_job(alice):
    train(alice, "option")
    job = alice.run("--from", "a@0", "--nodes", "2", "--sbatch=--hold", "script.py", "--tag", "b", "--epochs", "2")
    alice("rm", "a", "--yes")
    alice.shell("scontrol", "release", job["slurm_ids"][0])
    assert alice.wait()["fork"]["loaded"] and weights(alice, "job") == "a0 b1"


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", ["heavy", "old"])
@pytest.mark.parametrize(
    ("script", "checkpoint", "first_step"),
    [("with_lightning.py", "a", 13), ("with_trainer.py", "a@checkpoint-4", 5), ("with_keras.py", "a@2", 9)],
)
def test_a_training_loop_goes_on_from_the_first_jobs_checkpoint(user, script, checkpoint, first_step, release):
    for source in (SCRIPTS / "fits").glob("*.py"):
        user.write(source.name, source.read_bytes())
    python = SCRIPTS.parent.parent / f".venv-{release}/bin/python"
    backend = "torch" if release == "old" else "tensorflow"
    user.run("--wait", "--python", python, "--env", f"KERAS_BACKEND={backend}", script, "--checkpoints", name="a")
    before = user.json("checkpoints", "a")
    more = ["--", "--epochs", "5"] if script == "with_lightning.py" else []
    user("rerun", "a", "--from", checkpoint, "--wait", *more)
    job = user.status("a-2")
    assert job["fork"]["loaded"] and job["warnings"] == [] and job["model"] == "a@2"
    assert user.log(name="a-2").partition("trained ")[2].startswith(f"{first_step}.")
    assert user.json("checkpoints", "a") == before


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_fork_starts_from_the_probes_save_and_is_then_saved_by_the_probe(user):
    for source in (SCRIPTS / "fits").glob("*.py"):
        user.write(source.name, source.read_bytes())
    python = SCRIPTS.parent.parent / ".venv-heavy/bin/python"
    user.run("--python", python, "--env", "PAUSES=4", "with_lightning.py", name="a")
    user.until_logged("pausing", name="a", timeout=300)
    user("cancel", "a")
    until(lambda: any(save["by_probe"] for save in user.json("checkpoints", "a")))
    user("rerun", "a", "--from", "a", "--env", "PAUSES=10")
    user.until_logged("pausing", name="a-2", timeout=300)
    user("requeue", "a-2")
    assert user.wait("a-2")["fork"]["loaded"]
    assert re.findall(r"trained (\d+)\.", user.log(name="a-2")) == [str(step) for step in range(5, 13)]


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", ["heavy", "old"])
def test_lightning_knows_no_file_of_the_first_job_also_with_resume_args(user, release):
    user.write("pauses.py", (SCRIPTS / "fits/pauses.py").read_bytes())
    script = (SCRIPTS / "fits/with_lightning.py").read_text()
    user.write("script.py", script + "    print(f'best: [{trainer.checkpoint_callback.best_model_path}]')\n")
    python = SCRIPTS.parent.parent / f".venv-{release}/bin/python"
    options = ["--python", python, "--resume-args", "--start-from {checkpoint}"]
    user.run("--wait", *options, "script.py", "--checkpoints", name="a")
    user("rerun", "a", "--from", "a", "--wait")  # No epoch is left, so it saves nothing of its own.
    assert "best: []" in user.log(name="a-2") and user.status("a-2")["fork"]["loaded"]
