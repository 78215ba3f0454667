"""Keras, unchanged. The probe resumes it, or else its own options do.

It numbers files from 1, so the epoch of the last file is the initial_epoch.

    computeai run examples/keras_fit.py
    computeai run --resume-args '--resume {checkpoint} --initial-epoch {epoch}' examples/keras_fit.py
"""

import argparse

import keras
import numpy

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--resume")
parser.add_argument("--initial-epoch", type=int, default=0)
arguments = parser.parse_args()

inputs = numpy.random.default_rng(0).normal(size=(16384, 16))
labels = inputs.sum(1) > 0
if arguments.resume:
    model = keras.models.load_model(arguments.resume)
else:
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])

saver = keras.callbacks.ModelCheckpoint("weights.{epoch:02d}-{loss:.3f}.keras")
model.fit(inputs, labels, epochs=arguments.epochs, initial_epoch=arguments.initial_epoch, callbacks=[saver])
