"""Files that TensorFlow itself wrote."""

import subprocess

import pytest

from computeai_hpc.client import Client
from computeai_hpc.storage.file_formats import preview
from tests.support import CHECKOUT

pytestmark = pytest.mark.heavy
WRITE = """
import keras, tensorflow as tf
layers = [keras.layers.Flatten(), keras.layers.Dense(3), keras.layers.Softmax(name="y")]
net = keras.Sequential([keras.Input((8, 8, 1), name="x"), *layers])
net.save("a.keras"), net.save("a.h5"), net.save_weights("a.weights.h5"), net.export("saved")
a, b = keras.Input((4,), name="a"), keras.Input((None,), dtype="int32", name="b")
joined = keras.layers.Concatenate()([a, keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(9, 2)(b))])
keras.Model([a, b], [keras.layers.Dense(size, name=f"y{size}")(joined) for size in (1, 2)]).save("two.keras")
features = {
    "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[bytes(300)])),
    "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[-3, 300])),
    "weight": tf.train.Feature(float_list=tf.train.FloatList(value=[0.1])),
}
for name, options in (("a.tfrecord", ""), ("a.tfrecord-00000-of-00002", "GZIP")):
    with tf.io.TFRecordWriter(name, options) as writer:
        writer.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())
"""


def test_keras_saved_models_and_tfrecords(user):
    subprocess.run([CHECKOUT / ".venv-heavy/bin/python", "-c", WRITE], cwd=user.project, check=True)
    models, plain = Client(user.environ).models, ["x:float32:-1,8,8,1", "y:float32:-1,3"]
    for name, tensors in {
        "a.keras": plain,
        "a.h5": plain,
        "saved": [plain[0], "output_0:float32:-1,3"],
        "two.keras": ["a:float32:-1,4", "b:int32:-1,-1", "y1:float32:-1,1", "y2:float32:-1,2"],
        "a.weights.h5": [],
    }.items():
        found = models.interface(models.add(str(user.project / name)).reference)
        assert (list(map(str, found.inputs + found.outputs)), found.ready) == (tensors, bool(tensors)), name
    for path in user.project.glob("a.tfrecord*"):
        assert preview.preview_file(path, "a", 5).rows == [
            ["image", "bytes", "1", '["<300 bytes>"]'],
            ["label", "int64", "2", "[-3, 300]"],
            ["weight", "float32", "1", "[0.1]"],
        ]
