import pytest


@pytest.fixture
def owner(user):
    # The fast tests of this folder run without Triton's client, which this module imports.
    from tests.serving.support import with_triton

    return with_triton(user)
