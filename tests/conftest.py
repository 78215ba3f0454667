import os

import pytest

from tests.cluster.fixtures import alice, bob, lab, own_cluster, python, shared_lab  # noqa: F401
from tests.support import User


@pytest.fixture
def user(tmp_path):
    """Whose jobs run as local processes."""
    user = User(tmp_path)
    yield user
    user.write(user.home / ".config/computeai/config.toml")
    for job in user.json("jobs", "--active"):
        user("cancel", job["name"])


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
