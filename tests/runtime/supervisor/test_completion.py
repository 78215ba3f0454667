import pytest

from computeai_hpc.runtime.supervisor import completion
from computeai_hpc.spec.plan import PlannedRole
from computeai_hpc.storage.workspace.records import RankExit
from tests.runtime.supervisor.plans import make_plan


def role(name, ranks, min_succeeded=0, min_failed=0):
    rest = {"gpus": 0, "command": [], "launcher": "torch", "container": None, "ports": {}}
    return PlannedRole(name=name, ranks=ranks, min_succeeded=min_succeeded, min_failed=min_failed, **rest)


SERVER_AND_WORKERS = [role("server", 1, min_failed=1), role("worker", 2, min_succeeded=1)]


@pytest.mark.parametrize(
    ("fields", "codes", "result"),
    [
        ({}, {0: 0, 1: 0}, "UNDECIDED"),
        ({}, {0: 0, 1: 0, 2: 0}, "SUCCEEDED"),
        ({}, {1: 1}, "FAILED"),
        ({"end_after": 2}, {0: 0, 1: 0}, "SUCCEEDED"),
        ({"roles": SERVER_AND_WORKERS}, {0: 1}, "FAILED"),
        ({"roles": SERVER_AND_WORKERS}, {1: 1}, "UNDECIDED"),
        ({"roles": SERVER_AND_WORKERS}, {1: 1, 2: 0}, "SUCCEEDED"),
        ({"roles": SERVER_AND_WORKERS}, {1: 1, 2: 1}, "FAILED"),
        ({"roles": [role("worker", 3)], "end_after": 3}, {0: 1}, "FAILED"),
        ({"roles": [role("worker", 3)]}, {0: 1, 1: 1, 2: 0}, "SUCCEEDED"),
        ({"roles": [role("worker", 3)]}, {0: 1, 1: 1, 2: 1}, "FAILED"),
    ],
)
def test_which_exits_settle_an_attempt(fields, codes, result):
    exits = [RankExit(rank=rank, host="h", code=code) for rank, code in codes.items()]
    assert completion.judge(make_plan(ranks=3, **fields), exits).name == result
