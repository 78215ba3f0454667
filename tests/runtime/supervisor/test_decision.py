import pytest

from computeai_hpc.runtime.supervisor.decision import AttemptCounts, decide
from computeai_hpc.spec.plan import Recovery
from computeai_hpc.storage.workspace.records import Cause


@pytest.mark.parametrize(
    ("causes", "seconds", "progressed", "policy", "outcome", "limit"),
    [
        ("completed", 999, False, {"enabled": False}, "done", None),
        ("cancelled", 0, True, {"retries": 9}, "cancelled", None),
        ("preempted requeued node-failure", 0, False, {}, "again", None),
        ("preempted", 0, True, {"enabled": False}, "failed", "recovery-off"),
        ("preempted preempted", 0, True, {"max_attempts": 2}, "failed", "attempts"),
        ("preempted", 900, True, {"total_seconds": 1000}, "failed", "total-time"),
        ("preempted", 800, True, {"total_seconds": 1000}, "again", None),
        ("crashed", 0, True, {}, "failed", "retries"),
        ("preempted time-limit crashed", 0, True, {"retries": 1}, "again", None),
        ("stalled out-of-memory", 0, True, {"retries": 1}, "failed", "retries"),
        ("crashed preempted", 0, True, {"retries": 1}, "again", None),
        ("time-limit", 0, True, {}, "failed", "no-slices"),
        ("time-limit", 0, True, {"slices": True}, "again", None),
        ("time-limit", 0, False, {"slices": True}, "failed", "no-progress"),
    ],
)
def test_table(causes, seconds, progressed, policy, outcome, limit):
    tally = AttemptCounts(list(map(Cause, causes.split())), seconds, progressed)
    assert decide(tally, Recovery(**policy)) == (outcome, limit)
