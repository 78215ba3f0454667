"""Three Unix users in two projects, on a cluster that enforces its limits."""

import csv
import json
import subprocess
import time
from types import SimpleNamespace

import pytest

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab, obstacle
from tests.cluster.terminal import Terminal
from tests.guides import enter, lines, newest, printed
from tests.registry.conftest import zip_of
from tests.serving.support import add_linear, body_of, new_key, serve, with_triton
from tests.support import User, until

TEAMS = """\
[tenants.acme]
description = "The Acme Institute"
quota = { gpus = 12 }

[projects.vision]
tenant = "acme"
group = "vision"
members = ["alice", "bob"]
quota = { gpus = ["6", "a100:2"], cpus = 48, mem = "200G", jobs = 20, gpu-hours = 500 }

[projects.speech]
tenant = "acme"
group = "speech"
members = ["carol"]
quota = {}

[pools.sight]
nodes = "n[1-2]"
accounts = ["vision"]
whole-nodes = true

[pools.crowd]
nodes = "n3"
oversubscribe = 2

[pools.burst]
kind = "qos"
accounts = ["speech"]
quota = { gpus = 1 }
"""
PROFILE = """\
project_folder = "{root}/projects/{{project}}"
site_catalogue = "{root}/catalogue"
currency = "EUR"
prices = {{ cpu = 0.5, gpu = 10, "gpu:a100" = 20, shard = 2 }}
[flavors]
pair = {{ cpus = 6, mem = "8G", gpus = "v100:2", gpu-memory = "32G" }}
fast = {{ cpus = 2, mem = "2G", gpus = "a100:1" }}
sliver = {{ cpus = 1, mem = "1G", share = "shard:2" }}
"""


def configured(user):
    user.configure(PROFILE.format(root=user.lab.root))
    return user


def apply(root, text=TEAMS, *options, **more):
    root.write("teams.toml", text)
    return json.loads(root("admin", "apply", "teams.toml", "--json", *options, **more).stdout)


def check_a_second_run_changes_nothing(root, text=TEAMS, *options):
    assert apply(root, text, *options)["steps"] == []


@pytest.fixture(scope="module")
def centre():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab(extra="AccountingStorageEnforce=associations,limits,qos,safe") as lab:
        for name in ("projects", "catalogue"):
            (lab.root / name).mkdir()
        subprocess.run(["install", "-d", "-m", "2775", "-g", "61100", lab.root / "catalogue"], check=True)
        root = configured(User(lab.root / "home" / "root", lab, 0))
        lab.admin("sacctmgr", "-i", "add", "account", "other", "GrpJobs=7")
        yield SimpleNamespace(lab=lab, root=root, first=apply(root))


@pytest.fixture
def team(centre):
    lab = centre.lab
    users = {name: configured(log_in(lab, name)) for name in ("alice", "bob", "carol")}
    yield SimpleNamespace(lab=lab, root=centre.root, first=centre.first, **users)
    lab.reset()
    apply(centre.root, TEAMS, "--prune")


def quota_of(user, project, resource, kind="at once"):
    (found,) = (one for one in user.json("projects") if one["name"] == project)
    return next(q for q in found["quota"] if (q["account"], q["resource"], q["kind"]) == (project, resource, kind))


