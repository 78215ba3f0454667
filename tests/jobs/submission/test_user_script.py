"""computeai-sbatch beside the real sbatch, and `computeai exec`."""

import json
import re

import pytest

from tests.support import CHECKOUT, causes, resumed_at, until

SHOW = 'echo "$SLURM_JOB_NAME|$PWD|$SLURM_SUBMIT_DIR|$SLURM_CPUS_PER_TASK|$SLURM_JOB_PARTITION|$KEPT|$#|$1|$2"'
SCRIPT = f"#!/bin/bash\n#SBATCH -c 2 # two\n\n#SBATCH --partition spot\n{SHOW}\necho oops >&2\nexit 7\n"


def submit(user, script, *options):
    user.write("job.sh", script)
    return user.shell("computeai-sbatch", "--parsable", "-J", "job", *options, "job.sh").stdout.strip()


def ended(lab, slurm_id):
    return until(lambda: (job := lab.job(slurm_id))["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and job)


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--wait", "job.sh", "a b", "--wait"], {}),
        (["-Wc3", "--parsable", "-o", "log-%x.txt", "-e", "err-%j.txt", "-D", "sub", "--job-n=x y", "job.sh"], {}),
        (["-W", "--wrap", SHOW], {"SBATCH_PARTITION": "cancel", "SBATCH_JOB_NAME": "named", "KEPT": "1"}),
        (["-Q", "--export=NONE", "job.sh"], {"SBATCH_WAIT": "1", "KEPT": "1"}),
        (["-W", "-J", "piped"], {}),
        (["-W", "--exclude=", "job.sh"], {}),
        (["-W", "--array=1,3", "--wrap", "echo $SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID"], {}),
        (["-W", "-o", "old.txt", "--wrap", "echo new; kill -9 $$"], {}),
        (["-W", "-o", "old.txt", "--open-mode=append", "--wrap", "echo new"], {}),
        (["--partition=nowhere", "job.sh"], {}),
        (["--no-such-option", "job.sh"], {}),
        (["missing.sh"], {}),
        (["train.py"], {}),
        (["--version"], {}),
    ],
)
def test_it_cannot_be_told_from_sbatch(alice, words, env):
    seen = []
    for program in ("sbatch", "computeai-sbatch"):
        alice.shell("sh", "-c", "rm -f *.out *.txt sub/*; mkdir -p sub; echo old > old.txt")
        alice.write("job.sh", SCRIPT)
        result = alice.shell(program, *words, env=env, typed=SCRIPT, status=None)
        logs = {path.name: path.read_text() for path in alice.project.rglob("*") if path.suffix in (".out", ".txt")}
        text = repr([result.stdout, result.stderr.replace("/usr/bin/", ""), sorted(logs.items())])
        seen.append((result.returncode, re.sub(r"(job |slurm-|err-|\[')\d+", r"\1ID", text)))
    assert seen[0] == seen[1]
    refused = result.stderr or words == ["--version"]
    assert len(alice.json("jobs")) == (0 if refused else 1)


def test_it_adds_variables_and_tracks_repeated_names(alice):
    for _ in range(2):
        submit(
            alice,
            "#!/bin/sh\necho epoch 1 loss=2\n"
            "echo $MASTER_ADDR $COMPUTEAI_ATTEMPT; ls -d $CHECKPOINT_DIR $DATASET_DIR\n",
        )
    assert [job["name"] for job in alice.json("jobs")] == ["job-2", "job"]
    alice.wait("job-2")
    assert re.match(r"epoch 1 loss=2\n10\.214\.0\.1\d 1\n/.*/0\n/.*/datasets\n", alice.log(name="job-2"))
    assert alice.json("metrics", "job-2")[0]["loss"] == 2


@pytest.mark.parametrize("partition", ["gpu", "spot", "cancel"])
@pytest.mark.parametrize("line", ["srun computeai exec", "RANK=0 WORLD_SIZE=1"])
def test_a_script_with_checkpoints_comes_back(alice, lab, partition, line):
    slurm_id = submit(
        alice,
        f"#!/bin/bash\n{line} python3 -u train.py --at 2 --file ckpt/epoch_{{epoch}}.pt\n",
        "-wn1",
        "-p",
        partition,
    )
    until(lambda: "waiting" in alice.log())
    lab.preempt("n1")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 1])
    assert re.findall("starting at .", (alice.project / f"slurm-{slurm_id}.out").read_text()) == [
        "starting at 0",
        "starting at 2",
    ]
    assert alice.log("--attempt", 2).startswith("starting at 2")


