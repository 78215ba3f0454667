"""A small language model that predicts the next character of Python's reference manual. It knows nothing of computeai.

It is a network with one hidden layer, trained with AdamW. It uses NumPy alone, since a trial would spend longer on
importing PyTorch than on its training.
"""

import argparse
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

EPOCHS = 30
CONTEXT = 4
EMBEDDING = 12
HIDDEN = 64
BATCH = 128
TRAINING_SIZE = 8192
VALIDATION_SIZE = 4096
CHARACTERS = 96


def read_examples() -> np.ndarray:
    """Return windows of the text in a fixed random order. The last character of each is the one to predict."""
    text = " ".join(" ".join(topics.values()).split())
    codes = np.frombuffer(text.encode("ascii", "ignore"), np.uint8) - ord(" ")
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)
    return windows[np.random.default_rng(0).choice(len(windows), TRAINING_SIZE + VALIDATION_SIZE, replace=False)]


def forward(weights: list[np.ndarray], examples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the inputs, the hidden layer and the probability of each next character."""
    table, first, second, bias = weights
    inputs = table[examples[:, :-1]].reshape(len(examples), -1)
    hidden = np.tanh(inputs @ first)
    logits = hidden @ second + bias
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return inputs, hidden, odds / odds.sum(axis=1, keepdims=True)


def find_gradients(weights: list[np.ndarray], examples: np.ndarray) -> list[np.ndarray]:
    _, first, second, _ = weights
    inputs, hidden, errors = forward(weights, examples)
    errors[np.arange(len(examples)), examples[:, -1]] -= 1
    errors /= len(examples)
    hidden_errors = (errors @ second.T) * (1 - hidden**2)
    input_errors = (hidden_errors @ first.T).reshape(-1, EMBEDDING)
    one_hot = np.eye(CHARACTERS, dtype=np.float32)[examples[:, :-1].ravel()]
    return [one_hot.T @ input_errors, inputs.T @ hidden_errors, hidden.T @ errors, errors.sum(axis=0)]


def train(lr: float, wd: float, seed: int) -> Iterator[float]:
    """Yield the validation loss after each epoch."""
    random = np.random.default_rng(seed)
    training, validation = np.split(read_examples(), [TRAINING_SIZE])
    shapes = [(CHARACTERS, EMBEDDING), (CONTEXT * EMBEDDING, HIDDEN), (HIDDEN, CHARACTERS), (CHARACTERS,)]
    weights = [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    means = list(map(np.zeros_like, weights))
    squares = list(map(np.zeros_like, weights))
    step = 0
    for _ in range(EPOCHS):
        for batch in random.permutation(training).reshape(-1, BATCH, CONTEXT + 1):
            step += 1
            gradients = find_gradients(weights, batch)
            for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.001 * (gradient**2 - square)
                change = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
                weight -= lr * (change + wd * weight)
        chances = forward(weights, validation)[2][np.arange(VALIDATION_SIZE), validation[:, -1]]
        yield round(float(-np.log(chances).mean()), 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--wd", type=float)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--epoch-seconds", type=float, help="An epoch lasts this long, as a larger model's would.")
    options = parser.parse_args()
    began = time.monotonic()
    for epoch, loss in enumerate(train(options.lr, options.wd, options.seed), start=1):
        time.sleep(max(0, began + epoch * options.epoch_seconds - time.monotonic()))
        print(f"epoch {epoch} val_loss {loss:.4f}", flush=True)
