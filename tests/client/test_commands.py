import json
import os
import subprocess

import onnx

from tests.models import WEIGHTS, linear_onnx
from tests.registry.conftest import tree
from tests.serving.support import X, connected, new_key, serve, with_triton
from tests.support import SCRIPTS, until


def inodes(laptop):
    return {path.name: path.stat().st_ino for path in laptop.far.scratch.rglob("uploads/*/project/**/*.py")}


def test_code_is_sent_and_only_what_has_changed_again(laptop):
    laptop.write("pkg/helper.py", "WORD = 'first'")
    laptop.write(
        "pkg/main.py", "import helper, os, sys; print(helper.WORD, sorted(os.listdir('..')), ascii(sys.argv[1:]))"
    )
    for name in ("gone.py", "outputs/old.txt", "results/kept.txt", ".venv/pyvenv.cfg"):
        laptop.write(name)
    laptop.shell(
        "sh", "-c", "git init -q && git add pkg results && git -c user.name=a -c user.email=a@example.org commit -qm a"
    )
    job = laptop.run("--wait", laptop.project / "pkg/main.py", b"\xff", "$(x) 'y", cwd=laptop.project / "pkg")
    assert job["code"]["commit"] == laptop.shell("git", "rev-parse", "HEAD").stdout.strip()
    assert laptop.log() == """first ['gone.py', 'pkg', 'results', 'train.py'] ['\\udcff', "$(x) 'y"]\n"""
    before = inodes(laptop)
    (laptop.project / "pkg/helper.py").write_text("WORD = 'later'")
    (laptop.project / "gone.py").unlink()
    laptop("resume", "job", "--fresh-code", "--wait")
    assert "later ['pkg'," in laptop.log()
    assert laptop.json("report", "job") == laptop.far.json("report", "job")
    assert {name for name, inode in before.items() if inodes(laptop).get(name) != inode} == {"helper.py", "gone.py"}
    assert "Try: train.py" in laptop("run", "trian.py", status=2).stderr


def test_every_report_is_as_on_the_cluster(laptop):
    laptop.write("rows.csv", "lr\n1\n2\n")
    laptop.run("--wait", "train.py")
    laptop.run("--wait", "--sweep-file", "rows.csv", "echo", "loss={lr}", name="sweep")
    for line in (
        "jobs",
        "status job",
        "status sweep",
        "why job",
        "logs job",
        "metrics job",
        "metrics sweep",
        "checkpoints job --json",
        "path job",
        "models list",
        "models show job",
        "rm job --dry-run",
        "deployments",
        "keys list",
    ):
        assert laptop(*line.split()).stdout == laptop.far(*line.split()).stdout, line
    assert "passed" in laptop("doctor", "--test").stdout and "total" in laptop("clean").stdout
    laptop.write("logs/old.txt")
    laptop.write("own.sbatch", "#!/bin/sh\n#SBATCH -J own -o logs/own.out\ncat rows.csv\n")
    assert laptop("sbatch", "--parsable", "own.sbatch").stdout.strip().isdecimal()
    laptop.wait("own")
    assert laptop.log(name="own") == "lr\n1\n2\n"
    laptop("rm", "job", "sweep", "-y")
    assert [job["name"] for job in laptop.json("jobs")] == ["own"]


