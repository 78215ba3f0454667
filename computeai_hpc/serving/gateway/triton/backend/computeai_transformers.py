"""The models of Transformers, with their own processors and labels. Runs in the user's Python."""

import copy
import os
from typing import Any, Callable

import numpy
from computeai_decoding import decode_rows, read_picture, read_sound, read_text
from computeai_rows import ignores_padding, rank_labels, run_in_groups
from computeai_stages import BadInputError, Stages

MOST_SPEECH_SECONDS = 600
MOST_CLASSIFIED_SECONDS = 30
_CHUNK_SECONDS = 30  # The memory for attention grows with the square of a sound's length.
_OWN_FILES_ONLY = {"local_files_only": True, "trust_remote_code": False}
_UNSET_LENGTH = 10**9  # A tokenizer that knows no limit reports a larger one.
# The first is used only in training, and the second is a count that batch normalisation keeps.
_NEEDLESS_WEIGHTS = ("masked_spec_embed", "num_batches_tracked")

Row = Any  # This maps the names of a model's arguments to tensors with one row.


def _load_part(auto_class: str, settings: Any, **options: Any) -> Any:
    import transformers

    return getattr(transformers, auto_class).from_pretrained(settings["path"], **_OWN_FILES_ONLY, **options)


def _load_model(auto_class: str, settings: Any, device: str) -> Any:
    """Load a model, unless Transformers has had to make some of its weights up."""
    model, report = _load_part(auto_class, settings, output_loading_info=True)
    missing = sorted(name for name in report["missing_keys"] if not name.endswith(_NEEDLESS_WEIGHTS))
    if auto_class == "AutoModel" and missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None
    elif missing:
        raise ValueError(f"the model's files lack {missing[0]}, so its answers would be random")
    if device == "cpu":  # Few CPUs are quick with 16 bits.
        model.float()
    return model.to(device).eval()


def _join(model: Any, rows: "list[Row]") -> "dict[str, Any]":
    """Return rows of one shape as the model's arguments."""
    import torch

    joined = {}
    for name in rows[0]:
        tensor = torch.cat([row[name] for row in rows]).to(model.device)
        joined[name] = tensor.to(model.dtype) if tensor.is_floating_point() else tensor
    return joined


def _run_by_shape(rows: "list[Row]", run: Callable[["list[Row]"], Any]) -> Any:
    """Run the rows of each shape together. Padding would change the answers of a model such as wav2vec 2.0."""
    return run_in_groups(rows, lambda row: tuple(tensor.shape for tensor in row.values()), run)


def _compute_logits(model: Any, arguments: "dict[str, Any]") -> Any:
    return model(**arguments).logits.float().cpu().numpy()


def _label(logits: "list[Any]", config: Any, settings: Any) -> Any:
    """Turn logits into scores by the rule of the library's pipelines, and rank them."""
    import torch

    scores = torch.from_numpy(numpy.stack(logits))
    if config.problem_type != "regression":
        is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores = scores.sigmoid() if is_independent else scores.softmax(dim=1)
    return rank_labels(scores, [config.id2label[index] for index in range(config.num_labels)], settings)


def _make_classifier(model: Any, prepare: Any, settings: Any) -> Stages:
    def finish(rows: "list[Row]") -> Any:
        logits = _run_by_shape(rows, lambda group: _compute_logits(model, _join(model, group)))
        return _label(logits, model.config, settings)

    return Stages(prepare, finish)


def _make_picture_reader(model: Any, settings: Any) -> Any:
    processor = _load_part("AutoImageProcessor", settings)
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"

    def process(row: Any) -> Row:
        return dict(processor(images=read_picture(row, mode), return_tensors="pt"))

    return lambda given: decode_rows(given, "image", process)


def load_picture_classifier(settings: Any, device: str) -> Stages:
    model = _load_model("AutoModelForImageClassification", settings, device)
    return _make_classifier(model, _make_picture_reader(model, settings), settings)


def load_picture_embedder(settings: Any, device: str) -> Stages:
    model = _load_model("AutoModel", settings, device)

    def embed(rows: "list[Row]") -> Any:
        output = model(**_join(model, rows))
        pooled = output.get("pooler_output")
        if pooled is None and output.last_hidden_state.ndim != 3:
            raise ValueError("the model gives no single vector for a picture. Give a --loader")
        if pooled is None:  # The first token stands for the whole picture.
            pooled = output.last_hidden_state[:, 0]
        return pooled.flatten(1).float().cpu().numpy()

    def finish(rows: "list[Row]") -> Any:
        return {"embedding": numpy.stack(_run_by_shape(rows, embed))}

    return Stages(_make_picture_reader(model, settings), finish)


