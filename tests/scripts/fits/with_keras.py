"""A Keras script with no code to load, which trains 4 epochs of 4 steps."""

import argparse

import keras
import numpy
import pauses

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoints", action="store_true")
parser.add_argument("--folds", type=int, default=1)
arguments = parser.parse_args()


class Pauses(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch_now = epoch

    def on_train_batch_end(self, batch, logs=None):
        pauses.at(100 * fold + 4 * self.epoch_now + batch + 1)


for fold in range(arguments.folds):
    keras.utils.set_random_seed(fold)
    inputs = numpy.random.rand(16, 4).astype("float32")
    model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    callbacks = [Pauses()]
    if arguments.checkpoints:
        callbacks.append(keras.callbacks.ModelCheckpoint("epoch_{epoch}.keras"))
    history = model.fit(inputs, inputs.sum(1), batch_size=4, epochs=4, shuffle=False, verbose=2, callbacks=callbacks)
    print(f"history of {len(history.history['loss'])}, after {int(model.optimizer.iterations.numpy())} steps")
    print(f"weights {[weights.tolist() for weights in model.get_weights()]}")
