"""An admin declares tenants, projects and pools."""

import pytest

from tests.cluster.teams.support import TEAMS, apply, check_a_second_run_changes_nothing, quota_of
from tests.support import until


def test_an_admin_declares_teams(team):
    root, lab = team.root, team.lab
    assert "PartitionName=sight Nodes=n[1-2] AllowAccounts=vision OverSubscribe=EXCLUSIVE" in team.first["slurm_conf"]
    assert (lab.root / "projects/vision").stat().st_mode & 0o7777 == 0o2770
    check_a_second_run_changes_nothing(root)
    assert [one["name"] for one in root.json("projects", "--all")] == ["acme", "other", "speech", "vision"]

    smaller = TEAMS.replace('["alice", "bob"]', '"alice"').replace(", jobs = 20", "")
    team.alice.write("teams.toml", smaller.replace("cpus = 48", "cpus = 40"))
    refused = team.alice("admin", "apply", "teams.toml", status=1).stderr
    assert "AdminLevel Operator" in refused
    assert quota_of(team.alice, "vision", "cpu")["limit"] == 48

    outcome = apply(root, smaller)
    assert outcome["steps"] == []
    assert [step["what"] for step in outcome["withheld"]] == ["vision: jobs from 20 to unlimited", "bob from vision"]
    assert len(apply(root, smaller, "--prune")["steps"]) == 2
    until(lambda: team.bob.json("projects") == [])
    check_a_second_run_changes_nothing(root, smaller, "--prune")

    more = TEAMS + '[projects.brief]\ntenant = "acme"\nmembers = ["bob", "carol"]\n'
    moved = more.replace('["alice", "bob"]', '["alice"]').replace('"n[1-2]"', '"n[2-3]"')
    apply(root, moved, "--prune")
    check_a_second_run_changes_nothing(root, moved, "--prune")
    retired = more + "retired = true\n"  # which is bob's default account by now
    apply(root, retired, "--prune")
    check_a_second_run_changes_nothing(root, retired, "--prune")
    accounts = lab.admin("sacctmgr", "-nP", "show", "assoc", "format=Account,GrpJobs")
    assert "brief" not in accounts
    assert "other|7" in accounts


def test_what_the_file_does_not_say_is_kept(team):
    bare = (
        '[tenants.acme]\n[projects.vision]\ntenant = "acme"\n[pools.sight]\nnodes = "n[1-2]"\naccounts = ["vision"]\n'
    )
    check_a_second_run_changes_nothing(team.root, bare, "--prune")
    closing = apply(team.root, '[pools.spot]\nnodes = "n[1-4]"\naccounts = ["vision"]\n')
    assert (closing["steps"], [step["what"] for step in closing["withheld"]]) == (
        [],
        ["all but vision from the pool spot"],
    )
    team.root.write("teams.toml", "[tenants.acme]\nretired = true\n[projects.vision]\n[projects.speech]\n")
    assert "cannot be retired while it holds" in team.root("admin", "plan", "teams.toml", "--prune", status=2).stderr
    decays = "PriorityDecayHalfLife" in team.lab.admin(
        "scontrol", "show", "config"
    )  # not with 22.05's default priority
    assert any("are halved" in warning for warning in team.first["warnings"]) == decays


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"carol"', '"nobody-at-all"', 'no Unix user "nobody-at-all"'),
        ('"a100:2"', '"h100:2"', "AccountingStorageTRES="),
        ('"n3"', '"n9"', "there is no node n9"),
    ],
)
def test_what_the_cluster_lacks_is_named_before_any_change(team, old, new, named):
    team.root.write("teams.toml", TEAMS.replace(old, new) + "[projects.fresh]\n")
    assert named in team.root("admin", "apply", "teams.toml", status=2).stderr
    assert "fresh" not in team.lab.admin("sacctmgr", "-nP", "show", "account")
