import pytest

from tests.client.world import World
from tests.cluster.lab import obstacle


@pytest.fixture(scope="session")
def shared_world():
    if reason := obstacle():
        pytest.skip(reason)
    with World(accounting=False) as world:
        yield world


@pytest.fixture
def world(shared_world):
    yield shared_world
    shared_world.kill(shared_world.processes("laptop"))
    shared_world.reset()


@pytest.fixture
def newcomer(world):
    return world.newcomer()


@pytest.fixture
def laptop(newcomer):
    newcomer.add()
    return newcomer