def _find_token_limit(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    if positions <= 0:
        return int(min(tokenizer.model_max_length, _UNSET_LENGTH))
    # RoBERTa and its kin number their positions from after the padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return int(min(tokenizer.model_max_length, positions))


def load_text_classifier(settings: Any, device: str) -> Stages:
    import torch

    model = _load_model("AutoModelForSequenceClassification", settings, device)
    tokenizer = _load_part("AutoTokenizer", settings)
    padder = copy.deepcopy(tokenizer)  # The two stages may run in two threads, which cannot share one.
    limit = _find_token_limit(model, tokenizer)
    cuts = os.environ.get("COMPUTEAI_TRUNCATE") == "1"

    def tokenize(row: Any) -> "dict[str, list[int]]":
        tokens = dict(tokenizer(read_text(row), truncation=cuts, max_length=limit if cuts else None, verbose=False))
        count = len(tokens["input_ids"])
        if count > limit:
            fix = "Shorten it, or have such texts cut: give serve or infer --env COMPUTEAI_TRUNCATE=1"
            raise BadInputError(f"it has {count:,} tokens, and this model reads {limit:,}. {fix}")
        if not count:
            raise BadInputError("it is empty")
        return tokens

    def classify(rows: "list[Any]") -> Any:
        batch = padder.pad(rows, padding=len(rows) > 1, return_tensors="pt", verbose=False)
        return _compute_logits(model, dict(batch.to(model.device)))

    with torch.inference_mode():
        may_pad = ignores_padding(lambda texts: classify(list(map(tokenize, texts))), model.dtype == torch.float32)

    end_token = getattr(model.config, "eos_token_id", None)

    def find_group(row: Any) -> "tuple[int, int]":
        """Keep one long text from slowing all the others. BART and T5 also need as many end tokens in each row."""
        tokens = row["input_ids"]
        return (len(tokens) // 32).bit_length(), tokens.count(end_token)

    def finish(rows: "list[Any]") -> Any:
        if not may_pad:
            return _label([classify([row])[0] for row in rows], model.config, settings)
        return _label(run_in_groups(rows, find_group, classify), model.config, settings)

    return Stages(lambda given: decode_rows(given, "text", tokenize), finish)


def load_sound_classifier(settings: Any, device: str) -> Stages:
    model = _load_model("AutoModelForAudioClassification", settings, device)
    extractor = _load_part("AutoFeatureExtractor", settings)
    rate = extractor.sampling_rate

    def extract(row: Any) -> Row:
        return dict(extractor(read_sound(row, rate, MOST_CLASSIFIED_SECONDS), sampling_rate=rate, return_tensors="pt"))

    return _make_classifier(model, lambda given: decode_rows(given, "audio", extract), settings)


def _load_whisper(settings: Any, device: str) -> Stages:
    model = _load_model("AutoModelForSpeechSeq2Seq", settings, device)
    extractor = _load_part("AutoFeatureExtractor", settings)
    tokenizer = _load_part("AutoTokenizer", settings)
    rate = extractor.sampling_rate

    def extract(row: Any) -> Row:
        samples = read_sound(row, rate, MOST_SPEECH_SECONDS)
        # Left to itself, the extractor drops all but the first 30 seconds.
        whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
        return dict(extractor(samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True, **whole))

    def transcribe(rows: "list[Row]") -> "list[str]":
        arguments = _join(model, rows)
        is_long = arguments["input_features"].shape[-1] > extractor.nb_max_frames
        tokens = model.generate(**arguments, return_timestamps=is_long)  # It moves through a long sound by them.
        return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    def finish(rows: "list[Row]") -> Any:
        return {"transcript": _run_by_shape(rows, transcribe)}

    return Stages(lambda given: decode_rows(given, "audio", extract), finish)


def _load_ctc(settings: Any, device: str) -> Stages:
    from transformers import AutomaticSpeechRecognitionPipeline

    extractor = _load_part("AutoFeatureExtractor", settings)
    pipeline = AutomaticSpeechRecognitionPipeline(
        model=_load_model("AutoModelForCTC", settings, device),
        feature_extractor=extractor,
        tokenizer=_load_part("AutoTokenizer", settings),
        device=device,
    )
    rate = extractor.sampling_rate

    def prepare(given: "dict[str, Any]") -> Any:
        return decode_rows(given, "audio", lambda row: read_sound(row, rate, MOST_SPEECH_SECONDS))

    def transcribe(samples: Any) -> Any:
        in_chunks = {"chunk_length_s": _CHUNK_SECONDS} if len(samples) > _CHUNK_SECONDS * rate else {}
        return pipeline(samples, **in_chunks)["text"]

    # Each sound runs alone, since padding would change its transcript.
    return Stages(prepare, lambda sounds: {"transcript": list(map(transcribe, sounds))})


def load_transcriber(settings: Any, device: str) -> Stages:
    if _load_part("AutoConfig", settings).model_type == "whisper":
        return _load_whisper(settings, device)
    return _load_ctc(settings, device)
