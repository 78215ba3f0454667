import os

import pytest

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
        for lab in {id(user.lab): user.lab for user in item.funcargs.values() if isinstance(user, User)}.values():
            report.sections += [("cluster", lab.diagnostics())] if lab else []
    return report