def test_an_admin_declares_teams(team):
    root, lab = team.root, team.lab
    assert "PartitionName=sight Nodes=n[1-2] AllowAccounts=vision OverSubscribe=EXCLUSIVE" in team.first["slurm_conf"]
    assert (lab.root / "projects/vision").stat().st_mode & 0o7777 == 0o2770
    check_a_second_run_changes_nothing(root)
    assert [one["name"] for one in root.json("projects", "--all")] == ["acme", "other", "speech", "vision"]

    smaller = TEAMS.replace('["alice", "bob"]', '"alice"').replace(", jobs = 20", "")
    team.alice.write("teams.toml", smaller.replace("cpus = 48", "cpus = 40"))
    refused = team.alice("admin", "apply", "teams.toml", status=1).stderr
    assert "AdminLevel Operator" in refused
    assert quota_of(team.alice, "vision", "cpu")["limit"] == 48

    outcome = apply(root, smaller)
    assert outcome["steps"] == []
    assert [step["what"] for step in outcome["withheld"]] == ["vision: jobs from 20 to unlimited", "bob from vision"]
    assert len(apply(root, smaller, "--prune")["steps"]) == 2
    until(lambda: team.bob.json("projects") == [])
    check_a_second_run_changes_nothing(root, smaller, "--prune")

    more = TEAMS + '[projects.brief]\ntenant = "acme"\nmembers = ["bob", "carol"]\n'
    moved = more.replace('["alice", "bob"]', '["alice"]').replace('"n[1-2]"', '"n[2-3]"')
    apply(root, moved, "--prune")
    check_a_second_run_changes_nothing(root, moved, "--prune")
    retired = more + "retired = true\n"  # which is bob's default account by now
    apply(root, retired, "--prune")
    check_a_second_run_changes_nothing(root, retired, "--prune")
    accounts = lab.admin("sacctmgr", "-nP", "show", "assoc", "format=Account,GrpJobs")
    assert "brief" not in accounts
    assert "other|7" in accounts


def test_the_guide(team):
    alice = with_triton(team.alice, PROFILE.format(root=team.lab.root))
    add_linear(alice, name="resnet")
    alice.write("birds.zip", zip_of({"a.txt": b"wren"}))
    said = [enter(alice, line.replace("small", "fast")) for line in lines("teams")]
    assert "vision" in said[0] and "fast" in said[2] and "--account=vision" in said[3]
    enter(alice, *lines("teams", 1)[:3])
    assert alice.wait(newest(alice))["state"] == "COMPLETED"
    enter(alice, *lines("teams", 1)[3:])
    assert [one["reference"] for one in team.bob.json("catalogue") if one["description"] == "Birds"]
    alice("deployments", "stop", "resnet")
    alice("catalogue", "rm", "vision:resnet")
    team.root.write("teams.toml", printed("teams", "toml")[0].replace("dana", "carol").replace("gpu[01-02]", "n[1-2]"))
    assert "PartitionName=vision" in team.root("admin", "plan", "teams.toml").stdout


def test_what_the_file_does_not_say_is_kept(team):
    bare = (
        '[tenants.acme]\n[projects.vision]\ntenant = "acme"\n[pools.sight]\nnodes = "n[1-2]"\naccounts = ["vision"]\n'
    )
    check_a_second_run_changes_nothing(team.root, bare, "--prune")
    closing = apply(team.root, '[pools.spot]\nnodes = "n[1-4]"\naccounts = ["vision"]\n')
    assert (closing["steps"], [step["what"] for step in closing["withheld"]]) == (
        [],
        ["all but vision from the pool spot"],
    )
    team.root.write("teams.toml", "[tenants.acme]\nretired = true\n[projects.vision]\n[projects.speech]\n")
    assert "cannot be retired while it holds" in team.root("admin", "plan", "teams.toml", "--prune", status=2).stderr
    decays = "PriorityDecayHalfLife" in team.lab.admin(
        "scontrol", "show", "config"
    )  # not with 22.05's default priority
    assert any("are halved" in warning for warning in team.first["warnings"]) == decays


