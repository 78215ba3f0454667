"""Recognise a model of timm, Transformers or sentence-transformers by its configuration, without those libraries."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.versions.records import ModelUsage

T = TypeVar("T")
Library = Literal["timm", "transformers", "sentence-transformers"]
Medium = Literal["image", "text", "audio"]

_INPUTS = {
    "image": Tensor("image", "bytes", [-1]),
    "text": Tensor("text", "string", [-1]),
    "audio": Tensor("audio", "bytes", [-1]),
}
_TEXT_PAIR = Tensor("text_pair", "string", [-1])
_EMBEDDING = Tensor("embedding", "float32", [-1, -1])
_TOKENS = Tensor("tokens", "int32", [-1])
_TRANSCRIPT = Tensor("transcript", "string", [-1])
_BEST_LABELS = 5
_LARGEST_CONFIG = 2**25  # The names of 20,000 labels take a few megabytes.
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model", "spm.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_IMAGE_CLASSIFIER = re.compile(r".*ForImageClassification(WithTeacher|Learned|Fourier|ConvProcessing)?")
_WRAPPED_TIMM = "TimmWrapperForImageClassification"
_WHISPER = "WhisperForConditionalGeneration"


class NotServedError(Exception):
    """A model of one of these libraries that needs a loader. The text says why."""


class HubModel(NamedTuple):
    """A model that its own library can load and call, with no code of the user's."""

    library: Library
    task: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    wraps_timm: bool = False  # Transformers loads it, and needs timm for that.

    def __str__(self) -> str:
        return f"{self.task}, by {self.library}"

    def fits(self, usage: ModelUsage) -> bool:
        """Return whether the user's tensors, if any, are this model's inputs and some of its outputs."""
        has_own_inputs = not usage.inputs or _outline(usage.inputs) == _outline(self.inputs)
        return has_own_inputs and _outline(usage.outputs) <= _outline(self.outputs)


def _outline(tensors: Iterable[Tensor]) -> set[tuple[str, str | None, int]]:
    return {(tensor.name, TRITON_TYPES.get(tensor.dtype), len(tensor.shape)) for tensor in tensors}


class _TimmDefaults(msgspec.Struct):
    num_classes: int = 1000


class _Config(msgspec.Struct):
    """The fields of config.json that tell what a model is."""

    architecture: Any = None  # This is timm's, and the next is that of Transformers.
    architectures: list[str] | None = None
    num_classes: Any = None
    pretrained_cfg: _TimmDefaults | None = None
    id2label: dict[str, Any] | None = None
    label_names: Any = None
    num_labels: int | None = None
    problem_type: str | None = None
    auto_map: dict[str, Any] | None = None
    is_encoder_decoder: bool | None = None
    vision_config: Any = None
    num_channels: Any = None
    vocab_size: Any = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class _Module(msgspec.Struct):
    """One step of a model of sentence-transformers, in modules.json."""

    type: str
    path: str = ""


class _SentenceConfig(msgspec.Struct):
    model_type: str = "SentenceTransformer"


def _read(path: Path, kind: type[T]) -> T | None:
    """Return what a configuration file holds, or None if there is no such file."""
    if not path.is_file():
        return None
    if path.stat().st_size > _LARGEST_CONFIG:
        raise NotServedError(f"its {path.name} is too large for a configuration")
    # Python's json, with which these libraries write, has words for numbers that JSON lacks.
    text = re.sub(rb"(?<=[\s\[:,])(-?Infinity|NaN)(?=\s*[,\]}])", b"null", path.read_bytes())
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise NotServedError(f"its {path.name} cannot be read: {error}") from None


def _require_tokenizer(folder: Path) -> None:
    has_file = any((folder / name).exists() for name in _TOKENIZER_FILES)
    if not has_file and not (folder / "tokenizer_config.json").exists():
        raise NotServedError("it has no tokenizer. Save that into its folder, with tokenizer.save_pretrained")


def _require_processor(folder: Path) -> None:
    if not any((folder / name).exists() for name in _PROCESSOR_FILES):
        raise NotServedError(f"it has no {_PROCESSOR_FILES[0]}. Save that with its processor's save_pretrained")


def _list_label_outputs(count: int) -> list[Tensor]:
    return [Tensor("labels", "string", [-1, count]), Tensor("scores", "float32", [-1, count])]


def _recognise_timm(config: _Config) -> HubModel:
    classes = config.num_classes
    if not isinstance(classes, int):
        classes = (config.pretrained_cfg or _TimmDefaults()).num_classes
    if classes <= 0:
        return HubModel("timm", "image embedding", [_INPUTS["image"]], [_EMBEDDING])
    return HubModel("timm", "image classification", [_INPUTS["image"]], _list_label_outputs(min(classes, _BEST_LABELS)))


def _count_labels(config: _Config) -> int:
    """Return how many labels an answer has. Where labels do not exclude one another, each may matter."""
    names = config.id2label or config.label_names or ()
    count = len(names) or config.num_labels or 2  # Transformers leaves its default out of the file.
    if config.problem_type in ("multi_label_classification", "regression"):
        return count
    return min(count, _BEST_LABELS)


