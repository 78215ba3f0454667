"""Python's values mean what the command line's words do."""

import itertools
import shlex
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import get_args, get_type_hints

import click
import numpy
import pytest

import computeai_hpc
from computeai_hpc import InputError, JobHandle
from computeai_hpc.api import conversion, options
from computeai_hpc.cli.commands.deployments import deployments
from computeai_hpc.cli.commands.infer import infer
from computeai_hpc.cli.commands.rerun import rerun
from computeai_hpc.cli.commands.resume import resume
from computeai_hpc.cli.commands.serve import serve
from computeai_hpc.spec import command_line, job, sweep
from tests.support import CHECKOUT


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ({"gpus": 1, "nodes": numpy.int64(2), "mem": None}, "--gpus 1 --nodes 2"),
        ({"time": timedelta(hours=1), "save_time": timedelta(seconds=1.5)}, "--time 3600s --save-time 1.5s"),
        ({"module": "cuda", "link": Path("data"), "data": ("a", "b")}, "--module cuda --link data --data a --data b"),
        ({"partition": ["gpu", "spot"], "gpu_types": "a100,v100"}, "-p gpu,spot --gpu-types a100,v100"),
        ({"requeue": False, "in_place": True, "retries": 0}, "--no-requeue --in-place --retries 0"),
        ({"env": {"SEED": 1, "DATA": Path("/d")}}, "--env SEED=1 --env DATA=/d"),
        ({"env": "A=b,c"}, "--env A=b,c"),
        ({"after": JobHandle("here", "id", "first")}, "--after id"),
        ({"sweep": {"lr": [0.1, 1e-5], "seed": range(0, 9, 2)}}, "--sweep lr=0.1,1e-05 --sweep seed=0..8..2"),
        ({"sweep": {"lr": numpy.array([0.1, 0.2], "float32"), "wd": 0}}, "--sweep lr=0.1,0.2 --sweep wd=0"),
        ({"sweep": {"lr": "log:1e-5..1e-2"}}, "--sweep lr=log:1e-5..1e-2"),
        ({"sweep": "lr=1,2"}, "--sweep lr=1,2"),
    ],
)
def test_options_give_the_same_job_as_the_command_line(given, line):
    assert conversion.make_spec(given) == command_line.parse(shlex.split(line))


def test_run_takes_every_field_of_a_job_with_a_fitting_type():
    hints = get_type_hints(options.RunOptions)
    assert hints.keys() == job.options().keys()
    for name, (kind, flag) in job.options().items():
        if kind in (job.Count, job.Switch):
            assert hints[name] == kind, name
        assert (timedelta in get_args(hints[name])) == (flag.metavar == "TIME"), name


@pytest.mark.parametrize(
    ("command", "keywords", "own"),
    [
        (resume, options.ResumeOptions, {"fresh_code", "only_failed", "only_stopped"}),
        (rerun, options.RunOptions, {"same_code", "replace_args", "unset"}),
        (infer, options.InferOptions, {"data"}),
        (serve, options.DeploymentOptions, set()),
        (deployments.commands["update"], options.ChangeOptions, set()),
        (deployments.commands["start"], options.ChangeOptions, set()),
    ],
)
def test_a_method_takes_the_options_of_its_command(command, keywords, own):
    names = {parameter.name for parameter in command.params if isinstance(parameter, click.Option)}
    assert names - own - {"dry_run", "wait", "follow", "as_json"} == keywords.__annotations__.keys()


def test_each_item_of_a_sweep_is_one_value():
    (axis,) = conversion.make_spec({"sweep": {"x": ["a, b", "1..3", "", [64, 32], True]}}).sweep
    assert sweep.parse_axis(axis).items == ["a, b", "1..3", "", "[64,32]", "True"]


