"""Train the named Keras models in turn. Each is saved, answers some new inputs, and then trains on."""

import os
import sys

os.environ["KERAS_BACKEND"] = os.environ.pop("BACKEND", "torch")

import keras
import numpy
from keras import layers

ROWS = numpy.random.rand(16, 4).astype("float32")
TOKENS = numpy.random.randint(9, size=(16, 5))
LABELS = numpy.arange(16) % 3


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 3)
        self.norm = layers.BatchNormalization()
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=False):
        return self.norm(x + self.dropout(self.attention(x, x), training=training))


class Subclass(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(9, 6)
        self.blocks = [Block(), Block()]
        self.head = keras.Sequential([layers.LSTM(4), layers.Dense(3)])

    def call(self, x):
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x)
        return keras.ops.softmax(self.head(x) * 2.0)


class Scale(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        return x * self.scale


def make_stock():
    normalization = layers.Normalization()
    normalization.adapt(ROWS)
    return keras.Sequential([keras.Input((4,)), normalization, layers.Dense(3, activation="softmax")])


CASES = {
    "subclass": (Subclass, TOKENS, ".keras"),
    "weights": (make_stock, ROWS, ".weights.h5"),
    "function": (lambda: keras.Sequential([make_stock(), layers.Lambda(lambda x: x * x)]), ROWS, ".weights.h5"),
    "own_weights": (lambda: keras.Sequential([keras.Input((4,)), Scale(), layers.Dense(3)]), ROWS, ".weights.h5"),
}

for name in sys.argv[1:]:
    make, given, suffix = CASES[name]
    model = make()
    model.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy")
    model.fit(given, LABELS, verbose=0)
    model.save(name + suffix) if suffix == ".keras" else model.save_weights(name + suffix)
    numpy.savez(f"{name}.npz", given[:6], answer=model.predict(given[:6], verbose=0))
    model.fit(given, LABELS, verbose=0)
