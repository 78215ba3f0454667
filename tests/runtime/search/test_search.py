"""Searches as a user types them: without Slurm, and on the test cluster."""

import statistics

import pytest

from computeai_hpc.storage.workspace.layout import JobFolder
from tests.support import SCRIPTS, causes, until

STOP_EARLY = ("--goal", "val_loss", "--stop-early")


def add_script(user):
    user.write("trial.py", (SCRIPTS / "trial.py").read_text())


def states(sweep):
    return [task["state"] for task in sweep["tasks"]]


def levels(sweep):
    return [float(task["parameters"]["level"]) for task in sweep["tasks"]]


def test_a_losing_trial_is_stopped_and_can_be_resumed(user):
    add_script(user)
    user.run("--sweep", "level=2,1,5,0", *STOP_EARLY, "trial.py")
    sweep = user.wait()
    assert states(sweep) == ["COMPLETED", "COMPLETED", "STOPPED", "COMPLETED"]
    assert (sweep["failures"], sweep["warnings"], sweep["model"]) == ([], [], "job@1")
    assert "in place 3 of 3" in user("status", "job/2").stdout
    assert [record["job"] for record in user.json("metrics", "job")] == ["job/3", "job/1", "job/0", "job/2"]
    user.run("--after", "job", "--wait", "trial.py", "--level", "1", name="next")

    assert "--stopped" in user("resume", "job", status=2).stderr
    user("resume", "job", "--stopped")
    user.wait()
    resumed = user.status("job/2")
    assert causes(resumed) == ["stopped-early", "completed"]
    assert [row["epoch"] for row in user.json("metrics", "job/2")] == list(range(1, 11))


def test_a_long_training_is_not_judged_at_its_start_before_any_trial_has_completed(user):
    user.write("trial.py", (SCRIPTS / "trial.py").read_text().replace("default=10", "default=150"))
    search = ("--sweep", "level=5,6,7", "--max-parallel", "3", *STOP_EARLY)
    # The last trial begins to train once the others have come to the second rung.
    wait = "[ {level} != 7 ] || until [ $(ls $JOB_OUTPUT_DIR/../../../search/rung-6 | wc -l) = 2 ]; do sleep 0.1; done"
    user.run(*search, "--setup", wait, "trial.py", "--level", "{level}", "--pause-at", "6")
    assert "After 6 measurements" in user.wait("job/2", state="STOPPED")["summary"]


def test_a_job_after_a_search_waits_while_the_only_ended_trial_is_a_stopped_one(user):
    add_script(user)
    wait = "[ {level} != 7 ] || until [ $(ls $JOB_OUTPUT_DIR/../../../search/rung-2 | wc -l) = 2 ]; do sleep 0.1; done"
    user.run(
        "--sweep", "level=5,6,7", "--max-parallel", "3", *STOP_EARLY, "--setup", wait, "trial.py", "--level={level}"
    )
    user.wait("job/2", state="STOPPED")
    user.run("--after", "job", "true", name="next")
    assert user.json("wait", "next", "--timeout", "1s", status=1)["state"] == "PENDING"
    user.write(user.home / "gate")
    user.wait("next")


def test_values_with_no_epoch_are_counted_afresh_when_the_script_starts_over(user):
    script = """
        import computeai, os, sys
        is_first = os.environ["COMPUTEAI_ATTEMPT"] == "1"
        for count in range(3 if is_first else 4):
            computeai.log(val_loss=1)
        sys.exit(is_first)
        """
    user.write("unplaced.py", script)
    user.run("--array", "0", "--retries", "1", *STOP_EARLY, "unplaced.py")
    user.wait()
    assert JobFolder(user.folder("job")).search.read_lengths() == {0: 4}


def test_pruning_keeps_the_checkpoint_of_the_goal(user):
    add_script(user)
    user.run("--goal", "val_loss:max", "--keep-last", "1", "--wait", "trial.py", "--level", "1")
    assert [save["epoch"] for save in user.json("checkpoints", "job")] == [1, 10]


def test_a_parameter_that_only_names_a_folder_gets_a_note(user):
    sweep = ("run", "--dry-run", "--sweep", "lr=1,2", "train.py", "--out-dir", "runs/{lr}")
    assert "add --lr {lr}" in " ".join(user(*sweep).stderr.split())
    assert "does not get" not in user(*sweep, "--lr={lr}").stderr


