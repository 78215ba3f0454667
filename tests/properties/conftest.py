"""Seeded and quick. `EXAMPLES=20000 pytest tests/properties` fuzzes with new seeds."""

import os

from hypothesis import HealthCheck, settings

EXAMPLES = int(os.environ.get("EXAMPLES", 0))
settings.register_profile(
    "ours",
    max_examples=EXAMPLES or 100,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("ours")
