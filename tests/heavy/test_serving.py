import json
import subprocess

import numpy
import pytest

from tests.serving.support import X, serve, with_triton
from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy
WRITE = """
import keras, numpy
net = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3, name="y")])
net.save("a.keras"), net.save("b.h5"), net.export("saved", verbose=False)
print(net(numpy.arange(8.0).reshape(2, 4)).numpy().tolist())
"""


def test_keras_and_saved_models_serve(user):
    python = CHECKOUT / ".venv-heavy/bin/python"
    expected = json.loads(subprocess.check_output([python, "-c", WRITE], cwd=user.project).splitlines()[-1])
    serve(with_triton(user), "a.keras", "--python", python)
    for model in (None, "b.h5", "saved"):
        if model:
            assert (
                user.json("deployments", "update", "vision", model, "--wait")["model"] == f"{model.partition('.')[0]}@1"
            )
        (found,) = user.json("predict", "vision", "-i", user.write("x.json", str(X.tolist()))).values()
        numpy.testing.assert_allclose(found, expected, rtol=1e-5)
