import os

import pytest

from tests.cluster.fixtures import alice, bob, lab, own_cluster, python, shared_lab  # noqa: F401
from tests.support import User

# A test that uses one of these fixtures starts Slurm, directly or through another fixture.
CLUSTER_FIXTURES = {"alice", "centre", "lab", "own_cluster", "shared_lab", "shared_world", "two_clusters"}


@pytest.fixture
def user(tmp_path):
    """Whose jobs run as local processes."""
    user = User(tmp_path)
    yield user
    user.write(user.home / ".config/computeai/config.toml")
    for job in user.json("jobs", "--active"):
        user("cancel", job["name"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if CLUSTER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.cluster)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr[2]}"
    if report.failed:
        users = [value for value in item.funcargs.values() if isinstance(value, User)]
        for cluster in {user.lab for user in users if user.lab}:
            report.sections.append(("cluster", cluster.diagnostics()))
    return report
