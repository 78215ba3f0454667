"""A deployment whose stored plan names the gateway's module as the last release had it."""

import msgspec

from computeai_hpc.storage.deployments.folder import GATEWAY
from tests.serving.llm.test_services import served
from tests.serving.support import printed_curl, show
from tests.support import until

RELEASED_GATEWAY = "computeai_hpc.gateway.main"


def as_stored(word):
    """Return a word of a command as a plan holds it, which is as bytes."""
    return msgspec.json.encode(word.encode())


def test_it_is_explained_and_planned_anew_when_it_starts_again(user):
    job = served(user)["job"]
    user("deployments", "stop", "demo")
    until(lambda: user.json("jobs", "--active") == [])
    plans = [path for path in user.home.parent.rglob("*.json") if as_stored(GATEWAY) in path.read_bytes()]
    assert plans
    for path in plans:
        path.write_bytes(path.read_bytes().replace(as_stored(GATEWAY), as_stored(RELEASED_GATEWAY)))
    assert job in user("why", "demo").stdout
    user("deployments", "start", "demo", "--wait")
    assert (show(user, "demo")["state"], show(user, "demo")["job"]) == ("READY", job)
    assert printed_curl(user, "demo")["x-computeai-holder"]
