"""`computeai update`, and the starts that a dry run and `why` show, on a real cluster."""

import json
import re
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab, obstacle
from tests.cluster.terminal import Terminal
from tests.support import CHECKOUT, causes, until

_PARTITIONS = """\
PriorityType=priority/multifactor
PriorityWeightAge=100000
PriorityMaxAge=1:00:00
AccountingStorageEnforce=limits
PartitionName=first Nodes=n1
PartitionName=second Nodes=n2
PartitionName=brief Nodes=n1 MaxTime=30 PriorityTier=2
"""
_WAITS = ("train.py", "--at", 0, "--attempts", 9)
_FIRST = ("--partition", "first", "--gpus", "1")


@pytest.fixture(scope="module")
def busy_lab():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab(extra=_PARTITIONS, changes={"PreemptMode=REQUEUE": "", "PreemptType=preempt/partition_prio": ""}) as lab:
        lab.admin("sacctmgr", "-i", "add", "account", "vision,speech")
        lab.admin("sacctmgr", "-i", "add", "user", "alice", "account=vision,speech", "defaultaccount=vision")
        yield lab


@pytest.fixture
def alice(busy_lab):
    """A user of a cluster whose partition "first" has one GPU free, until a test takes that too."""
    occupy(busy_lab, gpus=3)
    yield log_in(busy_lab)
    busy_lab.reset()


def occupy(lab, gpus=1):
    flags = ["--partition=first", f"--gres=gpu:{gpus}", "--time=10:00:00", "--chdir=/", "--output=/dev/null"]
    slurm_id = lab.admin("sbatch", "--parsable", *flags, "--wrap=sleep 1000")
    until(lambda: lab.job(slurm_id)["JobState"] == "RUNNING")
    return slurm_id


def pick(fields, *names):
    return [fields[name] for name in names]


def count_calls(user, *words):
    """Return how often a command has run each of Slurm's programs."""
    log = user("--debug", *words).stderr
    return Counter(re.findall(r"\b(sbatch|squeue|sacct|sacctmgr|sinfo|scontrol)\b[^\n]*: status \d+ after", log))


def read_files(user):
    def read(path):
        return json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()

    return {path.name: read(path) for path in (user.folder("job") / "requests").iterdir()}


@contextmanager
def starting_just_before_the_update(user, slurm_id):
    """Release a held job, and let it start, between our look at the queue and our `scontrol update`.

    Slurm's answer is held back until the job's supervisor has read the records.
    """
    wrapper = f"""\
        #!/bin/sh
        if [ "$1" = update ]; then
            /usr/bin/scontrol release {slurm_id}
            until grep -qs "Waiting for an update" {user.folder("job")}/supervisor-*.log; do sleep 0.1; done
        fi
        exec /usr/bin/scontrol "$@"
    """
    path = user.write(user.home / "bin/scontrol", wrapper)
    path.chmod(0o755)
    yield {"PATH": f"{path.parent}:{user.environ['PATH']}"}


def test_a_dry_run_and_why_lead_to_an_update_that_keeps_the_jobs_place(alice):
    lab = alice.lab
    occupy(lab)
    dry = alice("run", "--dry-run", *_FIRST, "train.py")
    assert dry.stdout.startswith("#!/bin/bash\n") and "Slurm expects" not in dry.stdout
    assert re.search(r"Slurm expects it to start at .*, in (9h\d+m|10h)\.", dry.stderr)
    assert "With --partition first,gpu it would start now. It may run in gpu" in dry.stderr

    (slurm_id,) = alice.run(*_FIRST, "--time", "5h", "train.py")["slurm_ids"]
    before = until(lambda: (job := lab.job(slurm_id))["Reason"] != "None" and job)
    why = alice.json("why", "job")
    assert why["expected_start"] > why["submitted"] + 9 * 3600
    assert len(why["sooner"]) == 3 and all(option["trade"] and option["in_place"] for option in why["sooner"])
    assert why["next"] == "computeai update job --partition first,gpu"

    updated = alice.json("update", "job", "--time", "8h", "--time-min", "1h", "--project", "speech", "-c", 2)
    after = lab.job(slurm_id)
    assert pick(after, "TimeLimit", "TimeMin", "Account", "NumCPUs") == ["08:00:00", "01:00:00", "speech", "2"]
    after = until(lambda: (job := lab.job(slurm_id))["AccrueTime"] != "Unknown" and job)
    assert pick(after, "SubmitTime", "AccrueTime") == pick(before, "SubmitTime", "AccrueTime")
    assert int(after["Priority"]) >= int(before["Priority"])
    assert updated["resources"] == alice.status()["resources"] and updated["resources"]["seconds"] == 8 * 3600

    alice.shell("sh", "-c", why["next"])
    job = alice.wait()
    assert job["slurm_ids"] == [slurm_id] and job["attempts"][0]["nodes"] != "n1"
    script = alice("resume", "job", "--dry-run").stdout
    assert "--time=08:00:00" in script and "--partition=first,gpu" in script and "--account=speech" in script
    assert "has ended" in alice("update", "job", "--time", "1h", status=2).stderr


