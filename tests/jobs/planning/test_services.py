"""A service's JobSpec holds the command that its job runs."""

import os

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.jobs.planning import planner, services
from computeai_hpc.jobs.planning.plan import JobRequest, Service
from computeai_hpc.spec.job import JobSpec


def test_the_plan_runs_the_command_of_the_spec(tmp_path):
    # The workspace is inside the user's folder, and holds no copy of the package yet.
    site = Site({"HOME": str(tmp_path), "PATH": os.defpath, "COMPUTEAI_SITE": "local"})
    service = Service(["a.module", "argument"], tmp_path / "state", "session")
    spec = services.make_job_spec(site, service, JobSpec(setup=["echo ready"]), tmp_path, "notebook", {"retries": 3})
    assert spec.command[-3:] == ["service", "a.module", "argument"]

    request = JobRequest(spec, tmp_path, site.workspace.job("id"), site.environ, service=service, dry_run=True)
    planned = planner.make_plan(site, request)
    plan = planned.plan
    assert plan.program.argv == spec.command
    assert str(planned.runtime_bundle / "start.py") in spec.command
    assert (plan.kind.name, plan.recovery.retries, plan.program.setup) == ("session", 3, ["echo ready"])
    assert (plan.code.project, plan.code.snapshot, plan.notes) == (str(tmp_path / "state"), None, [])
