"""timm's models, with timm's own transforms and labels. Runs in the user's Python."""

from typing import Any

import numpy
from computeai_decoding import decode_rows, read_picture
from computeai_rows import gives_labels, rank_labels
from computeai_stages import Stages

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _list_labels(model: Any) -> "list[str]":
    """Return the labels of a model's configuration, or else those of the ImageNet that has as many classes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    classes = range(model.num_classes)
    names = model.pretrained_cfg.get("label_names")
    subset = infer_imagenet_subset(model)
    if not names and subset:
        imagenet = ImageNetInfo(subset)
        return [imagenet.index_to_description(index) for index in classes]
    if not isinstance(names, dict):
        names = dict(enumerate(names or ()))
    by_index = {int(index): str(name) for index, name in names.items()}
    labels = [by_index.get(index, f"LABEL_{index}") for index in classes]
    descriptions = model.pretrained_cfg.get("label_descriptions")
    if isinstance(descriptions, dict):
        return [descriptions.get(label, label) for label in labels]
    return labels


def load(settings: Any, device: str) -> Stages:
    import timm
    import torch

    model = timm.create_model(f"local-dir:{settings['path']}", pretrained=True).to(device).eval()
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config, is_training=False)
    channels = config["input_size"][0]
    if channels not in _MODES:
        raise ValueError(f"the model takes {channels} channels, which no picture has. Give a --loader")
    labels = numpy.array(_list_labels(model), object)

    def prepare(given: "dict[str, Any]") -> Any:
        return torch.stack(decode_rows(given, "image", lambda row: transform(read_picture(row, _MODES[channels]))))

    def finish(pixels: Any) -> Any:
        output = model(pixels.to(device)).float()
        if gives_labels(settings):
            return rank_labels(output.softmax(dim=1).cpu(), labels, settings)
        return {"embedding": output}

    return Stages(prepare, finish)
