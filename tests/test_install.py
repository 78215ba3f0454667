"""Installed as users install it, outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import CHECKOUT, causes, resumed_at


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def as_git_url(folder):
    """Of the files as they are now, committed or not."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["commit", "--message=all"]):
        run("git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments, cwd=folder)
    return f"git+file://{folder}"


def install(user, package):
    """Give the user an environment of their own, with no extras."""
    environment = user.home / "tool"
    run("/usr/bin/python3", "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", package)
    user.environ["PATH"] = f"/usr/bin:/bin:{environment}/bin"
    return environment


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.heavy)])
def test_the_main_job(alice, lab, tmp_path, source):
    package = next((lab.root / "dist").glob("*.whl")) if source == "wheel" else as_git_url(tmp_path)
    environment = install(alice, package)
    assert not {"tui", "tests", "site-config"} & {path.name for path in environment.glob("lib/*/site-packages/*")}
    assert "untried" in alice("doctor", env={"COMPUTEAI_SITE": "mila"}).stdout
    alice.run("--nodes", 2, "--gpus-per-node", "a100:4", "--time", "4h", "train.py", "--at", 2)
    alice.until_logged("waiting", rank=7)
    # A waiting job must not depend on the installation that submitted it.
    shutil.rmtree(environment)
    lab.preempt("n1")
    alice.environ["PATH"] = f"/usr/bin:/bin:{lab.tool}/bin"
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 1])
