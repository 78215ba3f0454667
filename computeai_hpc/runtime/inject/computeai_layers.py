"""Build a Keras model from an exported graph. The probe checks an export with this, and a server runs it.

A graph is plain data, and may be a colleague's. It can name only Keras's own layers and operations.
"""

from __future__ import annotations

import copy
import io
import re
import zipfile
from typing import Any

import h5py
import keras

_STOCK_MODULE = re.compile(r"keras((\.src)?\.(layers|ops|initializers|regularizers|constraints|dtype_policies)\b.*)?")
_RUNNING_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_VALUES = ("__keras_tensor__", "__tensor__", "__numpy__", "__tuple__", "__slice__", "__ellipsis__", "__bytes__")


def check_is_stock(config: Any) -> None:
    """Raise ValueError if a configuration names any code that is not a layer, an operation or a part of one."""
    if isinstance(config, dict) and "class_name" in config:
        name = str(config["class_name"])
        is_class = name[:1].isupper() and name not in _RUNNING_CODE
        is_stock = is_class and _STOCK_MODULE.fullmatch(str(config.get("module")))
        if not is_stock and name not in _VALUES:
            raise ValueError(f"it has a {name}, which is not one of Keras's plain layers")
    if isinstance(config, (dict, list, tuple)):
        for item in config.values() if isinstance(config, dict) else config:
            check_is_stock(item)


def _open_weights(path: str) -> Any:
    if not path.endswith(".keras"):
        return h5py.File(path, "r", locking=False)
    with zipfile.ZipFile(path) as archive:
        return h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r")


def build(text: dict[str, Any], path: str) -> Any:
    """Return the model, with every weight from the .keras or .weights.h5 file at `path`."""
    check_is_stock(text["config"])
    model = keras.Model.from_config(copy.deepcopy(text["config"]))  # Keras takes it apart.
    if len(model.weights) != len(text["weights"]):
        raise ValueError(f"Keras {keras.__version__} gives the export's layers other weights than they had")
    with _open_weights(path) as file:
        for weight, name in zip(model.weights, text["weights"]):
            stored = file[name]
            if stored.file != file or stored.external or stored.is_virtual:
                raise ValueError(f"{path} keeps {name} in another file")
            weight.assign(stored[()])
    for layer in model.layers:
        if hasattr(layer, "finalize_state"):  # Normalization computes from a copy of its weights.
            layer.finalize_state()
    return model