def test_defaults_for_searches_leave_other_jobs_alone(user):
    user.configure('[defaults]\nstop_early = true\ngoal = "loss"\nbudget = "5"\nsampler = "tpe"\nmax_parallel = 2')
    assert not user.run("--dry-run", "train.py")["plan"]["stopping"]["stop_early"]
    assert user.run("--dry-run", "--gpus", "1", "--sweep", "lr=1,2", "train.py")["plan"]["stopping"]["budget"] == 18000


def test_a_budget_counts_all_submissions_and_the_latest_holds(user):
    user.run("--gpus", "2", "--sweep", "lr=1,2", "--max-parallel", "2", "train.py", "--at", "1", "--do", "crash")
    user.wait(state="FAILED")
    assert "The sweep has used" in user("resume", "job/0", "--budget", "20s", status=2).stderr
    user("resume", "job/0", "--budget", "3")
    assert user.json("resume", "job/1")["plan"]["stopping"]["budget"] == 3 * 3600


def test_a_trial_that_never_reports_the_goal_is_never_stopped(user):
    add_script(user)
    user.write("trials.csv", "level,metric\n1,val_loss\n2,val_loss\n3,val_loss\n4,val_los\n")
    user.run("--sweep-file", "trials.csv", *STOP_EARLY, "trial.py")
    sweep = user.wait()
    assert states(sweep)[3] == "COMPLETED"
    (warning,) = sweep["warnings"]
    assert "have not reported val_loss: 3. Such a task is never stopped early" in warning
    assert "val_los." in warning


def test_the_goal_picks_the_winner_and_its_checkpoint(user):
    add_script(user)
    user.run("--sweep", "level=1,2", "--goal", "val_loss:max", "trial.py")
    user.wait()
    best = user.json("metrics", "job")[0]
    assert (best["job"], best["epoch"]) == ("job/1", 1)
    assert "job/1" in user("models", "show", "job").stdout


def test_random_trials_get_the_values_that_status_shows(user):
    user.write("show.py", "import sys; print(*sys.argv[1:])")
    user.run("--sweep", "lr=log:1e-5..1e-2", "--sweep", "opt=adam,sgd", "--trials", "3", "show.py", "--lr", "{lr}")
    for task in user.wait()["tasks"]:
        values = task["parameters"]
        assert user.log(name=task["name"]).split() == ["--lr", values["lr"], f"--opt={values['opt']}"]