def is_slurm_22(lab):
    return lab.admin("sinfo", "--version").split()[-1].startswith("22.")


def test_why_gives_the_start_of_a_sweeps_first_task(alice):
    occupy(alice.lab)
    alice.run(*_FIRST, "--array", "0-2", "--time", "5h", "train.py")
    # Backfill plans the tasks one after another. In Slurm 22.05, squeue then has the time of a later one.
    hours = 14 if is_slurm_22(alice.lab) else 9
    until(lambda: ((job := alice.status())["expected_start"] or 0) > job["submitted"] + hours * 3600)
    assert re.search(r"expects its first task to start at .*, in (9h5\dm|10h)\.", alice("why", "job").stdout)


def test_the_calls_are_those_that_the_admins_page_publishes(alice):
    page = (CHECKOUT / "docs/admin.md").read_text()
    assert "| `--dry-run` | Up to seven `sbatch --test-only`" in page
    assert "| `why` on a waiting job | One squeue, and up to seven `sbatch --test-only`" in page
    assert "| `update` | Two squeue and one `sbatch --test-only`. One `scontrol show job` and one `scontrol up" in page
    occupy(alice.lab)
    # The first use discovers the cluster and its limits. A list of partitions needs the nodes, once in each interval.
    first_use = {"scontrol": 3 + 1 + 1, "sacctmgr": 2, "sbatch": 7}
    assert count_calls(alice, "run", "--dry-run", *_FIRST, "train.py") == first_use
    (slurm_id,) = alice.run(*_FIRST, "train.py")["slurm_ids"]
    until(lambda: alice.status()["reason"])
    settings = alice.write(alice.home / ".config/computeai/config.toml", "query_interval = 300")
    # There are more than six other requests to try.
    assert count_calls(alice, "run", "--dry-run", *_FIRST, "train.py") == {"sbatch": 7, "scontrol": 2}
    assert count_calls(alice, "why", "job") == {"sbatch": 7}
    assert count_calls(alice, "update", "job", "--time", "1h") == {"squeue": 2, "sbatch": 1, "scontrol": 2}
    assert count_calls(alice, "run", "--dry-run", "--partition", "second", "train.py") == {"sbatch": 1}

    alice.write(settings, 'query_interval = 300\n[policy]\ndisabled = ["estimates", "update"]')
    assert count_calls(alice, "run", "--dry-run", *_FIRST, "train.py") == {}
    assert count_calls(alice, "why", "job") <= Counter(squeue=1)
    assert "Estimates are turned off by" in alice.run("--dry-run", "train.py", name="other")["start_note"]
    assert "Updates are turned off by" in alice("update", "job", "--time", "2h", status=2).stderr
    assert alice.lab.job(slurm_id)["TimeLimit"] == "01:00:00"


