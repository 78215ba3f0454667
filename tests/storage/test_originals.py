"""A job never changes the user's project by accident, and says what it misses of it."""

import sqlite3
from contextlib import closing

import pytest

from computeai_hpc.jobs.planning import runners
from tests.registry.conftest import tree

LARGE = b"x" * (11 * 2**20)


def with_data(user):
    for name in ("predictions.csv", "notes.txt", "moved.bin", "table.parquet", "features.h5", "1.pt"):
        user.write(name, LARGE)
    for number in range(1100):
        (user.project / f"samples/{number % 2}").mkdir(parents=True, exist_ok=True)
        (user.project / f"samples/{number % 2}/{number}.txt").write_text("old")


def test_each_task_gets_its_own_copy_when_it_writes(user):
    with_data(user)
    script = """
        import h5py, os, pathlib, pyarrow.parquet, shutil, sys, torch
        task = sys.argv[1]
        pathlib.Path("predictions.csv").write_text(task)
        open("notes.txt", "a").write(task)
        os.rename("moved.bin", "there.bin")
        open("there.bin", "r+").write(task)
        open("samples/1/1.txt", "w").write(task)
        os.remove("samples/0/0.txt")
        os.makedirs("samples/new")
        torch.save(task, "1.pt")
        h5py.File("features.h5", "w").close()
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "table.parquet")
        print(sum(len(names) for _, _, names in os.walk("samples")), os.path.getsize("notes.txt"), torch.load("1.pt"))
        """
    user.write("main.py", script)
    before = tree(user.project)
    said = user("run", "--name", "job", "--wait", "--sweep", "k=1,2", "--max-parallel", 2, "main.py", "{k}").stderr
    assert "Python gets its own copy when it writes to 1.pt, features.h5" in said
    assert tree(user.project) == before
    for task in (0, 1):
        work = user.folder("work", f"job/{task}")
        assert {(work / name).read_text() for name in ("predictions.csv", "samples/1/1.txt")} == {str(task + 1)}
        assert user.log(name=f"job/{task}") == f"1099 {len(LARGE) + 1} {task + 1}\n"
    assert user.status()["warnings"] == []


def test_the_processes_of_a_task_share_one_copy(user):
    with_data(user)
    script = """
        import multiprocessing
        def work(number):
            barrier.wait()
            with open("notes.txt", "a") as file:
                file.write("y")
            if number % 2:
                open(f"samples/new-{number}", "w").close()
            for _ in range(3000):
                assert open("samples/1/7.txt").read() == "old"
        barrier = multiprocessing.Barrier(8)
        multiprocessing.Pool(8).map(work, range(8), chunksize=1)
        """
    user.write("main.py", script)
    user.run("--wait", "--array", "0-3", "main.py")
    for task in range(4):
        work = user.folder("work", f"job/{task}")
        assert ((work / "notes.txt").read_text().count("y"), len(list(work.glob("samples/new-*")))) == (8, 4)


def test_other_ways_to_change_a_file_get_a_copy_too(user):
    with_data(user)
    user.write("stats.json", "old")
    with closing(sqlite3.connect(user.project / "results.db")) as database, database:
        database.execute("create table runs as select zeroblob(11000000)")
    script = """
        import os, sqlite3
        open("samples/../stats.json", "w")
        os.chmod("notes.txt", 0o400)
        sqlite3.connect("results.db").executescript("delete from runs")
        """
    user.write("main.py", script)
    before = tree(user.project)
    assert user.run("--wait", "main.py")["warnings"] == []
    assert tree(user.project) == before and (user.project / "notes.txt").stat().st_mode & 0o200


def test_what_a_job_wrote_in_a_linked_folder_outlasts_fresh_code(user):
    with_data(user)
    user.write("main.py", "open('samples/cache', 'w').write('kept'); exit(1)")
    user.run("--wait", "main.py", status=1)
    user.write("main.py", "print(open('samples/cache').read())")
    user("resume", "job", "--fresh-code", "--wait")
    assert user.log("--attempt", 2) == "kept\n"


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        ('[ -d .venv ] || echo "run uv sync first"', True),
        ("true || uv pip install six", True),
        ("true || uv --quiet sync", False),
        ("true || uv pip install -e .", False),
    ],
)
def test_only_a_job_that_installs_the_project_goes_without_its_environment(user, line, is_kept):
    user.write(".venv/pyvenv.cfg")
    user.write("run.sh", line)
    user.run("--wait", "bash", "run.sh")
    assert (user.folder("work") / ".venv").exists() == is_kept


@pytest.mark.parametrize(
    ("line", "variables"), [("uv run --active a.py", {"UV_NO_SYNC": "1"}), ("# uv run --active", {})]
)
def test_a_runner_in_a_comment_sets_no_variable(tmp_path, line, variables):
    assert runners.variables([line], [], tmp_path, {}) == variables


