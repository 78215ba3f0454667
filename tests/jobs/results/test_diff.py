"""`computeai diff`."""

import io
import json
import subprocess
import tarfile
import time
from pathlib import Path

import pytest

from computeai_hpc.client import Client
from computeai_hpc.jobs.results import code_changes, redaction
from tests.client.test_calls import remote  # noqa: F401


def as_tuples(pairs):
    return {pair["name"]: (pair["a"], pair["b"]) for pair in pairs}


def test_two_jobs_differ_in_each_way(user, remote):  # noqa: F811
    environment = user.home / "env"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", environment], check=True)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "torch-2.4.0.dist-info").mkdir()
    common = ["--wait", "--python", environment / "bin/python", "--data", "pets"]
    pets = str(user.write("../pets/a.txt", "a").parent)
    datasets = Client(user.environ).datasets
    datasets.add(pets)
    user.write("model.py", "width = 1\ndepth = 2\n")
    user.write("old.txt", "old\n")
    user.write(".env", "DATABASE=hunter1\n")
    arguments = ["train.py", "--file", "{job.output}/epoch_{epoch}.pt"]
    user.run(*common, "--env", "HF_TOKEN=hunter2", *arguments, "--lr", 1, name="a", env={"MY_PASSWORD": "hunter3"})

    (packages / "torch-2.4.0.dist-info").rename(packages / "torch-2.5.0.dist-info")
    user.write("../pets/b.txt", "b")
    datasets.add(pets)
    user.write("model.py", 'width = 8\ndepth = 2\napi_key = "hunter4"\nprint("\x1b]0;title\x07")')
    (user.project / "old.txt").unlink()
    user.write(".env", "DATABASE=hunter5\n")
    user.write("new\x1b[2J\n.bin", b"\0")
    options = [
        "--time",
        "7m",
        "--env",
        "HUB=" + "hunter9" * 3,
        "--retries",
        2,
        "--env",
        "HF_TOKEN=hunter6",
        "--setup",
        "export WANDB_API_KEY=hunter7",
    ]
    user.run(*common, *options, *arguments, "--lr=2", "--forgetful", name="b", env={"OMP_NUM_THREADS": "hunter8"})

    encoded = user("diff", "a", "b", "--json").stdout
    found = json.loads(encoded)
    assert as_tuples(found["options"]) == {
        "--env HF_TOKEN": ("(hidden)", "(hidden)"),
        "--env HUB": (None, "(hidden)"),
        "--time": (None, "7m"),
        "resources": (None, "7m"),
        "--retries": (None, "2"),
        "--setup": (None, "export WANDB_API_KEY=(hidden)"),
    }
    assert as_tuples(found["arguments"]) == {"--lr": ("1", "2"), "--forgetful": (None, "given")}
    assert found["variables"] == ["MY_PASSWORD", "OMP_NUM_THREADS"]
    assert as_tuples(found["inputs"]) == {"dataset pets": ("pets@1", "pets@2")}
    assert as_tuples(found["packages"]) == {"torch": ("2.4.0", "2.5.0")}
    assert as_tuples(found["results"])["loss"] == (0.25, 0.5)
    assert [(change["path"], change["change"], change["remark"]) for change in found["code"]] == [
        ("model.py", "changed", None),
        (".env", "changed", "not shown: may hold secrets"),
        (r"new\x1b[2J\n.bin", "added", "not text"),
        ("old.txt", "removed", None),
    ]
    text = user("diff", "a", "b").stdout
    assert "-width = 1\n+width = 8\n depth = 2\n" in text and r"\x1b]0;title\x07" in text
    assert "\x1b" not in text and "hunter" not in text + encoded
    assert remote.results.diff("a", "b") == Client(user.environ).results.diff("a", "b")

    folder = Path(Client(user.environ).jobs.status("a").folders["job"])
    next(folder.glob("snapshots/*.tar")).unlink()
    purged = Client(user.environ).results.diff("a", "b")
    assert purged.code is None and "the frozen copy of a is gone" in purged.notes[0]


def test_tasks_sweeps_and_a_job_in_place(user):
    user.run("--wait", "--sweep", "lr=2,1", "--sweep", "seed=7", "--env", "SEED={seed}", "train.py", name="lr")
    user.run("--wait", "--in-place", "train.py", name="here")
    results = Client(user.environ).results
    tasks = results.diff("lr/0", "lr/1")
    assert [(pair.name, pair.a, pair.b) for pair in tasks.arguments] == [("--lr", "2", "1")]
    assert "The same in both: options, inputs, packages, code." in user("diff", "lr/0", "lr/1").stdout

    mixed = results.diff("lr", "here")
    assert ("best task", "lr/1", None) in [(pair.name, pair.a, pair.b) for pair in mixed.results]
    assert mixed.code is None and "here ran in place" in mixed.notes[0]
    assert ("{seed}", "7", None) in [(pair.name, pair.a, pair.b) for pair in results.diff("lr/0", "here").arguments]


