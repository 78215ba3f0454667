import pytest

from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.allocations.scheduler_log import UserScriptLog
from computeai_hpc.runtime.supervisor.lifecycles.factory import make_lifecycle
from computeai_hpc.runtime.supervisor.timers import Timers
from computeai_hpc.spec.plan import Recovery, Wrapped
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Cause
from tests.runtime.supervisor.plans import make_plan


def lifecycle_for(tmp_path, **fields):
    return make_lifecycle(Assignment(JobFolder(tmp_path / "jobs/job"), 1, 0, make_plan(**fields)), signals=None)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "TrainingLifecycle"),
        ({"recovery": Recovery(service="session")}, "ServiceLifecycle"),
        ({"recovery": Recovery(service="deployment")}, "DeploymentLifecycle"),
        ({"wrapped": Wrapped(options=[], truncates=True)}, "UserScriptLifecycle"),
    ],
)
def test_each_kind_of_job_has_its_lifecycle(tmp_path, fields, name):
    assert type(lifecycle_for(tmp_path, **fields)).__name__ == name


def test_a_user_script_is_submitted_again_with_its_own_options_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_SUBMIT_DIR", "/where/it/was")
    lifecycle = lifecycle_for(tmp_path, wrapped=Wrapped(options=[b"-c3"], truncates=False))
    assert lifecycle.describe_sbatch_call() == (("-c3",), "/where/it/was", True)


def test_only_slurms_lines_about_this_job_are_read_from_a_user_scripts_log(tmp_path):
    own = "slurmstepd: *** JOB 12 ON n1 CANCELLED AT now DUE TO PREEMPTION ***"
    scheduler_log = UserScriptLog("12")
    scheduler_log.path = tmp_path / "out"
    scheduler_log.path.write_text(f"Out Of Memory\n*** JOB 123 ON n1 CANCELLED ***\n{own}\n")
    assert scheduler_log.read() == own


class Ranks:
    def __init__(self):
        self.timers = Timers()
        self.stop_cause: Cause | None = None


@pytest.mark.parametrize(
    ("service", "in_total", "due_in"),
    [("deployment", None, 500), ("deployment", 5000, 500), ("deployment", 1100, None), ("session", None, None)],
)
def test_a_deployment_that_outlasts_its_job_sees_to_a_successor_at_half_time(tmp_path, service, in_total, due_in):
    lifecycle = lifecycle_for(tmp_path, recovery=Recovery(service=service))
    ranks = Ranks()
    lifecycle.start_watching(ranks)
    lifecycle.note_time_left(1000, in_total)
    assert ranks.timers.seconds_until_next() == pytest.approx(due_in or float("inf"), abs=60)


def test_an_action_has_one_timer_and_the_earlier_time_holds():
    timers = Timers()
    calls = []

    def action():
        calls.append("called")

    for seconds in (999, 0, 999):
        timers.after(seconds, action)
    timers.run_due()
    assert (calls, timers.seconds_until_next()) == (["called"], float("inf"))