def _make_classifier(medium: Medium, config: _Config) -> HubModel:
    task = "regression" if config.problem_type == "regression" else "classification"
    return HubModel("transformers", f"{medium} {task}", [_INPUTS[medium]], _list_label_outputs(_count_labels(config)))


def _make_text_embedder() -> HubModel:
    return HubModel("sentence-transformers", "text embedding", [_INPUTS["text"]], [_EMBEDDING, _TOKENS])


def _make_cross_encoder(config: _Config) -> HubModel:
    outputs = _list_label_outputs(_count_labels(config))
    return HubModel("sentence-transformers", "scoring of text pairs", [_INPUTS["text"], _TEXT_PAIR], outputs)


def _check_modules(folder: Path, modules: list[_Module]) -> None:
    for module in modules:
        if not module.type.startswith("sentence_transformers."):
            raise NotServedError(f"it brings code of its own, {module.type}, which is never run unasked")
        if module.path.startswith("/") or ".." in Path(module.path).parts:
            raise NotServedError(f"its modules.json names {module.path}, outside its folder")
        # A step with no settings has an empty folder, which a hub does not keep.
        if not module.type.endswith("Normalize") and not (folder / module.path).is_dir():
            raise NotServedError(f"it lacks the folder {module.path}, which its modules.json names")
    if not modules or not modules[0].type.endswith(".Transformer"):
        raise NotServedError("its first step is no Transformer")


def _recognise_sentence_model(folder: Path, config: _Config, modules: list[_Module]) -> HubModel:
    _check_modules(folder, modules)
    _require_tokenizer(folder)
    kind = (_read(folder / "config_sentence_transformers.json", _SentenceConfig) or _SentenceConfig()).model_type
    if kind == "CrossEncoder":
        return _make_cross_encoder(config)
    if kind != "SentenceTransformer" or config.vision_config:
        raise NotServedError(f"this {kind} is not one that gives a vector for a text")
    return _make_text_embedder()


def _takes_sound(folder: Path) -> bool:
    return any(b'"sampling_rate"' in (folder / name).read_bytes() for name in _list_present(folder, _PROCESSOR_FILES))


def _list_present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).is_file()]


def _recognise_sequence_classifier(folder: Path, config: _Config) -> HubModel:
    if _takes_sound(folder):  # That is what wav2vec 2.0 and its kin call their classifiers.
        return _make_classifier("audio", config)
    _require_tokenizer(folder)
    if config.sbert_ce_default_activation_function or "activation_fn" in (config.sentence_transformers or ()):
        return _make_cross_encoder(config)
    return _make_classifier("text", config)


def _recognise_backbone(folder: Path, config: _Config) -> HubModel | None:
    """Return a model with no head as one that embeds, if it takes either pictures or text and nothing else."""
    if config.is_encoder_decoder or config.vision_config or _takes_sound(folder):
        return None
    if config.vocab_size:
        _require_tokenizer(folder)
        return _make_text_embedder()
    if config.num_channels:
        _require_processor(folder)
        return HubModel("transformers", "image embedding", [_INPUTS["image"]], [_EMBEDDING])
    return None


def _recognise_transformers(folder: Path, config: _Config, name: str) -> HubModel:
    if name == _WRAPPED_TIMM:  # Its processor is part of its config.json.
        return _make_classifier("image", config)._replace(wraps_timm=True)
    if _IMAGE_CLASSIFIER.fullmatch(name):
        _require_processor(folder)
        return _make_classifier("image", config)
    if name.endswith("ForAudioClassification"):
        _require_processor(folder)
        return _make_classifier("audio", config)
    if name.endswith("ForSequenceClassification"):
        return _recognise_sequence_classifier(folder, config)
    if name.endswith("ForCTC") or name == _WHISPER:
        _require_processor(folder)
        _require_tokenizer(folder)
        return HubModel("transformers", "speech recognition", [_INPUTS["audio"]], [_TRANSCRIPT])
    if name.endswith("Model") and not name.endswith("HeadModel") and (found := _recognise_backbone(folder, config)):
        return found
    raise NotServedError(f"it is a {name}. Built in are labels for a whole input, embeddings and speech recognition")


def recognise(folder: Path) -> HubModel | None:
    """Return what the model in a folder does, or None if it is of no such library.

    Raises NotServedError if it is of one, and yet needs a loader.
    """
    config = _read(folder / "config.json", _Config)
    if config is None:
        return None
    # Without its code, such a model may load as another of the same type, and give wrong answers.
    if config.auto_map:
        raise NotServedError("it brings code of its own, which is never run unasked")
    modules = _read(folder / "modules.json", list[_Module])
    if modules is not None:
        return _recognise_sentence_model(folder, config, modules)
    if config.architectures:
        return _recognise_transformers(folder, config, config.architectures[0])
    has_timm_fields = config.pretrained_cfg is not None or config.num_classes is not None
    if isinstance(config.architecture, str) and has_timm_fields:
        return _recognise_timm(config)
    return None