def test_a_linked_folder_that_the_script_clears_is_the_tasks_own(user):
    with_data(user)
    user.run("--wait", "python", "-c", "import os, shutil; shutil.rmtree('samples'); os.mkdir('samples')")
    assert len(list(user.project.glob("samples/*/*"))) == 1100


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "echo new > predictions.csv; echo new > samples/1/1.txt"],
        ["python", "-c", "import os; [open(os.path.realpath(x), 'w') for x in ('predictions.csv', 'samples/1/1.txt')]"],
    ],
)
def test_a_write_that_went_through_is_reported(user, command):
    with_data(user)
    (warning,) = user.run("--wait", *command)["warnings"]
    assert warning.endswith("to which it has links: predictions.csv, samples/1/1.txt.")


@pytest.mark.parametrize("option", ["--link=predictions.csv", "--in-place"])
def test_a_user_who_asks_for_it_writes_through(user, option):
    user.write("predictions.csv", LARGE)
    job = user.run("--wait", option, "python", "-c", "open('predictions.csv', 'w').write('new')")
    assert ((user.project / "predictions.csv").read_text(), job["warnings"]) == ("new", [])


def frozen(user, *words):
    user.run("--wait", *words)
    work = user.folder("work", "job/0" if "--sweep" in words else "job")
    return {str(path.relative_to(work)) for path in work.rglob("*") if path.is_file()} - {"train.py"}


def test_only_real_outputs_are_left_out(user):
    inputs = {"held_out/a.csv", "held_out/features.pt", "server_logs/a.log"}
    for name in (*inputs, "exp1_out/model_5.pt", "my_checkpoints/a", "lightning_logs/a", "outputs/a", "last.ckpt"):
        user.write(name)
    assert frozen(user, "true") == inputs


@pytest.mark.parametrize(
    ("words", "included"),
    [
        ("true --ckpt checkpoints/best.pt", {"checkpoints/best.pt"}),
        ("true model.ckpt=./checkpoints/best.pt last.ckpt", {"checkpoints/best.pt", "last.ckpt"}),
        ("--sweep name=best true --weights=checkpoints/{name}.pt", {"checkpoints/best.pt"}),
        ("true --model_name_or_path out/checkpoint-5", {"out/checkpoint-5/model.safetensors"}),
        ("true results", {"results/table.csv"}),
        # A script would resume from what an earlier run has left in these.
        ("true --output_dir out --checkpoint-dir checkpoints --save last.ckpt .", set()),
        ("true out checkpoints", set()),
        ("true --checkpoint checkpoints --ckpt_path checkpoints --base_log_dir checkpoints", set()),
        ("true evaluate.py --checkpoint checkpoints", {"checkpoints/best.pt", "checkpoints/last.pt"}),
    ],
)
def test_a_path_that_the_arguments_name_is_included(user, words, included):
    for name in ("checkpoints/best.pt", "checkpoints/last.pt", "out/checkpoint-5/model.safetensors", "last.ckpt"):
        user.write(name)
    user.write("results/table.csv")
    assert frozen(user, *words.split()) == included


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("os.path.exists('best.pt')", "best.pt"),
        ("pathlib.Path('checkpoints/best.pt').is_file()", "checkpoints/best.pt"),
        ("os.path.isdir('checkpoints')", "checkpoints"),
        ("glob.glob('checkpoints/*.pt')", "checkpoints"),
        ("glob.glob('checkpoints/*.pt'); open('checkpoints/scores.json', 'w')", "checkpoints"),
        ("glob.glob('*.pt')", "best.pt"),
        ("open('checkpoints/best.pt')", "checkpoints/best.pt"),
        ("sys.exit(os.system('cat checkpoints/best.pt') > 0)", "checkpoints"),
    ],
)
def test_looking_for_a_path_that_was_left_out_is_reported(user, code, path):
    user.write("checkpoints/best.pt")
    user.write("best.pt")
    user.write("main.py", f"import glob, os, pathlib, sys\n{code}")
    user.run("--wait", "main.py", status=None)
    for command in ("status", "why"):
        assert f"run it with --link {path}\n" in user(command, "job").stdout


def test_a_training_that_looks_for_its_own_checkpoint_is_not_warned(user):
    user.write("out/last.pt")
    script = "import os; os.path.exists('out/last.pt'); os.makedirs('out'); open('out/last.pt', 'w')"
    assert user.run("--wait", "python", "-c", script)["warnings"] == []


def test_a_folder_that_the_script_expects_to_write_to_is_there(user):
    for name in ("results/.gitignore", "out/figures/old.png", "logs/old.txt", "runs/old.txt"):
        user.write(name)
    user.write("main.py", "import os; open('out/figures/new.png', 'w'); os.mkdir('logs/today'); os.mkdir('runs')")
    before = tree(user.project)
    assert frozen(user, "sh", "-c", "touch results/a; python main.py") == {
        "main.py",
        "results/a",
        "out/figures/new.png",
    }
    assert (tree(user.project), user.status()["warnings"]) == (before, [])


def test_a_half_unpacked_file_is_never_kept(user):
    rows = "row\n" * 200_000
    user.write("rows.csv", rows)
    user.run("--wait", "true", name="first")
    user.shell("sh", "-c", "ulimit -f 400; computeai run --name job --wait wc -l rows.csv", status=1)
    assert user.status()["cause"] == "not-started"
    user("resume", "job", "--wait")
    assert user.log().split()[0] == "200000"