def test_a_refusal_changes_nothing(alice):
    lab = alice.lab
    alice.configure("[policy]\nmax = { time = '12h' }")
    (slurm_id,) = alice.run(*_FIRST, "--time", "20m", "--sbatch=--hold", "train.py")["slurm_ids"]
    names = ("Partition", "TimeLimit", "Reason", "MinMemoryNode", "QOS")
    before = pick(lab.job(slurm_id), *names), read_files(alice)
    complaints = {
        "--time 13h": "outside this site's bounds",
        "--partition brief --time 1h": "over the limit",
        "--account none": "Try: other options\n",
        "--gpus 2": "computeai cancel job && computeai resume job --gpus 2",
    }
    if is_slurm_22(lab):
        # This release takes the partitions, and then refuses to raise the limit above that of the first one.
        complaints["--partition brief,second --time 1h --time-min 10m"] = "only as far as its first partition allows"
    for options, complaint in complaints.items():
        assert complaint in alice("update", "job", *options.split(), status=2).stderr
        assert (pick(lab.job(slurm_id), *names), read_files(alice)) == before
    # What the user names is sent to Slurm, even if the records say so already.
    alice.shell("scontrol", "update", f"JobId={slurm_id}", "TimeLimit=5")
    alice("update", "job", "--time", "20m")
    assert pick(lab.job(slurm_id), *names) == before[0]


def test_a_job_that_starts_during_the_update_keeps_its_request(alice):
    (slurm_id,) = alice.run(*_FIRST, "--time", "5h", "--sbatch=--hold", "train.py", "--at", 0)["slurm_ids"]
    before = read_files(alice)
    with starting_just_before_the_update(alice, slurm_id) as environ:
        # With the new plan, its srun would ask for more CPUs than the job has, and fail.
        assert "has just started" in alice("update", "job", "--time", "1m", "-c", 8, status=2, env=environ).stderr
    assert alice.lab.job(slurm_id)["TimeLimit"] == "05:00:00"
    assert read_files(alice) == before
    alice.until_logged("waiting")
    assert "is running" in alice("update", "job", "--time", "1m", status=2).stderr


@pytest.mark.heavy
def test_why_leads_into_a_gap_that_backfill_can_use(alice):
    lab = alice.lab
    flags = ["--nodes=4", "--exclusive", "--time=8:00:00", "--chdir=/", "--output=/dev/null", "--priority=1000000"]
    large = lab.admin("sbatch", "--parsable", *flags, "--wrap=true")
    until(lambda: lab.job(large)["StartTime"] != "Unknown")
    (slurm_id,) = alice.run("--time", "20h", "train.py")["slurm_ids"]
    why = until(lambda: (found := alice.json("why", "job"))["reason"] == "Priority" and found)
    # The other partitions have the same nodes, for which the large job waits.
    assert why["sooner"] == [] and why["next"] == "computeai update job --time-min 30m"
    assert "must save and resume" in why["maybe_sooner"]["trade"]
    alice.shell("sh", "-c", why["next"])
    assert alice.wait()["slurm_ids"] == [slurm_id] and lab.job(large)["JobState"] == "PENDING"


@pytest.mark.heavy
def test_a_requeued_job_stops_in_time_for_its_new_limit_which_its_sbatch_file_has_too(alice):
    lab = alice.lab
    (slurm_id,) = alice.run(*_FIRST, "--time", "5h", *_WAITS)["slurm_ids"]
    alice.until_logged("waiting")
    lab.admin("scontrol", "requeuehold", slurm_id)
    until(lambda: lab.job(slurm_id)["JobState"] == "PENDING")
    assert "no time left" in alice("update", "job", "--total-time", "2s", status=2).stderr
    alice("update", "job", "--time", "20s", "--total-time", "1h", "--partition", "second", "--mem", "1G")
    assert lab.job(slurm_id)["Priority"] == "0"
    lab.admin("scontrol", "release", slurm_id)
    job = until(lambda: (found := alice.status())["attempts"][1:] and found["attempts"][1]["cause"] and found)
    assert causes(job)[:2] == ["requeued", "time-limit"]
    assert job["attempts"][1]["nodes"] == "n2" and job["attempts"][1]["seconds"] < 45
    alice.shell("sbatch", "--hold", "--job-name=successor", alice.folder("job") / "requests/1.sbatch")
    assert lab.admin("squeue", "-h", "--name=successor", "-o", "%P %l %m") == "second 1:00 1G"