def test_nothing_private_is_shared_by_the_way(team):
    alice = team.alice
    for name in ("notes/a.txt", "notes/.zattrs", "notes/.env", "notes/.git/config"):
        alice.write(name, "x")
    assert ".env, .git" in alice("data", "add", "notes", "--project", "vision").stderr
    assert [file["path"] for file in team.bob.json("data", "show", "vision:notes")["first_files"]] == [
        ".zattrs",
        "a.txt",
    ]
    alice.run("train.py", "--lr", "0.123456", name="bird")
    alice.wait("bird")
    until(lambda: alice.json("models", "list"))
    first = alice.json("catalogue", "add", "bird", "--project", "vision", "--price-in", 1, "--price-out", 2)
    assert "0.123456" not in team.bob("models", "show", "vision:bird", "--json").stdout
    add_linear(alice, name="bird")
    again = alice.json("catalogue", "add", "bird", "--project", "vision", "--price-in", 3)
    assert (again["reference"], again["price"]) == (first["reference"], {"input": 3, "output": 2, "requests": 0})
    alice("catalogue", "rm", "vision:bird")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"carol"', '"nobody-at-all"', 'no Unix user "nobody-at-all"'),
        ('"a100:2"', '"h100:2"', "AccountingStorageTRES="),
        ('"n3"', '"n9"', "there is no node n9"),
    ],
)
def test_what_the_cluster_lacks_is_named_before_any_change(team, old, new, named):
    team.root.write("teams.toml", TEAMS.replace(old, new) + "[projects.fresh]\n")
    assert named in team.root("admin", "apply", "teams.toml", status=2).stderr
    assert "fresh" not in team.lab.admin("sacctmgr", "-nP", "show", "account")


def test_a_quota_blocks_a_job_until_it_is_raised(team):
    alice, bob = team.alice, team.bob
    alice("projects", "use", "Vision")
    refused = alice("run", "--gpus", "a100:3", "true", status=2).stderr
    assert "The limit on a100 GPUs is 2, and it needs 3" in refused
    assert (
        "GPU hours is 500" in alice("run", "--gpus", "v100:4", "--time", "200h", "-p", "crowd", "true", status=2).stderr
    )
    assert 'not in a project "speech"' in alice("run", "--project", "speech", "true", status=2).stderr

    bob.run("--project", "vision", "--gpus", "a100:2", "sleep", "600", name="first")
    until(lambda: quota_of(alice, "vision", "gpu:a100")["left"] == 0)
    slurm_id = alice.run("--gpus", "a100:1", "true")["slurm_ids"][0]
    assert team.lab.job(slurm_id)["Account"] == "vision"
    until(lambda: "The quota of vision on a100 GPUs is 2; 2 in use, and it needs 1." in alice("why", "job").stdout)
    seen = {(job["user"], job["name"], job["state"], job["gpus"]) for job in alice.json("jobs", "--project", "acme")}
    assert seen == {("bob", "first", "RUNNING", 2), ("alice", "job", "PENDING", 1)}
    assert "a100 GPUs" in alice("projects").stdout

    apply(team.root, TEAMS.replace("a100:2", "a100:3"))
    alice.wait()
    assert bob.status("first")["state"] == "RUNNING"


def test_pools_admit_their_own_projects(team):
    alice, carol = team.alice, team.carol
    assert 'partition "sight" is closed to speech' in carol("run", "-p", "sight", "true", status=2).stderr
    assert "qos" in alice("run", "--qos", "burst", "true", status=None).stderr.lower()
    assert alice.json("jobs") == []
    carol.run("--qos", "burst", "true")
    carol.wait()
    apply(team.root, TEAMS.replace("a100:2", "a100:4"))
    slurm_id = alice.run("-p", "sight", "true")["slurm_ids"][0]
    alice.wait()
    assert team.lab.job(slurm_id)["NumCPUs"] == "16"


