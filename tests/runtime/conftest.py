import pytest

from tests.runtime.task import Task


@pytest.fixture
def task(tmp_path):
    return Task(tmp_path)