@pytest.mark.parametrize(
    ("sampler", "trials"),
    [("tpe", 8), pytest.param("tpe", 30, marks=pytest.mark.heavy), pytest.param("gp", 12, marks=pytest.mark.heavy)],
)
def test_a_sampler_chooses_each_trial_when_it_starts(user, sampler, trials):
    add_script(user)
    search = ("--sweep", "level=uniform:0..4", "--sweep", "opt=a,b", "--sweep", "n=1..9", "--trials", trials)
    user.run(*search, "--goal", "val_loss", "--sampler", sampler, "--max-parallel", "1", "trial.py")
    assert user.status()["tasks"][-1]["parameters"] == {}
    learnt = user.wait()
    user.run(*search, "--max-parallel", "2", "true", name="random")
    random = user.wait("random")
    assert learnt["warnings"] == []
    assert levels(learnt)[:2] == levels(random)[:2]
    assert statistics.mean(levels(learnt)[trials // 2 :]) < 0.75 * statistics.mean(levels(random)[trials // 2 :])
    last = learnt["tasks"][-1]
    assert f"val_loss={float(last['parameters']['level']) + 0.1:.4f}" in user.log(name=last["name"])


def test_a_trial_whose_sampler_fails_gets_random_values_and_says_so(user):
    add_script(user)
    search = ("--sweep", "level=uniform:0..4", "--trials", "3", "--goal", "val_loss", "--sampler", "tpe")
    # This makes Optuna's import fail on the node, and not at the submit.
    user.run(*search, "trial.py", env={"NPY_DISABLE_CPU_FEATURES": "X86_V2 SSE2 NEON"})
    sweep = user.wait()
    (warning,) = sweep["warnings"]
    assert "The sampler failed, so these tasks have random values: 2." in warning
    assert len(set(levels(sweep))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep lr=log:1e-5..1e-2", "needs a number of trials"),
        ("--trials 4", "--trials needs --sweep"),
        ("--sweep a=1,2 --sampler tpe", "--sampler is for sweeps with --trials"),
        ("--sweep a=uniform:0..1 --trials 4 --sampler tpe", "needs a metric to learn from"),
        ("--sweep a=uniform:0..1 --trials 4 --sampler tep", "Try: --sampler tpe"),
        ("--sweep a=uniform:0..1 --trials 10001", "The limit is 10,000"),
        ("--sweep a=1,2 --stop-early", "needs a metric to compare"),
        ("--sweep a=1,2 --stop-early --goal score", "--goal score:min"),
        ("--stop-early --goal val_loss", "--stop-early is for sweeps"),
        ("--sweep a=1,2 --budget 2", "no whole GPU"),
        ("--sweep a=1,2 --gpus 1 --budget lots", "not a length of time"),
    ],
)
def test_a_search_that_cannot_work_is_refused(user, options, message):
    assert message in user("run", *options.split(), "train.py", status=2).stderr


@pytest.mark.heavy
def test_a_trial_is_judged_after_a_preemption_as_if_there_had_been_none(own_cluster):
    alice = own_cluster(nfs=True)
    add_script(alice)
    alice.write("trials.csv", "level,pause-at\n1,0\n2,0\n5,1\n")
    # The third trial waits after its first epoch, and once it has been resumed, after its second.
    alice.write("twice.sh", 'exec python3 trial.py "$@" ${COMPUTEAI_RESUME_EPOCH:+--pause-at 2}')
    alice.run("-p", "cancel", "--gpus", "1", "--sweep-file", "trials.csv", *STOP_EARLY, "twice.sh")
    until(lambda: states(alice.status()) == ["COMPLETED", "COMPLETED", "RUNNING"])
    alice.until_logged("epoch 1", name="job/2")
    alice.lab.preempt(alice.status("job/2")["attempts"][0]["nodes"])
    assert states(alice.wait()) == ["COMPLETED", "COMPLETED", "STOPPED"]
    stopped = alice.status("job/2")
    assert causes(stopped) == ["preempted", "stopped-early"]
    until(lambda: "JobState=COMPLETED" in alice.shell("scontrol", "show", "job", stopped["slurm_ids"][-1]).stdout)


def test_a_budget_holds_for_tasks_that_share_a_gpu_and_ignore_sigterm(user):
    options = ("--gpus", "1", "--tasks-per-gpu", "2", "--sweep", "lr=1,2,3", "--budget", "10s")
    user.run(*options, "train.py", "--at", "2", "--on-term", "ignore")
    tasks = user.wait(state="STOPPED")["tasks"]
    assert [causes(task) for task in tasks] == [["budget"], ["budget"], []]
    # Had each task paid for the whole GPU, neither would have run for half of the budget.
    assert all(6 < task["attempts"][0]["seconds"] <= 11 for task in tasks[:2])


def test_a_budget_stops_the_running_trials_and_empties_the_queue(alice):
    add_script(alice)
    alice.run("--gpus", "1", "--sweep", "level=5..10", "--max-parallel", "2", "--budget", "24s", "trial.py")
    sweep = alice.wait(state="STOPPED")
    assert {task["cause"] for task in sweep["tasks"]} == {"budget"}
    assert [len(task["attempts"]) for task in sweep["tasks"]] == [1, 1, 0, 0, 0, 0]
    assert 12 < sweep["seconds_in_all"] <= 24
    until(lambda: not alice.shell("squeue", "--noheader").stdout)
    assert alice.lab.job(sweep["tasks"][0]["slurm_ids"][0])["JobState"] == "COMPLETED"

    assert "leaves too little" in alice("resume", "job", "--budget", "20s", status=2).stderr
    alice.write(alice.home / "gate")
    alice("resume", "job", "--budget", "1", "--max-parallel", "6")
    assert set(states(alice.wait())) == {"COMPLETED"}


@pytest.mark.heavy
def test_a_trial_whose_node_has_died_is_stopped_with_the_others(own_cluster):
    alice = own_cluster()
    add_script(alice)
    alice.run("--gpus", "1", "--sweep", "level=1,5,6", "--budget", "40s", "--sbatch=--exclusive", "trial.py")
    alice.until_logged("epoch 2", name="job/1")
    alice.until_logged("epoch 2", name="job/2")
    node = alice.status("job/2")["attempts"][0]["nodes"]
    others = ",".join({"n1", "n2", "n3", "n4"} - {node})
    alice.lab.admin("scontrol", "update", "nodename=n[1-4]", "state=drain", "reason=test")
    alice.lab.cut_off(node)
    alice.lab.admin("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    alice.wait("job/1", state="STOPPED")
    alice.lab.admin("scontrol", "update", f"nodename={others}", "state=resume")
    assert states(alice.wait()) == ["COMPLETED", "STOPPED", "STOPPED"]