@pytest.mark.parametrize(("partition", "runs"), [("gpu", 1), ("cancel", 1), ("spot", 2)])
def test_a_script_without_checkpoints_is_rerun_only_where_sbatch_would(alice, lab, partition, runs):
    runs += partition == "gpu" and "22.05" not in lab.admin("sbatch", "--version")  # later ones requeue after grace too
    script = '#!/bin/bash\necho ran >> runs\n[ -n "$SLURM_RESTART_COUNT" ] || srun sh -c "touch in-step; sleep 999"\n'
    slurm_id = submit(alice, script, "-wn1", "-p", partition)
    until((alice.project / "in-step").exists)
    lab.preempt("n1")
    alice.wait(state="COMPLETED" if runs == 2 else "FAILED")
    ended(lab, slurm_id)
    assert (alice.project / "runs").read_text() == "ran\n" * runs


@pytest.mark.parametrize("how", ["scancel --batch --signal=USR1", "scancel --full --signal=USR1", "preempt"])
def test_a_script_that_traps_and_requeues_itself_does_so_once(alice, lab, how):
    script = """#!/bin/bash
        echo ran >> runs; [ -n "$SLURM_RESTART_COUNT" ] && exit
        echo {} > $CHECKPOINT_DIR/epoch_1.json
        again() { echo trapped >> runs; trap '' TERM; scontrol requeue $SLURM_JOB_ID; }
        trap again USR1 TERM
        touch ready; for _ in 1 2 3; do sleep 999 & wait; done
        """
    slurm_id = submit(alice, script.encode(), "-wn1", "-p", "cancel")
    until((alice.project / "ready").exists)
    lab.preempt("n1") if how == "preempt" else alice.shell(*how.split(), slurm_id)
    assert len(alice.wait()["attempts"]) == 2
    assert ended(lab, slurm_id)["Restarts"] == "1"
    assert (alice.project / "runs").read_text() == "ran\ntrapped\nran\n"


def test_a_resubmitted_script_keeps_its_waiter_and_its_dependents(alice, lab):
    alice.write("job.sh", "#!/bin/bash\nsrun computeai exec python3 -u train.py --at 2\n")
    waiter = alice.start("computeai-sbatch", "--parsable", "--wait", "-Jjob", "-wn1", "-pcancel", "job.sh")
    slurm_id = waiter.stdout.readline().strip()
    dependent = alice.shell("sbatch", "--parsable", f"--dependency=afterok:{slurm_id}", "--wrap=true").stdout.strip()
    until(lambda: "waiting" in alice.log())
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    lab.preempt("n1")
    assert waiter.wait() == 0
    assert resumed_at(alice.status()) == [None, 1] and ended(lab, dependent)["JobState"] == "COMPLETED"


def test_cancel_and_resume(alice, lab):
    slurm_id = submit(alice, "#!/bin/bash\nsrun computeai exec python3 -u train.py --at 2\n")
    until(lambda: "waiting" in alice.log())
    alice.shell("scancel", slurm_id)
    alice.wait(state="CANCELLED")
    alice("resume", "job", "--time", "2h")
    job = alice.wait()
    assert resumed_at(job) == [None, 1] and lab.job(job["slurm_ids"][1])["TimeLimit"] == "02:00:00"


def test_slips_are_named_by_line_and_windows_line_endings_work(alice):
    lines = ["#!/bin/bash", "  #SBATCH -N 2", "#SBATCH -J $USER", "echo fine", "#SBATCH -N 3"]
    alice.write("job.sh", "\r\n".join(lines).encode("utf-8-sig"))
    result = alice.shell("computeai-sbatch", "--wait", "-o", "out", "job.sh")
    assert re.findall(r"line (\d): .*(indented|expand \$USER|after the first command)", result.stderr) == [
        ("2", "indented"), ("3", "expand $USER"), ("5", "after the first command"),
    ]  # fmt: skip
    assert (alice.project / "out").read_bytes() == b"fine\n"
    alice.write("job.sh", "#!/bin/bash\n#SBATCH -o logs/%j.out\n#SBATCH \u2013\u2013time=5\n")
    result = alice.shell("computeai-sbatch", "job.sh", status=255)
    assert re.findall(r"line (\d): .*(mkdir -p logs|typographic dash)", result.stderr) == [
        ("2", "mkdir -p logs"),
        ("3", "typographic dash"),
    ]


