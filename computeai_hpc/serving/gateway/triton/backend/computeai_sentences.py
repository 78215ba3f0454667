"""Embeddings and cross-encoders, by sentence-transformers. Runs in the user's Python.

Only `finish` uses the tokenizer, which two threads cannot share.
"""

from typing import Any

import numpy
from computeai_decoding import decode_rows, read_text
from computeai_rows import ignores_padding, rank_labels
from computeai_stages import BadInputError, Stages


def _load(kind: Any, settings: Any, device: str) -> Any:
    model = kind(settings["path"], device=device, local_files_only=True, trust_remote_code=False)
    # A model that takes pictures too would take a caller's text for a file's name or a URL, and open that.
    if set(getattr(model, "modalities", ())) - {"text", "message"}:
        raise ValueError("the model takes more than text. Give a --loader")
    if device == "cpu" and hasattr(model, "float"):  # Few CPUs are quick with 16 bits.
        model.float()
    return model


def _is_float32(module: Any) -> bool:
    return str(next(module.parameters()).dtype) == "torch.float32"


def _count_tokens(model: Any, texts: "list[str]", may_pad: bool) -> Any:
    """Return how many tokens of each text the model reads."""
    tokenize = getattr(model, "preprocess", None) or model.tokenize  # Older releases have only the second.
    prompt = model.prompts.get(model.default_prompt_name) or ""
    prompted = [prompt + text for text in texts]
    mask = tokenize(prompted).get("attention_mask") if may_pad else None
    if mask is not None:
        return mask.sum(dim=1)
    return numpy.array([tokenize([text])["input_ids"].numel() for text in prompted])


def load_embedder(settings: Any, device: str) -> Stages:
    from sentence_transformers import SentenceTransformer

    model = _load(SentenceTransformer, settings, device)

    def embed(texts: "list[str]", together: bool = True) -> Any:
        return model.encode(texts, batch_size=len(texts) if together else 1, show_progress_bar=False)

    may_pad = ignores_padding(embed, _is_float32(model))

    def finish(texts: "list[str]") -> Any:
        return {"embedding": embed(texts, may_pad), "tokens": _count_tokens(model, texts, may_pad)}

    return Stages(lambda given: decode_rows(given, "text", read_text), finish)


def load_cross_encoder(settings: Any, device: str) -> Stages:
    from sentence_transformers import CrossEncoder

    model = _load(CrossEncoder, settings, device)

    def score(pairs: "list[tuple[str, str]]", together: bool = True) -> Any:
        scores = model.predict(pairs, batch_size=len(pairs) if together else 1, show_progress_bar=False)
        return scores.reshape(len(pairs), -1)

    may_pad = ignores_padding(lambda texts: score([(text, text) for text in texts]), _is_float32(model.model))
    labels = [label for _, label in sorted(model.config.id2label.items())]

    def prepare(given: "dict[str, Any]") -> Any:
        texts = decode_rows(given, "text", read_text)
        partners = decode_rows(given, "text_pair", read_text)
        if len(texts) != len(partners):  # Triton sees to this only if it makes batches.
            raise BadInputError(f"text has {len(texts)} rows and text_pair has {len(partners)}. Give whole pairs")
        return list(zip(texts, partners))

    return Stages(prepare, lambda pairs: rank_labels(score(pairs, may_pad), labels, settings))