@pytest.mark.heavy
def test_only_the_waiting_tasks_of_a_sweep_change(alice):
    lab = alice.lab
    (array,) = alice.run(*_FIRST, "-c", 2, "--array", "0-3", "--time", "5h", *_WAITS)["slurm_ids"]
    alice.until_logged("waiting", name="job/0")
    assert "change together" in alice("update", "job/2", "--time", "1h", status=2).stderr
    alice.shell("scontrol", "hold", f"{array}_[1-3]")
    lab.admin("scontrol", "update", f"JobId={array}_1", "Partition=second")
    with starting_just_before_the_update(alice, f"{array}_1") as environ:
        updated = alice.json("update", "job", "--time", "1h", "--partition", "second", "-c", 3, env=environ)
    assert (updated["changed_tasks"], updated["running_tasks"]) == (2, 2)
    # The task that has started meanwhile runs with the CPUs that it has.
    alice.until_logged("waiting", name="job/1")
    limits = [lab.job(f"{array}_{task}")["TimeLimit"] for task in range(4)]
    assert limits == ["05:00:00", "05:00:00", "01:00:00", "01:00:00"]
    assert alice.status()["resources"]["seconds"] == 3600
    assert [alice.status(f"job/{task}")["resources"]["cpus_per_task"] for task in range(4)] == [2, 2, 3, 3]

    # Slurm brings the first task back with two CPUs, so its srun must not ask for three.
    lab.admin("scontrol", "requeue", f"{array}_0")
    lab.admin("scontrol", "release", f"{array}_2")
    alice.until_logged("waiting", name="job/2")
    alice.until_logged("waiting", attempt=2, name="job/0")
    alice("cancel", "job")
    assert "--time=01:00:00" in alice("resume", "job", "--dry-run").stdout


@pytest.mark.heavy
def test_each_array_of_a_large_sweep_and_each_part_of_a_job_with_roles_changes(alice):
    lab = alice.lab
    arrays = alice.run("--array", "0-1199", "--sbatch=--hold", "train.py")["slurm_ids"]
    assert alice.json("update", "job", "--time", "1h")["changed_tasks"] == 1200
    assert lab.admin("squeue", "-h", "--user=alice", "-o", "%l").split() == ["1:00:00"] * len(arrays) == ["1:00:00"] * 2
    alice("cancel", "job")

    roles = """\
        [[roles]]
        name = "learner"
        command = ["python3", "train.py"]
        gpus = 2
        [[roles]]
        name = "actor"
        command = ["true"]
        ranks = 2
    """
    alice.write("job.toml", roles)
    (leader,) = alice.run("--partition", "first", "job.toml", name="roles")["slurm_ids"]
    alice("update", "roles", "--time", "1h", "--partition", "gpu")
    assert alice.wait("roles")["slurm_ids"] == [leader]
    assert [pick(lab.job(f"{leader}+{part}"), "Partition", "TimeLimit") for part in (0, 1)] == [["gpu", "01:00:00"]] * 2


@pytest.mark.heavy
def test_a_key_of_the_terminal_ui_takes_the_best_suggestion(alice):
    occupy(alice.lab)
    (slurm_id,) = alice.run(*_FIRST, "train.py")["slurm_ids"]
    with Terminal(alice) as terminal:
        terminal.sees("pending")
        terminal.press("Enter")
        terminal.sees("Curves")
        terminal.press(*["Tab"] * 4)
        terminal.sees("Press o")
        terminal.press("o")
        terminal.sees("Press u to give it --partition first,gpu.")
        terminal.press("u")
        terminal.sees("Update job?")
        terminal.press("y")
        terminal.sees("Updated job")
    assert alice.wait()["slurm_ids"] == [slurm_id]


@pytest.mark.heavy
def test_a_dry_run_works_while_the_controller_is_down(alice):
    alice("jobs")
    alice.run("--sbatch=--hold", "train.py")
    alice.lab.stop_daemon("slurmctld")
    try:
        dry = alice("run", "--dry-run", "train.py")
        assert dry.stdout.startswith("#!/bin/bash\n") and "There is no estimate, since Slurm" in dry.stderr
        assert "quotas were not checked" in dry.stderr
        alice("update", "job", "--time", "1h", status=3)
    finally:
        alice.lab.start_controller()
    # The failed query is cached for a moment.
    until(lambda: not alice.json("status", "job", status=None)["query_error"])
    assert alice.status()["resources"]["seconds"] == 4 * 3600
