"""The suffixes by which weights and checkpoints are recognised.

Freezing a project, finding checkpoints and registering a model each ask a question of their own about a file. They all
take their suffixes from here, so that a new format is added in one place.
"""

import re
from collections.abc import Iterable

TORCH = (".pt", ".pth", ".pth.tar", ".ckpt")
KERAS = (".keras", ".h5")

# A file with one of these suffixes holds weights, whatever the rest of its name is.
ALWAYS_WEIGHTS = (".pth", ".pth.tar", ".ckpt", ".keras", ".safetensors")
# These are used for data as well, so the rest of the name must suggest a model.
WEIGHTS_OR_DATA = (".pt", ".h5", ".hdf5", ".bin", ".pkl", ".npz")
# These hold the state of a training, if the rest of the name speaks of an epoch, a step or the like.
TRAINING_STATE = (".pt", ".bin", ".pkl", ".pickle", ".npz", ".msgpack", ".index")
# A script's checkpoint may have any of these. TensorFlow's .index is recognised together with its data files.
CHECKPOINT = (*ALWAYS_WEIGHTS, *WEIGHTS_OR_DATA, ".pickle", ".msgpack", ".pdparams", ".pt.tar", ".tar", ".zip")

# This is added to the name of the spare copy of a checkpoint that a script overwrites.
INTACT_COPY = ".intact"


def make_pattern(suffixes: Iterable[str]) -> str:
    """Return a regular expression that matches any of these suffixes."""
    return f"(?:{'|'.join(map(re.escape, suffixes))})"
