import pytest

from tests.serving.support import with_triton


@pytest.fixture
def owner(user):
    return with_triton(user)
