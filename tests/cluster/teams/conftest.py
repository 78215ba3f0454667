"""Three Unix users in two projects, on a cluster that enforces its limits."""

import subprocess
from types import SimpleNamespace

import pytest

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab, obstacle
from tests.cluster.teams.support import TEAMS, apply, configured
from tests.support import User


@pytest.fixture(scope="package")
def centre():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab(extra="AccountingStorageEnforce=associations,limits,qos,safe") as lab:
        for name in ("projects", "catalogue"):
            (lab.root / name).mkdir()
        subprocess.run(["install", "-d", "-m", "2775", "-g", "61100", lab.root / "catalogue"], check=True)
        root = configured(User(lab.root / "home" / "root", lab, 0))
        lab.admin("sacctmgr", "-i", "add", "account", "other", "GrpJobs=7")
        yield SimpleNamespace(lab=lab, root=root, first=apply(root))


@pytest.fixture
def team(centre):
    lab = centre.lab
    users = {name: configured(log_in(lab, name)) for name in ("alice", "bob", "carol")}
    yield SimpleNamespace(lab=lab, root=centre.root, first=centre.first, **users)
    lab.reset()
    apply(centre.root, TEAMS, "--prune")
