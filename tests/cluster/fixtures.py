import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.lab import USERS, Lab, obstacle
from tests.support import User


def log_in(lab, name="alice"):
    root = Path(tempfile.mkdtemp(dir=lab.root / "home"))
    root.chmod(0o755)
    return User(root, lab, USERS[name])


@pytest.fixture(scope="session")
def shared_lab():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.reset()


@pytest.fixture
def alice(lab):
    return log_in(lab)


@pytest.fixture
def bob(lab):
    return log_in(lab, "bob")


@pytest.fixture
def own_cluster():
    """For tests that need other settings, or break things. Gives a user of a new cluster."""
    if reason := obstacle():
        pytest.skip(reason)
    with ExitStack() as labs:
        yield lambda **settings: log_in(labs.enter_context(Lab(**settings)))


@pytest.fixture
def python(lab):
    """Has the frameworks, and not this package."""
    return f"{lab.checkout}/.venv-heavy/bin/python"
