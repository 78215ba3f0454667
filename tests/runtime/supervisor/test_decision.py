import pytest

from computeai_hpc.runtime.supervisor.decision import AttemptCounts, DecisionRules, decide
from computeai_hpc.runtime.supervisor.lifecycles.service import ServiceLifecycle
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
    counts = AttemptCounts(list(map(Cause, causes.split())), seconds, progressed)
    assert decide(counts, Recovery(**policy), DecisionRules()) == (outcome, limit)


@pytest.mark.parametrize(
    ("causes", "seconds", "policy", "outcome", "limit"),
    [
        ("time-limit", 0, {}, "done", "total-time"),
        ("time-limit", 0, {"slices": True}, "again", None),
        ("preempted", 900, {"total_seconds": 1000, "enabled": False}, "done", "total-time"),
        ("crashed handed-over crashed", 0, {"retries": 1}, "again", None),
        ("handed-over crashed crashed", 0, {"retries": 1}, "failed", "retries"),
    ],
)
def test_the_rules_of_a_service(causes, seconds, policy, outcome, limit):
    counts = AttemptCounts(list(map(Cause, causes.split())), seconds, progressed=False)
    assert decide(counts, Recovery(**policy), ServiceLifecycle.rules) == (outcome, limit)
