"""One entry in LAUNCHERS is all that a launcher needs."""

import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import planner
from computeai_hpc.jobs.planning.plan import JobRequest
from computeai_hpc.runtime.channel import Peer
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.launchers import LAUNCHERS, LauncherTraits, RankContext, describe_choices


def test_a_new_entry_is_offered_and_planned(tmp_path, monkeypatch):
    traits = LauncherTraits(reserved_variables=("NEW_PEERS",), ports=2, srun_flags=("--new",))
    monkeypatch.setitem(LAUNCHERS, "new", traits)
    assert describe_choices().endswith("none or new.")

    site = Site({"HOME": str(tmp_path), "PATH": os.defpath, "COMPUTEAI_SITE": "local"})
    spec = JobSpec(command=["true"], launcher="new", in_place=True)
    request = JobRequest(spec, tmp_path, site.workspace.job("id"), site.environ, dry_run=True)
    plan = planner.make_plan(site, request).plan
    assert (plan.srun_flags, plan.count_ports(None)) == (["--new"], {"launcher": 2})
    with pytest.raises(InputError, match="cannot set NEW_PEERS"):
        planner.make_plan(site, request._replace(spec=replace(spec, env={"NEW_PEERS": "1"})))


def test_tensorflow_leaves_the_evaluator_out_of_the_cluster():
    peers = [Peer("chief", 0, "a", {"launcher": [1]}), Peer("evaluator", 0, "b", {"launcher": [2]})]
    variables, _ = LAUNCHERS["tensorflow"].prepare(RankContext(1, peers, {}, ["train"], 0, Path("unused")))
    expected = {"cluster": {"chief": ["a:1"]}, "task": {"type": "evaluator", "index": 0}}
    assert json.loads(variables["TF_CONFIG"]) == expected


def test_ray_starts_in_the_commands_own_python(tmp_path):
    (tmp_path / "token").write_text("secret")
    peers = [Peer("", 0, "head", {"launcher": [1, 2, 3]})]
    rank = RankContext(0, peers, {}, ["uv", "run", "train.py"], 0, tmp_path / "token")
    variables, (*before, starter, script) = LAUNCHERS["ray"].prepare(rank)
    assert (variables["RAY_ADDRESS"], before, script) == ("head:1", ["uv", "run", "python"], "train.py")
    assert Path(starter).is_file()
