"""How much of a GPU's speed reaches a deployment's callers."""

import pytest

from benchmarks import gpu_share

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def test_resnet50_is_served_to_64_callers(user, capsys):
    """Every request must be answered. The share is reported, and is no condition, since it depends on the machine."""
    served, alone = gpu_share.measure(user, gpus=1, requests=6400)
    with capsys.disabled():
        print(
            f"\nResNet-50: {served:,.0f} a second served, {alone:,.0f} in one process, a share of {served / alone:.2f}"
        )
    assert user.json("deployments", "show", "vision")["mean_batch_size"] > 1
