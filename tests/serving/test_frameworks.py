import json
import subprocess

import numpy
import pytest

from tests.runtime.resuming.test_unusable_gpus import WITH_DRIVER
from tests.serving.support import X, predict, serve, with_triton
from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy
WRITE = """
import keras, numpy
net = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3, name="y")])
net.save("a.keras"), net.save("b.h5"), net.export("saved", verbose=False)
print(net(numpy.arange(8.0).reshape(2, 4)).numpy().tolist())
"""
TWO_OF_EACH = """
import keras
given, ones = [keras.Input((1,), name=name) for name in "ab"], keras.ops.ones((2, 1))
net = keras.Model(given, [keras.layers.Subtract(name="minus")(given), keras.layers.Add(name="plus")(given)])
net.save("two.keras")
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


def test_keras_tensors_go_by_name_and_an_unusable_gpu_fails(user):
    python = CHECKOUT / ".venv-heavy/bin/python"
    subprocess.run([python, "-c", TWO_OF_EACH], cwd=user.project, check=True)
    names = {"input": ("b", "a"), "output": ("plus", "minus")}
    tensors = [f"--{side}-tensor={name}:float32:-1,1" for side, own in names.items() for name in own]
    serve(with_triton(user), "two.keras", "--python", python, *tensors)
    assert predict(user, {"a": [[5]], "b": [[3]]}) == {"minus": [[2]], "plus": [[8]]}
    now = user.json("deployments", "update", "vision", "--gpus", 1, "--wait", status=1)
    assert "tensorflow cannot use the GPU" in now["problem"] and now["state"] == "READY"
    user.write("fit.py", f"{TWO_OF_EACH}\nnet.compile(loss='mse'), net.fit([ones, ones], [ones, ones])")
    user.run("--gpus", 1, *WITH_DRIVER, python, "fit.py")
    user.wait(state="FAILED")
    assert "TensorFlow cannot use this job's GPUs" in user.log()
