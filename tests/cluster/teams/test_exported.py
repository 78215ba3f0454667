"""A member serves another member's job, without its code."""

import numpy
import pytest

from tests.cluster.teams.support import PROFILE
from tests.runtime.export.support import EXPORTING, find_task
from tests.serving.support import predict, serve, with_triton
from tests.support import SCRIPTS


@pytest.mark.heavy
def test_a_published_version_brings_its_export(team):
    alice, bob = team.alice, with_triton(team.bob, PROFILE.format(root=team.lab.root))
    python = f"{team.lab.checkout}/.venv/bin/python"
    alice.write("script.py", (SCRIPTS / "export_job.py").read_text())
    alice.run(*EXPORTING, "--python", python, "script.py", "end")
    alice.wait()
    alice("models", "publish", "job", "--project", "vision")
    serve(bob, "vision:job", "--python", python)
    (answer,) = predict(bob).values()
    bob("deployments", "stop", "vision")
    numpy.testing.assert_allclose(answer, numpy.load(find_task(alice).cwd / "answer_1.npy"), atol=1e-6)
