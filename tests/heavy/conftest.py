import pytest

from tests.cluster.conftest import alice, bob, lab, shared_lab  # noqa: F401
from tests.runtime.conftest import task  # noqa: F401


@pytest.fixture
def python(lab):  # noqa: F811
    """Has the frameworks, and not this package."""
    return f"{lab.checkout}/.venv-heavy/bin/python"
