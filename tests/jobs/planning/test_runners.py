"""uv, pixi and Poetry, which must leave the user's environment as it was."""

import os
import shutil
import subprocess

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

PROJECT = """
    [project]
    name = "toy"
    version = "1"
    requires-python = ">=3.11"

    [build-system]
    requires = ["setuptools"]
    build-backend = "setuptools.build_meta"

    [tool.pixi.workspace]
    channels = ["conda-forge"]
    conda-pypi-map = {{ conda-forge = "names.json" }}
    platforms = ["linux-{machine}"]

    [tool.pixi.pypi-dependencies]
    toy = {{ path = ".", editable = true }}
    """
INSTALL = {"uv": "uv sync", "pixi": "pixi install", "poetry": "poetry install"}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
    prefix = tmp_path_factory.mktemp("tools") / "environment"
    create = [micromamba, "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", prefix]
    subprocess.run([*create, "uv", "pixi", "poetry"], check=True)
    return prefix / "bin"


@pytest.fixture
def owner(user, tools):
    mirrors = ("PIP_", "UV_", "PIXI_", "SSL_", "REQUESTS_", "CONDA_SSL")
    user.environ |= {name: x for name, x in os.environ.items() if name.startswith(mirrors) or "proxy" in name.lower()}
    user.environ["PATH"] += f":{tools}"
    machine = {"x86_64": "64"}.get(os.uname().machine, os.uname().machine)
    user.write("pyproject.toml", PROJECT.format(machine=machine))
    user.write("names.json", "{}")  # Otherwise pixi asks a server of its own.
    user.write("src/toy/__init__.py", "WHO = 'as submitted'")
    user.write("who.py", "import toy; print(toy.WHO, toy.__file__)")
    return user


def environments(user):
    found = [*user.project.glob(".venv"), *user.project.glob(".pixi"), *user.home.glob(".cache/pypoetry/virtualenvs")]
    paths = (path for top in found for path in top.rglob("*") if "site-packages" in path.parts and path.is_file())
    return {path: path.stat().st_mtime_ns for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("tool", INSTALL)
@pytest.mark.parametrize("installs", [False, True])
def test_the_job_runs_its_frozen_code_and_the_environment_stays(owner, tool, installs):
    owner.shell(*INSTALL[tool].split())
    before = environments(owner)
    owner.write("job.sh", f"{INSTALL[tool]} && {tool} run python who.py")
    job = owner.run("--wait", *(["job.sh"] if installs else [tool, "run", "python", "who.py"]))
    assert f"as submitted {owner.folder('work')}/src/toy/__init__.py" in owner.log()
    assert before and before.items() <= environments(owner).items() and job["warnings"] == []
    owner.write("src/toy/__init__.py", "WHO = 'edited since'")
    owner("rm", "--yes", "job")
    assert owner.shell(tool, "run", "python", "who.py").stdout.startswith(f"edited since {owner.project}/src")


def test_uv_run_torchrun_starts_one_rank_for_each_gpu(alice, lab, tools):
    (alice.home / "bin").mkdir()
    shutil.copy(tools / "uv", alice.home / "bin")
    torchrun = alice.write("../bin/torchrun", f'#!/bin/sh\nexec {lab.python} -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    alice.environ["PATH"] += f":{alice.home}/bin"
    alice.write(
        "rank.py", "import os; os.write(1, f\"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}\\n\".encode())"
    )
    alice.run("--wait", "--nodes", 2, "--gpus-per-node", 2, "uv", "run", "--no-project", "torchrun", "rank.py")
    lines = (alice.log() + alice.log("--rank", 1)).splitlines()
    assert sorted(line for line in lines if line.startswith("rank")) == [f"rank {rank} of 4" for rank in range(4)]