def test_exec_in_an_allocation_of_ones_own(alice):
    # Only a few, since srun mixes the lines of ranks once they pass 1,024 bytes.
    names = json.dumps(
        ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "resume_epoch"]
    )
    show = f"import json, os; print(json.dumps({{name: os.environ[name] for name in {names}}}))"
    steps = f"srun computeai exec python3 train.py >/dev/null; srun computeai exec python3 -c '{show}'"
    steps += "; srun -n1 -N1 computeai exec sh -c 'exit 5'"
    result = alice.shell("salloc", "--nodes=2", "--ntasks=3", "sh", "-c", steps, status=5)
    ranks = sorted(
        map(json.loads, re.findall(r"\{.*\}", result.stdout.replace("\n", "").replace("}{", "}\n{"))),
        key=lambda env: env["RANK"],
    )
    places = [[env[name] for name in ("RANK", "WORLD_SIZE", "resume_epoch")] for env in ranks]
    assert places == [["0", "3", "3"], ["1", "3", "3"], ["2", "3", "3"]]
    assert sorted((env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"]) for env in ranks) == [("0", "1"), ("0", "2"), ("1", "2")]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in ranks}) == 1 and ranks[0]["MASTER_ADDR"].startswith(
        "10."
    )


@pytest.mark.parametrize("name", ["one-gpu", "many-nodes", "array"])
def test_the_templates(alice, lab, name):
    alice.write(f"{name}.sbatch", (CHECKOUT / f"sbatch_templates/{name}.sbatch").read_bytes())
    env, arguments = {}, ["--epochs", 2]
    if name == "many-nodes":  # real ranks, which must meet
        alice.write("train.py", (CHECKOUT / "examples/ddp.py").read_bytes())
        env = {"PATH": f"{lab.tool}/bin:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
    result = alice.shell("computeai-sbatch", f"{name}.sbatch", *arguments, env=env)
    assert result.stderr == ""
    job = alice.wait(name)
    for task in job["tasks"] or [job]:
        assert [checkpoint["epoch"] for checkpoint in alice.json("checkpoints", task["name"])] == [0, 1]


def test_a_resumed_element_sees_the_whole_array(alice, lab):
    shown = " ".join(f"$SLURM_ARRAY_TASK_{name}" for name in ("COUNT", "MIN", "MAX"))
    submit(alice, f"#!/bin/bash\necho {shown}; [ $SLURM_ARRAY_TASK_ID$COMPUTEAI_ATTEMPT != 11 ]\n", "-a0-2%2")
    before = alice.wait(state="FAILED")["slurm_ids"]
    alice("resume", "job", "--failed", "--dry-run")
    assert alice.status()["slurm_ids"] == before
    again = alice.json("resume", "job", "--failed")["slurm_ids"][-1]
    assert lab.job(again)["ArrayTaskThrottle"] == "2"
    alice.wait()
    assert alice.log(name="job/1") == "3 0 2\n" * 2


def test_linked_under_the_name_sbatch(alice, lab):
    alice.shell("sh", "-c", f"mkdir ~/bin; ln -s {lab.tool}/bin/computeai-sbatch ~/bin/sbatch")
    alice.environ["PATH"] = f"{alice.home}/bin:{alice.environ['PATH']}"
    alice.shell("sbatch", "--wait", "--wrap", "true")
    alice.run("--wait", "true")
    assert [job["name"] for job in alice.json("jobs")] == ["job", "wrap"]


def test_submitting_from_inside_a_job(alice):
    alice.write("inner.sh", "#!/bin/bash\n#SBATCH --mem=2G\nsrun echo inner ran\n")
    inner = "computeai-sbatch --wait --output inner.out inner.sh"
    alice.shell("sbatch", "--wait", "--mem-per-cpu=1G", "--output=outer.out", "--wrap", inner)
    assert (alice.project / "inner.out").read_text() == "inner ran\n"