def test_flavors_and_two_jobs_on_one_gpu(team):
    alice, carol = team.alice, team.carol
    offered = {one["name"]: (one["price"], one["could_start"]) for one in carol.json("flavors")}
    assert offered == {"pair": (23, 4), "fast": (21, 8), "sliver": (4.5, 8)}
    assert {one["name"]: one["could_start"] for one in alice.json("flavors")} == {"pair": 3, "fast": 2, "sliver": 8}
    planned = carol.run("--dry-run", "--flavor", "pair", "--nodes", "2", "--time", "1h", "true")["plan"]
    assert [planned["allocation"][key] for key in ("gpus", "ranks", "cpus_per_task", "memory_mb")] == [4, 4, 3, 8192]
    assert planned["cost"]["most"] == 2 * 23 * 3  # three attempts' time
    assert (
        "at most 21.00 EUR" in carol("run", "--dry-run", "--flavor", "fast", "-t", "1h", "--no-requeue", "true").stderr
    )
    assert "Try: pair" in carol("run", "--flavor", "pari", "true", status=2).stderr

    for user in (alice, carol):
        user.run("--flavor", "sliver", "sh", "-c", "echo on $SLURMD_NODENAME gpu $CUDA_VISIBLE_DEVICES; sleep 600")
    for user in (alice, carol):
        user.until_logged("on n4 gpu 0\n")
    assert [user.status()["state"] for user in (alice, carol)] == ["RUNNING", "RUNNING"]
    offered = {one["name"]: one["could_start"] for one in carol.json("flavors")}
    assert (offered["sliver"], offered["pair"]) == (6, 3)


def test_roles_take_flavors(team):
    role = '[[roles]]\nname = "{0}"\nflavor = "{0}"\nshell = "echo $SLURMD_NODENAME sees $CUDA_VISIBLE_DEVICES"\n'
    team.carol.write("job.toml", role.format("fast") + role.format("sliver"))
    planned = team.carol.run("--time", "1h", "--no-requeue", "job.toml")["plan"]
    assert planned["cost"]["hourly"] == 21 + 4.5
    team.carol.wait()
    assert team.carol.log("--role", "fast") in ("n1 sees 0\n", "n2 sees 0\n")
    assert team.carol.log("--role", "sliver") == "n4 sees 0\n"


