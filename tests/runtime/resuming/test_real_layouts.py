"""Checkpoints that TensorFlow, Keras, Orbax and safetensors wrote."""

import os
import shutil
import subprocess

import pytest

from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy

WRITE = """
import os, keras, numpy, tensorflow as tf, orbax.checkpoint as ocp
from safetensors.numpy import save_file
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(99)])
manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(1.0)), "tf", 20)
orbax = ocp.CheckpointManager(os.path.abspath("orbax"))
for name in ("keras", "h5", "weights", "safetensors"):
    os.mkdir(name)
for number in (9, 10):
    model.save(f"keras/save_at_{number}.keras")
    model.save(f"h5/model-epoch{number:02}.h5")
    model.save_weights(f"weights/{number:02}-0.41.weights.h5")
    save_file({"a": numpy.ones(99)}, f"safetensors/epoch_{number}.safetensors")
    manager.save(number)
    if number == 9:
        state = open("tf/checkpoint").read()
    orbax.save(number, args=ocp.args.StandardSave({"a": numpy.ones(9)}))
orbax.wait_until_finished()
open("tf/before", "w").write(state)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    subprocess.run([CHECKOUT / ".venv-heavy/bin/python", "-c", WRITE], cwd=folder, check=True)
    return folder


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "epoch", "step", "tear"),
    [
        ("keras/save_at_{}.keras", 10, None, halve),
        ("h5/model-epoch{:02}.h5", 10, None, halve),
        ("weights/{:02}-0.41.weights.h5", 10, None, halve),
        ("safetensors/epoch_{}.safetensors", 10, None, halve),
        ("tf/ckpt-{}", None, None, lambda path: path.with_name("before").rename(path.with_name("checkpoint"))),
        ("orbax/{}", None, 10, lambda path: path.rename(path.with_name("10.orbax-checkpoint-tmp-1"))),
    ],
)
def test_the_newest_and_then_the_one_before(task, written, name, epoch, step, tear):
    folder = name.partition("/")[0]
    shutil.copytree(written / folder, task.cwd / folder, copy_function=shutil.copyfile)
    assert task.resumes_from() == (name.format(10), epoch, step)
    tear(task.cwd / name.format(10))
    assert task.resumes_from()[0] == name.format(9)
