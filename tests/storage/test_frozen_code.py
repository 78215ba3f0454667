import os
import shutil
import subprocess
import sys

import pytest

from tests.support import until

LARGE = b"x" * (11 * 2**20)


def git(user, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments]
    return user.shell(*command).stdout.strip()


def test_data_is_linked_outputs_are_left_out_and_originals_are_safe(user):
    for name, content in {"data/x.bin": LARGE, "out/ckpt.pt": "old", "wandb/run": "", "conf.yaml": "a"}.items():
        user.write(name, content)
    user.write(
        "main.py",
        """
        import os
        print(os.path.getsize("data/x.bin"), os.path.exists("out/ckpt.pt"))
        os.makedirs("out")
        for name in ("out/ckpt.pt", "conf.yaml"):
            open(name, "w").write("new")
        """,
    )
    result = user("run", "--name", "job", "--follow", "main.py")
    assert result.stdout == f"{len(LARGE)} False\n"
    assert "linked    data/\n" in result.stderr and "left out  out/, wandb/" in result.stderr
    assert [(user.project / name).read_text() for name in ("out/ckpt.pt", "conf.yaml")] == ["old", "a"]
    assert user.shell("sh", "-c", "cd $(computeai path job) && cat out/ckpt.pt").stdout == "new"


def test_link_and_in_place_overrule_it(user):
    user.write("out/ckpt.pt", "old")
    assert "add --link out" in user("run", "--dry-run", "train.py", "--output-dir", "out").stderr
    assert user("run", "--follow", "--link", "out/ckpt.pt", "cat", "out/ckpt.pt").stdout == "old"
    assert user("run", "--follow", "--in-place", "pwd").stdout == f"{user.project}\n"


def test_the_git_root_is_frozen_with_its_commit_and_diff(user):
    user.write("sub/main.py", "print(open('../note.txt').read())")
    user.write("note.txt", "before")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "x"]):
        git(user, *arguments)
    user.write("note.txt", "after")
    assert (
        user("run", "--name", "job", "--follow", user.project / "sub/main.py", cwd=user.project / "sub").stdout
        == "after\n"
    )
    code = user.status()["code"]
    assert (code["commit"], code["dirty"]) == (git(user, "rev-parse", "HEAD"), True)
    assert "+after" in (user.folder("job") / "requests/1.diff").read_text()


def test_identical_snapshots_share_storage_until_the_last_job_goes(user):
    for name in "ab":
        user.run("--wait", "true", name=name)
    (first,), (second,) = (list(user.folder("job", name).glob("snapshots/*")) for name in "ab")
    assert first.samefile(second)
    user("rm", "--yes", "a", "b")
    assert not list(user.home.rglob("*.tar"))


def test_a_large_project_is_refused_with_its_largest_folders(user):
    user.configure('snapshot_max_size = "1M"')
    user.write("vendor/big.py", "#" * 2**21)
    message = user("run", "train.py", status=2).stderr
    assert "the limit is 1.0 MB" in message and "2.0 MB  vendor/" in message and "--in-place" in message


def test_a_homes_hidden_files_are_not_frozen(user):
    user.write("../.ssh/id_ed25519", "secret")
    assert ".ssh" not in user("run", "--follow", "ls", "-a", cwd=user.home).stdout


def test_resume_keeps_the_code_unless_told(user):
    user.write("main.py", "import lib")
    user.write("lib.py", "print('old')")
    user.write("gone.py")
    user.run("--wait", "main.py")
    user.write("lib.py", "print('new')")
    (user.project / "gone.py").unlink()
    assert user("resume", "job", "--follow").stdout == "old\n"
    assert user("resume", "job", "--follow", "--fresh-code").stdout == "new\n"
    assert not (user.folder("work") / "gone.py").exists()


@pytest.mark.parametrize("layout", ["src/pkg", "lib/pkg"])
def test_an_editable_install_leads_to_the_frozen_copy(user, layout):
    """setuptools uses a path for the first layout, and an import hook for the second."""
    mapping = '"" = "src"' if layout == "src/pkg" else 'pkg = "lib/pkg"'
    user.write(
        "pyproject.toml",
        f"""
        [project]
        name = "pkg"
        version = "1"
        [tool.setuptools]
        packages = ["pkg"]
        package-dir = {{{mapping}}}
        """,
    )
    user.write(f"{layout}/__init__.py")
    user.write(f"{layout}/word.py", "print('frozen')")
    python = user.project / ".venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parent.parent], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--editable", user.project]
    subprocess.run(pip, check=True, capture_output=True)
    user.run("--python", python, "--setup", "until [ -e $HOME/go ]; do sleep 0.1; done", "python", "-m", "pkg.word")
    user.write(f"{layout}/word.py", "print('edited')")
    user.write("../go")
    user.wait()
    assert user.log() == "frozen\n"
    assert user.shell(python, "-m", "pkg.word").stdout == "edited\n"


def test_a_job_needs_neither_the_project_nor_the_users_python_variables(user):
    user.write("msgspec.py", "raise SystemExit('the job\\'s own module was imported')")
    user.run("--wait", "--env", f"PYTHONPATH={user.project}", "train.py")
    shutil.rmtree(user.project)
    os.mkdir(user.project)
    assert user("resume", "job", "--follow", "--", "--epochs", 5).stdout.startswith("starting at 4\n")


def test_models_that_a_script_saves_again_are_safe_on_both_sides(user):
    names = ["models/model_1.pt", "models/model_2.pt", "model.h5", "mine/model.ckpt"]
    for name in names:
        user.write(name, LARGE)
    user.run("--wait", "sh", "-c", '[ $COMPUTEAI_ATTEMPT = 2 ] || for name; do echo new > "$name"; done', "sh", *names)
    user("resume", "job", "--fresh-code", "--wait")
    for name in names:
        assert ((user.project / name).stat().st_size, (user.folder("work") / name).read_text()) == (len(LARGE), "new\n")


def test_a_log_that_grows_in_the_project_stops_no_submit(user):
    writer = user.start("sh", "-c", "while :; do date +%N >> now.log; done")
    try:
        until((user.project / "now.log").exists)
        assert user.run("--wait", "test", "-e", "now.log")["state"] == "COMPLETED"
    finally:
        writer.kill()
        writer.communicate()
