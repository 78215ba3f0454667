import os

import pytest

import computeai_hpc


@pytest.fixture
def cluster(user, monkeypatch):
    """This process, as the user whose jobs run as local processes."""
    user.environ["XDG_RUNTIME_DIR"] = str(user.scratch)
    for name in os.environ.keys() - user.environ.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in user.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(user.project)
    return computeai_hpc.connect()