def test_roles_and_sweep_files(user):
    for name, rows in (("a", "x\n1\n"), ("b", "x\n2\n")):
        user.run("--wait", "--sweep-file", user.write("../rows.csv", rows), "true", name=name)
        role = f'name = "main"\ncommand = ["true", "--token", "hunter-{name}"]\nmem = "100M"'
        user.run("--wait", user.write("../job.toml", f"[[roles]]\n{role}"), name=f"role-{name}")
    results = Client(user.environ).results
    assert [pair.name for pair in results.diff("a", "b").options] == ["digest of the sweep file"]
    roles = results.diff("role-a", "role-b")
    assert [pair.name for pair in roles.options] == ["role main: command"] and "hunter" not in str(roles)


def compare(tmp_path, old, new):
    for name, contents in (("a.tar", old), ("b.tar", new)):
        with tarfile.open(tmp_path / name, "w") as tar:
            for path, content in contents.items():
                info = tarfile.TarInfo(path)
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return code_changes.compare_archives(tmp_path / "a.tar", tmp_path / "b.tar", code_changes.TextDiffs())


def test_git_applies_the_diffs(tmp_path):
    numbers = b"".join(b"%d\n" % number for number in range(40))
    old = {"a.py": numbers, "gone.txt": b"x\n", "end.txt": b"a\nb", "windows.txt": b"a\r\nb\rc\r\n"}
    new = {
        "a.py": numbers.replace(b"\n5\n", b"\n").replace(b"\n30\n", b"\n30\nmore\n"),
        "new.txt": b"y",
        "end.txt": b"a\nb\n",
        "windows.txt": b"a\r\nb\rd\r\n",
    }
    folder = tmp_path / "project"
    folder.mkdir()
    for path, content in old.items():
        (folder / path).write_bytes(content)
    patch = "".join(change.diff for change in compare(tmp_path, old, new))
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=folder, check=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == new


def test_the_limits_of_a_diff(tmp_path, monkeypatch):
    new = {"large.txt": b"x" * (2**20 + 1), "long.txt": b"x\n" * 5001, "short.txt": b"x\n"}
    large, long, short = compare(tmp_path, {}, new)
    assert "over 1" in large.remark and "5,000 lines" in long.remark and short.diff.endswith("+x\n")

    monkeypatch.setattr(code_changes, "_MOST_SECONDS", 0.1)
    lines = [b"%d\n" % (number % 150) for number in range(20_000)]
    began = time.monotonic()
    (slow,) = compare(tmp_path, {"a": b"".join(lines)}, {"a": b"x\n".join(lines)})
    assert "seconds" in slow.remark and time.monotonic() - began < 20


@pytest.mark.parametrize(
    "line",
    [
        "password: hunter2",
        "export HF_TOKEN=hunter2 && python x.py",
        'os.environ["WANDB_API_KEY"] = "hunter2"',
        '{"lr": 1, "client_secret": "hunter2 two"}',
        'api_key: str = "hunter2"',
        'login(token="hunter2hunter2hunter2")',
        "python x.py --api-key hunter2 --lr 1",
        "sh -c 'DB_PASS=hunter2 run'",
        "--export=ALL,HF_TOKEN=hunter2",
        'parser.add_argument("--api-key", type=str, default="hunter2")',
        "os.environ.setdefault('MY_TOKEN', 'hunter2')",
        'key = os.getenv("WANDB_API_KEY", "hunter2")',
        "url = https://me:hunter2@example.org/x",
        'login("hf_hunter2hunter2hunter2")',
        "Authorization: Bearer hunter2hunter2",
        "x " * 990 + 'password = "hunter2 ' + "y" * 100 + '"',
    ],
)
def test_a_secret_is_hidden(line):
    assert "hunter2" not in redaction.show_line(line)


def test_a_setting_is_judged_more_strictly_than_code():
    assert redaction.show_text("tool --db-pass abc --lr 1\nauth=abc") == "tool --db-pass (hidden) --lr 1\nauth=(hidden)"
    assert redaction.show_line("api_key = key  # password: abc", is_python=True).endswith("key  # password: (hidden)")
    assert redaction.is_secret_file("secrets/hub.txt", b"") and not redaction.is_secret_file("tokenizer.json", b"")


@pytest.mark.parametrize(
    "line",
    [
        "self.key = nn.Linear(width, width)",
        'best = max(rows, key="loss")',
        "max_tokens: 4096",
        'parser.add_argument("--key", default="loss")',
        'parser.add_argument("--api-key", help="The key")',
        'eos_token = "</s>"',
        'api_key = os.environ["API_KEY"]',
        "export HF_TOKEN=$TOKEN",
        "tokenizer: meta-llama/Llama-3.1-8B",
    ],
)
def test_ordinary_code_is_shown(line):
    assert redaction.show_line(line) == line
