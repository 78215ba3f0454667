from tests.cluster.conftest import alice, lab, shared_lab  # noqa: F401
from tests.runtime.conftest import task  # noqa: F401