def test_arguments_are_a_list_or_a_line():
    assert conversion.to_words(["--lr", 0.1, Path("a b"), numpy.bool_(True)], "args") == ["--lr", "0.1", "a b", "True"]
    assert conversion.to_words("--lr 0.1 'a b'", "args") == ["--lr", "0.1", "a b"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gpu": 1}, "Try: gpus"),
        ({"no_requeue": True}, "Try: requeue=False"),
        ({"lr": 0.1}, r'Try: args=\["--lr"'),
        ({"time": 90}, 'Try: time="90m" or time="90s"'),
        ({"mem": 16}, 'mem="16G"'),
        ({"time": timedelta(seconds=-5)}, "not a length of time"),
        ({"nodes": 1.5}, "whole number"),
        ({"nodes": 0}, "--nodes 0 is out of range"),
        ({"gpus": True}, "not a number of GPUs"),
        ({"requeue": "maybe"}, "true or false"),
        ({"name": "a/b"}, "cannot be a job's name"),
        ({"args": {"lr": 0.1}}, "must be a list"),
        ({"args": ["--lr", None]}, "args cannot take None"),
        ({"args": [["--lr", 1]]}, "text, a number or a path"),
        ({"args": "it's"}, "cannot be split"),
        ({"args": ["a\0"]}, "NUL"),
        ({"sweep": {"lr": []}}, "has no values"),
        ({"sweep": {"lr": {1, 2}}}, "in the order that you mean"),
        ({"sweep": {"a=b": [1]}}, "cannot be a parameter's name"),
        ({"sweep": {"seed": range(10**12)}}, "tasks"),
        ({"sweep": {"seed": itertools.count()}}, "which is the limit"),
    ],
)
def test_a_mistake_is_refused(empty_cluster, given, message):
    with pytest.raises(InputError, match=message):
        empty_cluster.run("train.py", **given)
    assert empty_cluster.jobs() == []


@pytest.fixture
def empty_cluster(tmp_path, monkeypatch):
    """A cluster for what is refused, which spares the `user` fixture's search for jobs to cancel."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("COMPUTEAI_SITE", "local")
    monkeypatch.setenv("COMPUTEAI_WORKSPACE", str(tmp_path / "workspace"))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").touch()
    monkeypatch.chdir(tmp_path / "project")
    return computeai_hpc.connect("here")


def test_a_whole_command_line_is_not_taken_for_a_script(empty_cluster):
    with pytest.raises(InputError, match=r"Try: cluster.run\(\['train.py', '--lr', '1'\]\)"):
        empty_cluster.run("train.py --lr 1")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give either a model"),
        ({"model": "net", "nodes": 2}, 'no option "nodes" here'),
        ({"model": "net", "example": "missing.npy"}, "cannot read the example"),
        ({"model": "net", "idle_timeout": 600}, "has no unit"),
    ],
)
def test_a_mistake_in_a_deployment_is_refused(empty_cluster, given, message):
    with pytest.raises(InputError, match=message):
        empty_cluster.serve(**given)


def test_an_unknown_cluster_is_refused(empty_cluster):
    for name in ("lumi", ""):
        with pytest.raises(InputError, match="there is no cluster"):
            computeai_hpc.connect(name)


def test_the_package_imports_nothing_until_a_name_is_used():
    code = "import sys, typing; before = set(sys.modules); import computeai_hpc; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "computeai_hpc\n"
    assert all(getattr(computeai_hpc, name) and name in dir(computeai_hpc) for name in computeai_hpc.__all__)


@pytest.mark.heavy
def test_a_users_type_checker_knows_the_options(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import computeai_hpc\n"
        "cluster = computeai_hpc.connect()\n"
        'job = cluster.run("a.py", ["--lr", 0.1], gpus=1, sweep={"lr": [0.1]}, module="cuda")\n'
        'cluster.run("a.py", after=job, data=[cluster.datasets.add("d")])\n'
        "print(job.checkpoints()[0].path.upper())\n"
        'cluster.run("a.py", gpu=1)\n'
        'cluster.run("a.py", nodes="two")\n'
        "computeai_hpc.conect()\n"
    )
    words = [sys.executable, "-m", "mypy", "--strict", program]
    output = subprocess.run(words, cwd=CHECKOUT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error:" in line] == ["6", "7", "8"], output
