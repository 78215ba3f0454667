"""How Slurm's commands are logged and chosen. Ordinary programs are run, since only their ending matters here."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

RUN = """
import os, sys
from contextlib import suppress
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError

log.start()
with suppress(ComputeAIError):
    commands.run(sys.argv[2:], os.environ | {"TOKEN": "hunter2"}, float(sys.argv[1]))
"""
QUERY_TWICE = """
import os
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import UnreachableError

for _ in range(2):
    try:
        Site(os.environ).queries.my_jobs({"PATH": "/nowhere"})
    except UnreachableError as error:
        print(error.title)
print(*Site(os.environ).queries.examine(os.environ), sep=": ")
"""


def run_python(script, *arguments, env=None):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], env=env, capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize(
    ("timeout", "command", "logged"),
    [
        ("60", ["true", "two words"], "true 'two words': status 0"),
        ("60", ["false"], "false: status 1"),
        ("60", ["/nowhere/squeue"], "/nowhere/squeue: not started (No such file or directory)"),
        ("0.1", ["sleep", "60"], "sleep 60: timed out"),
        ("60", ["true", "--export=A=b", "--wrap", "echo $A", "-N1"], "true --export=... --wrap ... -N1: status 0"),
    ],
)
def test_a_command_is_logged_with_its_time_and_outcome_and_no_variable(timeout, command, logged):
    log = run_python(RUN, timeout, *command).stderr
    assert re.fullmatch(rf"[-\d :,]+ DEBUG {re.escape(logged)} after \d+\.\d{{3}} s\n", log)


def query_with_settings(home, text):
    (home / "computeai").mkdir()
    (home / "computeai/config.toml").write_text(text)
    return run_python(QUERY_TWICE, env={"HOME": str(home), "XDG_CONFIG_HOME": str(home), "COMPUTEAI_SITE": "local"})


def test_pyslurm_is_not_used_unless_a_setting_asks(tmp_path):
    done = query_with_settings(tmp_path, "")
    assert done.stdout.splitlines() == [*["squeue is not on PATH"] * 2, "commands: the setting pyslurm is false"]
    assert done.stderr == ""


def test_pyslurm_that_cannot_answer_is_reported_once_and_the_command_is_run(tmp_path):
    done = query_with_settings(tmp_path, "pyslurm = true")
    problem = "does not match Slurm" if find_spec("pyslurm") else "pyslurm is not installed"
    *errors, method = done.stdout.splitlines()
    assert errors == ["squeue is not on PATH"] * 2
    assert method.startswith("commands: ") and problem in method
    assert done.stderr.count(problem) == 1
    assert "computeai-hpc[pyslurm]" in done.stderr
