"""Needs pyslurm in .venv; and, for the first test, TEST_SLURM set to the prefix of a Slurm of the same release."""

import json
from importlib.util import find_spec

import pytest

from tests.support import until

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("pyslurm"), reason="pyslurm is not installed")]
ASK = """
import os, sys, msgspec
from computeai_hpc.cluster.site.site import Site
queries = Site(os.environ).queries
if queries.examine(os.environ).name == "pyslurm":
    os.environ["PATH"] = ""  # so that no command can answer in its place
found = [queries.my_jobs(os.environ), queries.node_kinds(os.environ)]
found.append(queries.accounted_states(sys.argv[1:], os.environ))
print(msgspec.json.encode(found).decode())
"""
ROLES = "[[roles]]\nname = 'a'\ngpus = 1\nshell = 'sleep 600'\n[[roles]]\nname = 'b'\ncpus = 2\nshell = 'sleep 600'"


def answers(user, ids, pyslurm):
    user.configure(f"pyslurm = {pyslurm}")
    jobs, nodes, states = json.loads(user.shell(f"{user.lab.tool}/bin/python", "-c", ASK, *ids).stdout)
    for job in jobs:  # these move on between two questions
        job.update({name: name in job for name in ("seconds_used", "seconds_left")})
    return (
        {(job["id"], name): value for job in jobs for name, value in job.items()},
        nodes,
        {name: state.split()[0] for name, state in states.items()},
    )


def test_both_give_the_same_values(alice, bob):
    alice.configure("pyslurm = true")
    if "does not match" in (queries := alice.json("doctor")["queries"])["source"]:
        assert queries["value"] == "commands"
        pytest.skip(queries["source"])
    assert queries["value"] == "pyslurm"
    bob.run("--sbatch=--hold", "true")
    jobs = {
        "done": ["true"],
        "failed": ["false"],
        "running": ["--gpus", "a100:2", "sleep", 600],
        "held": ["--sbatch=--hold", "--gpus", 1, "true"],
        "cancelled": ["--sbatch=--hold", "--array", "0-4", "true"],
        "sweep": ["--array", "0-9%2", "sleep", 600],
        "roles": [alice.write("job.toml", ROLES)],
    }
    ids = [alice.run(*words, name=name)["slurm_ids"][0] for name, words in jobs.items()]
    alice("cancel", "cancelled")

    def settled():
        queue, _, states = found = answers(alice, ids, "false")
        running = [name for (name, field), value in queue.items() if value == "RUNNING" and queue[name, "seconds_used"]]
        is_accounted = len(states) == 20 and all(states[name] == "RUNNING" for name in running)
        return len(running) == 4 and is_accounted and {"COMPLETED", "FAILED"} <= set(states.values()) and found

    by_commands = until(settled)
    for ours, theirs in zip(answers(alice, ids, "true"), by_commands, strict=True):
        assert ours == theirs
    assert len(by_commands[1]) == 4
