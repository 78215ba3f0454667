import re
import time

import pytest

from computeai_hpc.cluster.teams import declared
from computeai_hpc.cluster.teams.period import Period
from computeai_hpc.errors import InputError
from tests.support import CHECKOUT


def read(tmp_path, text):
    (tmp_path / "teams.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return declared.read(tmp_path / "teams.toml")


def test_the_manuals_example_reads_the_same_as_windows_saves_it(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (CHECKOUT / "docs/teams.md").read_text(), re.S)[1]
    teams = read(tmp_path, text)
    assert teams.projects["vision"].quota.limits() == {
        ("GrpTRES", "cpu"): 128,
        ("GrpJobs", ""): 50,
        ("GrpTRES", "gpu"): 8,
        ("GrpTRES", "gpu:a100"): 4,
        ("GrpTRES", "mem"): 2**20,
        ("GrpTRESMins", "gpu"): 120_000,
    }
    typed = text.replace("projects.vision", "projects.Vision").replace('["alice", "bob"]', '"alice, bob"')
    assert read(tmp_path, typed.replace("\n", "\r\n").encode("utf-8-sig")) == teams


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[project.a]", 'unknown key "project"'),
        ('[projects.a]\ntenant = "b"', "does not declare"),
        ('[projects.a]\nmembers = ["x=y"]', "is not a name"),
        ('[projects."a b"]', "cannot be a name"),
        ("[projects.root]", "cannot be a name"),
        ("[projects.a]\nquota = { gpu = 1 }", "gpus"),
        ("[projects.a]\nquota = { cpus = -1 }", "cpus"),
        ('[projects.a]\nquota = { mem = "lots" }', "is not a size"),
        ("[projects.a]\n[projects.A]", "twice"),
        ("[pools.a]", "needs its nodes"),
        ('[pools.a]\nkind = "qos"\naccounts = ["b"]', "does not declare"),
    ],
)
def test_a_slip_is_named(tmp_path, text, named):
    with pytest.raises(InputError, match=named):
        read(tmp_path, text)


def test_a_period_includes_its_last_day_and_splits_into_months():
    period = Period.parse("2024/1/15", "2024-02")
    assert [time.localtime(moment)[:3] for moment in period] == [(2024, 1, 15), (2024, 3, 1)]
    assert [name for name, _ in period.months()] == ["2024-01", "2024-02"]
    for typed in ("03/04/2024", "2024-13", "yesterday"):
        with pytest.raises(InputError, match="is not a date"):
            Period.parse(typed, None)