def test_files_there_and_back(laptop):
    for number in range(2500):
        (laptop.project / f"pets/{number % 7}").mkdir(parents=True, exist_ok=True)
        (laptop.project / f"pets/{number % 7}/{number} é.txt").write_text(str(number))
    laptop.write("pets/big.bin", os.urandom(3 * 2**20))
    item = json.loads(laptop("data", "add", "pets", "--json").stdout)
    assert (item["files"], item["source"]) == (2501, str(laptop.project / "pets"))
    assert not list(laptop.far.scratch.rglob("uploads/*"))
    laptop("data", "get", "pets", "back")
    assert tree(laptop.project / "back") == tree(laptop.project / "pets")
    laptop.write("back/0/0 é.txt", "mine")
    assert "differs" in laptop("data", "get", "pets", "back", status=2).stderr
    laptop("data", "edit", "pets", "0/0 é.txt", env={"EDITOR": "sed -i s/0/zero/"})
    assert "changed" in laptop("data", "diff", "pets").stdout
    laptop("data", "add", "--link", laptop.far.write("there/a.txt", "a").parent)
    laptop("data", "get", "there")
    assert tree(laptop.project / "there") == {"a.txt": b"a"}
    laptop("code", "add", laptop.write("shared.py", "WORD = 'shared'"))
    onnx.save(
        linear_onnx(), laptop.project / "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    laptop.write("build.py", "def load(path): ...")
    model = json.loads(laptop("models", "add", "net.onnx", "--loader", "build:load", "--json").stdout)
    assert model["files"] == 2 and model["loader_is_kept"]
    stored = next(laptop.far.home.rglob("store/models/*/files/w.bin"))
    stored.write_bytes(bytes(48))
    assert "altered" in laptop("models", "get", "net", status=1).stderr and not (laptop.project / "net/w.bin").exists()


def test_a_cut_transfer_goes_on_where_it_was(laptop, world):
    path = laptop.write("big.bin", os.urandom(2**20) * 300)
    for argv, place in (
        (("data", "add", "big.bin"), laptop.far.scratch),
        (("data", "get", "big", "back"), laptop.project),
    ):
        with laptop.start("computeai", *argv) as process:
            partial = until(lambda: next((p for p in place.rglob("*.part") if p.stat().st_size > 2**23), None))  # noqa: B023
            with partial.open("rb") as held:
                assert world.cut()
                assert process.wait() == 0 and "connecting again" in process.stderr.read()
                assert os.fstat(held.fileno()).st_size == path.stat().st_size  # the same file went on
    assert subprocess.call(["cmp", path, laptop.project / "back/big.bin"]) == 0


def test_logs_go_on_without_a_gap_or_a_repeat(laptop, world):
    gate = laptop.far.home / "gate"
    laptop.run("sh", "-c", f"n=0; until test -e {gate}; do n=$((n+1)); echo $n; sleep 0.01; done")
    laptop.far.until_logged("1")
    with laptop.start("computeai", "logs", "-f", "job") as process:
        lines = []
        for _ in range(3):
            lines.append(process.stdout.readline())
            assert until(world.cut)
            assert "connecting again" in process.stderr.readline()
            newest = len(laptop.far.log().splitlines())
            while int(lines[-1]) <= newest:
                lines.append(process.stdout.readline())
        world.ip("login", "link set wan down")  # no word comes of this one
        try:
            assert "connecting again" in process.stderr.readline()
        finally:
            world.ip("login", "link set wan up")
        gate.touch()
        lines += process.stdout.readlines()
        assert process.wait() == 0
    assert "".join(lines) == laptop.far.log() and list(map(int, lines)) == list(range(1, len(lines) + 1))


def test_a_submit_that_is_cut_happens_once(laptop, world):
    laptop.run("--wait", "true", name="first")
    os.kill(world.pid_of("slurmctld"), 19)
    try:
        process = laptop.start("computeai", "run", "--json", "--name", "job", "true")
        until(lambda: list(laptop.far.scratch.rglob("names/job")))
        before = world.logins()
        assert world.cut()
        until(lambda: world.logins() > before)
    finally:
        os.kill(world.pid_of("slurmctld"), 18)
    submitted = json.loads(process.communicate()[0])
    assert (
        laptop.wait()["slurm_ids"]
        == submitted["slurm_ids"]
        == world.admin("squeue", "-h", "-t", "all", "-n", "job", "-o", "%A").split()[-1:]
    )
    assert int(submitted["slurm_ids"][0]) == int(laptop.status("first")["slurm_ids"][0]) + 1


def test_predict_and_connect_tunnel_where_forwarding_is_off(newcomer, world):
    laptop = newcomer
    laptop.add(host="cluster:2223")
    with_triton(laptop.far)
    laptop.write("net.onnx", linear_onnx().SerializeToString())
    direct, key, expected = serve(laptop, "net.onnx", "--tls")["url"], new_key(laptop), (X @ WEIGHTS).tolist()
    assert laptop.shell("curl", "-sk", direct, status=7)
    assert laptop.json("predict", "vision", "-i", laptop.write("x.json", str(X.tolist()))) == {"y": expected}
    script = laptop.write("caller.py", (SCRIPTS / "caller.py").read_text())
    with connected(laptop) as url, laptop.start(world.python, script, url, key) as calls:
        assert calls.stdout.readline().strip() == str(expected)
        before = laptop.far.json("deployments")[0]["requests"]
        assert world.cut()
        until(lambda: laptop.far.json("deployments")[0]["requests"] > before + 200)
        assert calls.communicate("")[0] == ""


def test_what_jobs_write_or_need_in_the_copy_is_never_lost(laptop):
    laptop.write("results.csv", "header\n")
    laptop.write("checkpoints/best.pt", "weights")
    laptop.write("data/big.bin", bytes(11 * 2**20))
    (laptop.project / "data/shared").symlink_to("/on/the/cluster")
    waiting = laptop.run("--sbatch=--hold", "--link", "checkpoints", "cat", "checkpoints/best.pt", name="held")
    laptop.run("--wait", "--in-place", "sh", "-c", "echo 0.93 >> results.csv; echo done > final.txt")
    there = laptop.folder("work")
    said = laptop("run", "-f", "sh", "-c", 'cat "${0#*=}"; ls', f"--in={laptop.project}/results.csv").stdout
    assert said.startswith("header\n") and "0.93" not in said and "final.txt" not in said
    assert laptop("run", "-f", "--in-place", "cat", "results.csv").stdout == "header\n0.93\n"
    laptop.write("results.csv", "new header\n")
    laptop.run("--wait", "--in-place", "true", name="later")
    assert [path.read_text() for path in sorted(there.glob("results.csv*"))] == ["new header\n", "header\n0.93\n"]
    laptop.far.shell("scontrol", "release", waiting["slurm_ids"][0])
    laptop.wait("held")
    laptop("rm", "-y", *(job["name"] for job in laptop.json("jobs")))
    for journal in laptop.far.scratch.rglob(".sent"):
        os.utime(journal, (0, 0))
    laptop("clean")
    assert list(laptop.far.scratch.rglob("uploads/*")) == [there.parent] and (there / "final.txt").exists()


def test_commands_at_once(laptop):
    for number in range(3000):
        (laptop.project / f"rows/{number % 2}").mkdir(parents=True, exist_ok=True)
        (laptop.project / f"rows/{number % 2}/{number}").touch()
    laptop.write("data/big.bin", os.urandom(2**25))
    lines = ("data add rows --name all", "data add rows --name half --only 0", "run true", "run true")
    assert [process.wait() for process in [laptop.start("computeai", *line.split()) for line in lines]] == [0] * 4
    assert [item["files"] for item in json.loads(laptop("data", "list", "--json").stdout)] == [3000, 1500]


def test_routes_and_recipes_are_the_clusters(laptop):
    laptop("providers", "add", "zhipu", "--price-in", 2, typed="sk-0123456789")
    laptop("routes", "add", "talk", "--to", "zhipu/glm", "--price-out", 3)
    for line in ("providers", "routes", "catalogue", "flavors", "usage --tokens"):
        assert laptop.json(*line.split()) == laptop.far.json(*line.split())
    assert laptop.json("routes")[0]["price"]["output"] == 3
    laptop.write("rows.jsonl", '{"instruction": "Hi"}')
    laptop("data", "add", "rows.jsonl")
    assert "no answer to learn from" in laptop("finetune", "hf://a/b", "--data", "rows", status=2).stderr
    assert "keeps no accounts" in laptop("projects", status=2).stderr
