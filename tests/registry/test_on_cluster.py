import json
import os
from pathlib import Path

from tests.registry.conftest import tar_of, tree
from tests.support import causes, until

READS = """
    import os, pathlib, runpy, helper, by_hand
    data = pathlib.Path(os.environ["DATASET_DIR"])
    print("sees", *((data / name).read_text() for name in ("set/a", "other/a", "mine")), helper.VALUE)
    try:
        (data / "set/cache").touch()
    except PermissionError:
        runpy.run_path("train.py")
    """


def add_version(user, value):
    user.write("set/a", value)
    user.write("shared/helper.py", f"VALUE = {value!r}")
    for argv in (
        ("data", "add", "set"),
        ("data", "add", "set", "--name", "other"),
        ("code", "add", "shared/helper.py"),
    ):
        user(*argv)


def test_pinned_versions_hold_from_the_queue_to_the_model(alice):
    add_version(alice, "one")
    workspace = alice.scratch / "computeai/lab"
    alice.write(workspace / "datasets/mine", "mine")
    alice.write(workspace / "code/by_hand.py")
    alice.write("reads.py", READS)
    alice.shell("sh", "-c", "git init && git add . && git -c user.name=t -c user.email=t@example.org commit -m x")
    (slurm_id,) = alice.run("--data", "set", "--sbatch=--hold", "--setup", "true", "reads.py", "--at", 2)["slurm_ids"]
    add_version(alice, "two")
    for kind, name in (("data", "set@1"), ("data", "set"), ("code", "helper@1")):
        assert "in use by job" in alice(kind, "rm", name, "-y", status=2).stderr
    alice.shell("scontrol", "release", slurm_id)
    alice.until_logged("waiting")
    alice.lab.preempt(alice.status()["attempts"][0]["nodes"])
    job = alice.wait()
    assert causes(job) == ["preempted", "completed"] and job["datasets"] == ["set@1"]
    assert all("sees one two mine one" in alice.log("--attempt", attempt) for attempt in (1, 2))
    until((alice.folder("job") / "catalogued.json").exists)  # by the job itself
    model = json.loads(alice("models", "show", "job", "--json").stdout)
    assert Path(model["path"]).is_relative_to(alice.home) and model["path"].endswith("epoch_3.pt")
    lineage, commit = model["lineage"], alice.shell("git", "rev-parse", "HEAD").stdout.strip()
    assert (lineage["datasets"], lineage["code"], lineage["commit"]) == (["set@1"], ["helper@1"], commit)
    assert alice.json("resume", "job", "--dry-run")["plan"]["inputs"]["datasets"][0]["version"] == 1
    alice("data", "rm", "set@1", "-y")
    assert 'no version "1"' in alice("resume", "job", status=2).stderr
    alice.run("--wait", "reads.py", name="latest")
    assert "sees two two mine two" in alice.log(name="latest")


def test_a_local_copy_is_made_once_on_each_node_and_removed(alice):
    add_version(alice, "one")
    disk = alice.write(alice.scratch / "local/.keep").parent
    alice.configure(f"local_disk = '{disk}'")
    script = "echo $(realpath $DATASET_DIR/set) $(cat $DATASET_DIR/set/a $DATASET_DIR/other/a)"
    alice.run("--wait", "--nodes", 2, "--ntasks-per-node", 2, "--data", "set", "--local-copy", "sh", "-c", script)
    logs = [alice.log("--rank", rank) for rank in range(4)]
    places = [log.split()[-2] for log in logs]
    assert all(log.endswith(" oneone\n") for log in logs) and all(place.startswith(str(disk)) for place in places)
    assert (
        places[0] == places[1] != places[2] == places[3] and sum("computeai: copied set@1" in log for log in logs) == 2
    )
    until(lambda: not list(disk.glob("*/*")))
    alice.run("--wait", "--sweep", "n=1..3", "--pack", 3, "--data", "set", "--local-copy", "true", name="pack")
    assert ["copied" in alice.log(name=f"pack/{task}") for task in range(3)] == [True, False, False]


def test_a_full_disk_leaves_earlier_versions_whole(alice):
    home = alice.lab.small_disk / "full"
    home.mkdir()
    os.chown(home, alice.uid, alice.uid)
    alice.environ["COMPUTEAI_WORKSPACE"] = str(home)
    files = {"a": os.urandom(2**20)}
    alice.write("first.tar", tar_of(files))
    first = json.loads(alice("data", "add", "first.tar", "--name", "set", "--json").stdout)
    alice.write("small-files.tar", tar_of({str(number): b"%d" % number for number in range(9000)}))
    alice.write("large.bin", os.urandom(20 * 2**20))
    assert "filled up" in alice("data", "add", "small-files.tar", "--name", "set", status=1).stderr
    assert "does not fit" in alice("data", "add", "large.bin", "--name", "set", status=2).stderr
    assert tree(home / "datasets/set") == files and os.listdir(home / "store/datasets") == [
        Path(first["path"]).parent.name
    ]
    alice.shell("sh", "-c", f"chmod -R u+w {home} && rm -r {home}/*")