def test_a_member_shares_and_a_stranger_is_refused(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    alice.write("birds/train/a.txt", "wren")
    alice.write("helpers.py", "ANSWER = 42")
    alice.write("tiny.sif", "an image")
    for line in (
        "data add birds --project vision",
        "code add helpers.py",
        "code publish helpers --project vision",
        "images publish tiny.sif --project vision",
    ):
        alice.shell("sh", "-c", f"umask 077; computeai {line}")
    assert ("vision", "birds", "alice") in [(i["project"], i["name"], i["author"]) for i in bob.json("data", "list")]
    script = "import helpers, os; print(helpers.ANSWER, open(os.environ['DATASET_DIR'] + '/birds/train/a.txt').read())"
    bob.run("--project", "vision", "--data", "birds", "python3", "-c", script)
    bob.wait()
    assert "42 wren" in bob.log()
    (image,) = bob.json("images")
    assert image["reference"] == "project://vision/tiny"
    assert bob.shell("cat", image["path"]).stdout == "an image"

    bob.write("b.txt", "tit")
    bob.shell("sh", "-c", "umask 077; computeai data edit birds --add b.txt")
    alice("data", "get", "vision:birds", "out")
    assert (alice.project / "out/b.txt").read_text() == "tit"
    alice.home.chmod(0o700)
    assert "added by alice" in bob("data", "rm", "birds@1", "--yes", status=2).stderr
    assert (
        "cannot read" in alice("data", "add", "--link", alice.project / "birds", "--project", "vision", status=2).stderr
    )

    for words in (("data", "show", "vision:birds"), ("run", "--data", "vision:birds", "true")):
        assert "for the Unix group vision" in carol(*words, status=2).stderr
    assert "birds" not in carol("data", "list").stdout
    assert "Permission denied" in carol.shell("cat", image["path"], status=1).stderr


def test_a_listed_model_is_deployed_and_members_see_its_use(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    with_triton(bob, PROFILE.format(root=team.lab.root))
    add_linear(alice, name="linear")
    line = "computeai catalogue add linear --description Lines --price-requests 2"
    alice.shell("sh", "-c", f"umask 077; {line} --project vision && {line} --site")
    assert [one["reference"] for one in bob.json("catalogue")] == ["vision:linear@1", "site:linear@1"]
    assert [(one["description"], one["price"]["requests"]) for one in carol.json("catalogue")] == [("Lines", 2)]
    assert "you may not add to site" in carol("catalogue", "rm", "linear", status=2).stderr
    assert "vision:linear or site:linear" in bob("serve", "linear", status=2).stderr

    now = serve(bob, "vision:linear", "--project", "vision")
    key = new_key(bob, "--holder", "alice")

    def shared_authority():
        listed = alice.json("deployments", "--project", "vision")
        return next((one["ca_certificate"] for one in listed if one["urls"] == [now["url"]]), None)

    curl = ["curl", "-fs", "--cacert", until(shared_authority), "-H", f"Authorization: Bearer {key}"]
    curl += ["-d", json.dumps(body_of())]
    until(lambda: alice.shell(*curl, f"{now['url']}/v2/models/vision/infer", status=None).returncode == 0)

    def used_by_alice():
        # The project also lists the stopped deployments of earlier tests.
        listed = alice.json("deployments", "--project", "vision")
        return [one for one in listed if one["name"] == "vision" and one["holders"].get("alice")]

    (seen,) = until(used_by_alice)
    assert (seen["owner"], seen["state"], seen["urls"]) == ("bob", "READY", [now["url"]])
    assert "Unix group vision" in carol("deployments", "--project", "vision", status=2).stderr
    alice("catalogue", "rm", "site:linear")
    assert carol.json("catalogue") == []


def test_usage_agrees_with_slurm_to_the_second(team):
    carol, lab = team.carol, team.lab
    since = time.strftime("%Y-%m-%dT%H:%M:%S")
    script = """
        import os, time
        if os.environ["COMPUTEAI_ATTEMPT"] == "1":
            began = time.time()
            while time.time() < began + 600:
                path = os.environ["CHECKPOINT_DIR"] + "/epoch_1.bin"
                if time.time() > began + 4 and not os.path.exists(path):
                    open(path, "w").write("weights")
                print("for", int(time.time() - began), flush=True)
                time.sleep(0.5)
    """
    carol.write("slow.py", script)
    slurm_id = carol.run("--flavor", "fast", "slow.py")["slurm_ids"][0]
    carol.until_logged("for 7")
    carol("requeue", "job")
    carol.wait()

    def runs():
        rows = lab.admin("sacct", "-aDXnP", "-j", slurm_id, "-o", "State,ElapsedRaw").splitlines()
        return rows[-1].startswith("COMPLETED") and [int(row.split("|")[1]) for row in rows]

    first, second = until(runs)
    (line,) = (one for one in carol.json("usage", "--by", "job", "--since", since) if one["job"] == slurm_id)
    assert (line["name"], line["jobs"], line["attempts"]) == ("job", 1, 2)
    assert line["gpu_hours"] * 3600 == pytest.approx(first + second)
    assert line["cpu_hours"] * 3600 == pytest.approx(2 * (first + second))
    assert line["cost"] == pytest.approx(21 * (first + second) / 3600)
    assert 2 <= line["lost_gpu_hours"] * 3600 <= first - 4
    (as_seen,) = (
        one for one in team.root.json("usage", "--all", "--by", "job", "--since", since) if one["job"] == slurm_id
    )
    assert as_seen["lost_gpu_hours"] * 3600 == pytest.approx(first)
    assert "speech" not in team.alice("usage").stdout
    assert "█" in carol("usage", "--plot", "--by", "month").stdout


def test_the_screens_switch_projects_and_show_usage(team):
    team.bob.run("--gpus", "1", "sleep", "600", name="bobs-run")
    until(lambda: "bob" in team.alice("usage", "--by", "user").stdout)  # accounting lags behind the queue
    with Terminal(team.alice, size=(120, 30)) as terminal:
        terminal.sees("Keys")
        terminal.press("P")
        terminal.sees("vision", "acme", "bobs-run", "GPU hours")
        terminal.press("Enter")
        terminal.sees("vision on lab")
        terminal.press("U")
        terminal.sees("hours by project")
        terminal.press("b")
        terminal.sees("hours by user", "bob")
    assert team.alice.run("--dry-run", "true")["plan"]["allocation"]["account"] == "vision"


def test_a_month_of_100_000_jobs_takes_one_query(team):
    lab, start = team.lab, int(time.mktime((2024, 1, 10, 0, 0, 0, 0, 0, -1)))
    slurm_id = team.carol.run("--gpus", "a100:1", "-c", "2", "true", name="model")["slurm_ids"][0]
    team.carol.wait("model")
    until(lambda: "COMPLETED" in lab.admin("sacct", "-aXn", "-j", slurm_id, "-o", "State"))

    def sql(text):
        return lab.admin("mariadb", "--no-defaults", "-NB", "-S", f"{lab.root}/db.sock", "slurm_acct_db", "-e", text)

    (table,) = sql("show tables like '%job_table'").split()
    changed = {"id_job": "1000000 + seq", "job_name": "'=cmd()'", "job_db_inx": "1000000 + seq"}
    changed["account"] = "'speech'"
    changed |= dict.fromkeys(("time_submit", "time_eligible", "time_start"), f"{start} + 20 * seq")
    changed["time_end"] = f"{start} + 20 * seq + 36"
    columns = [line.split()[0] for line in sql(f"show columns from {table}").splitlines()]
    values = ", ".join(changed.get(name, f"`{name}`") for name in columns)
    sql(f"insert into {table} select {values} from {table}, seq_1_to_100000 where id_job = {slurm_id}")

    def queries():
        lines = [line for line in lab.admin("sacctmgr", "show", "stats").splitlines() if "DBD_GET_JOBS_COND" in line]
        return int(lines[0].split("count:")[1].split()[0])

    before = queries()
    months = team.carol.json("usage", "--by", "month", "--since", "2024-01", "--until", "2024-02")
    assert queries() == before + 1
    assert [line["month"] for line in months] == ["2024-01", "2024-02"]
    assert sum(line["gpu_hours"] for line in months) == pytest.approx(1000)
    table = team.carol("usage", "--csv", "--by", "job", "--since", "2024-01-10", "--until", "2024-01-10T00:01").stdout
    assert [row["name"] for row in csv.DictReader(table.splitlines())] == ["'=cmd()"] * 2


def test_without_accounting_these_commands_say_why(own_cluster):
    user = configured(own_cluster(accounting=False))
    user.write("teams.toml", TEAMS)
    for line in ("projects", "usage", "admin plan teams.toml", "jobs --project a", "run --project a true"):
        assert "this cluster keeps no accounts" in user(*line.split(), status=2).stderr
    assert [one["could_start"] for one in user.json("flavors")] == [4, 8, 8]
    user.run("--flavor", "fast", "true")
    user.wait()


def test_usage_prices_a_job_as_its_quote_did_where_slurm_records_no_type(own_cluster):
    user = configured(own_cluster(extra="AccountingStorageTRES=gres/gpu"))
    quote = user.run("--gpus", "a100:1", "--cpus-per-task", 2, "sleep", "2")["plan"]["cost"]["hourly"]
    user.shell("sbatch", "--wait", "-J", "plain", "-N2", "-w", "n[2-3]", "--gres=gpu:1", "--wrap", "sleep 2")
    user.wait()

    def hourly():
        lines = [line for line in user.json("usage", "--by", "job") if line["cpu_hours"]]
        return len(lines) == 2 and {line["name"]: 2 * line["cost"] / line["cpu_hours"] for line in lines}

    assert "a100" not in user.lab.admin("sacct", "--allusers", "--parsable2", "--format=AllocTRES")
    assert quote == 21
    assert until(hourly) == pytest.approx({"job": 21, "plain": 31})
