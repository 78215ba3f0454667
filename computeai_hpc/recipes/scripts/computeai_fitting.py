"""Encode every row as training will, to find those that the template cannot express or that are too long."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import computeai_model
from computeai_chat import Unfit
from computeai_messages import read_tools
from computeai_refusal import Refusal
from computeai_template import PLAIN, ROLES, ServedTemplate
from transformers import AutoConfig

Json = dict[str, Any]

_USUAL_LIMIT = 2048
_MEDIA = ("images", "videos", "audios")


class TokenLimit(NamedTuple):
    tokens: int | None
    name: str  # This completes "rows are longer than".
    is_users: bool = False


class TrainingRow(NamedTuple):
    """A row to train on."""

    row: Json
    tokens: int


@dataclass
class RowCounts:
    rows: int = 0
    split: int = 0
    longest_kept: int = 0
    too_long: list[tuple[int, str]] = field(default_factory=list)  # Each has its length and its place.


class RowEncoder:
    def __init__(self, template: ServedTemplate, settings: Json) -> None:
        self._template = template
        self._settings = settings

    def pieces(self, row: Json) -> list[TrainingRow]:
        """Return the rows to train on for one row of the dataset, each with its length."""
        stage = self._settings["stage"]
        if stage == "pt":
            if self._settings.get("packing") is not False:
                return [TrainingRow(row, 0)]  # Texts are joined, and then divided into blocks.
            return [TrainingRow(row, len(self._template.tokenizer.encode(row["text"])) + 1)]
        turns = row["conversations"]
        if stage in ("dpo", "rm"):
            longer = max(self._measure(row, [*turns, row[side]])[0] for side in ("chosen", "rejected"))
            return [TrainingRow(row, longer)]
        if stage != "sft" or self._settings.get("mask_history"):
            return [TrainingRow(row, self._measure(row, turns)[0])]
        return list(self._split_conversation(row))

    def _split_conversation(self, row: Json) -> Iterator[TrainingRow]:
        """Give an answer a row of its own if the template rewrites it once the conversation goes on."""
        turns = row["conversations"]
        while turns:
            shorter = row | {"conversations": turns}
            for kind in row.keys() & set(_MEDIA):
                used = sum(turn["value"].count(f"<{kind[:-1]}>") for turn in turns)
                if turns is not row["conversations"]:
                    shorter[kind] = row[kind][:used]
            tokens, answers = self._measure(shorter, turns)
            yield TrainingRow(shorter, tokens)
            turns = turns[: -2 * answers]

    def _measure(self, row: Json, turns: list[Json]) -> tuple[int, int]:
        """Count the tokens, and the answers that are learnt from."""
        template = self._template
        tokenizer = template.tokenizer
        messages = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]
        media = [row.get(kind) or [] for kind in _MEDIA]
        try:
            messages = template.mm_plugin.process_messages(messages, *media, template.processor)
            before = template.mm_plugin.process_token_ids([], [], *media, tokenizer, template.processor)[0]
        except (OSError, ValueError) as error:
            fix = "--set template=NAME, with LLaMA-Factory's template for this model's media"
            raise Refusal(f"{row['where']}: its media cannot be used", str(error)[:600], fix) from None
        template.chat.check(template.conversation(messages, row["system"]), read_tools(row["tools"]))
        pairs = template.encode_multiturn(tokenizer, messages, row["system"], row["tools"])
        return len(before) + sum(len(prompt) + len(answer) for prompt, answer in pairs), len(pairs)


def _read_context(settings: Json) -> int | None:
    if settings.get("rope_scaling"):
        return None  # LLaMA-Factory stretches the context to the limit.
    trusts = bool(settings.get("trust_remote_code"))
    config = AutoConfig.from_pretrained(settings["model_name_or_path"], trust_remote_code=trusts)
    context: int | None = computeai_model.read_context(config)
    return context


def _choose_limit(settings: Json, context: int | None) -> TokenLimit:
    asked = settings.get("cutoff_len")
    if asked is not None and not isinstance(asked, int):
        raise Refusal(f'cutoff_len "{asked}" is not a whole number', fix="--set cutoff_len=4096")
    if asked and (context is None or asked <= context):
        return TokenLimit(asked, f"cutoff_len, {asked:,} tokens", is_users=True)
    return TokenLimit(context, f"the model's context, {context or 0:,} tokens")


def _write_fitting(source: Path, target: Path, encoder: RowEncoder, most: int | None, counts: RowCounts) -> int:
    """Write the rows that fit, and count them."""
    kept = 0
    draft = target.with_name(f".{target.name}")
    with source.open(encoding="utf-8") as rows, draft.open("w", encoding="utf-8") as file:
        for row in map(json.loads, rows):
            try:
                pieces = encoder.pieces(row)
            except Unfit as error:
                fix = f"change such rows; or --set template={PLAIN}, which teaches the model a new format"
                raise Refusal(f"{row['where']}: {error.title}", error.detail, fix) from None
            counts.rows += 1
            length = max(piece.tokens for piece in pieces)
            if most is not None and length > most:
                counts.too_long.append((length, row["where"]))
                continue
            kept += 1
            if len(pieces) > 1:
                counts.split += 1
            counts.longest_kept = max(counts.longest_kept, length)
            file.writelines(json.dumps(piece.row, ensure_ascii=False) + "\n" for piece in pieces)
    draft.replace(target)
    return kept


def _refuse_long_rows(counts: RowCounts, limit: TokenLimit, context: int | None, may_skip: bool) -> Refusal:
    length, where = max(counts.too_long)
    ways = ["shorten them"]
    if limit.is_users and (context is None or length <= context):
        ways = ["leave out --set cutoff_len, and it will fit them"]
    if may_skip:
        ways.append("--skip-long-rows, to train without them")
    title = f"{len(counts.too_long):,} of {counts.rows:,} rows are longer than {limit.name}"
    return Refusal(title, f"The longest has {length:,}: {where}.", "; or ".join(ways))


def _choose_cutoff(settings: Json, context: int | None, longest: int) -> tuple[int, list[str]]:
    """Return the length limit to train with, and what to tell the user about it."""
    notes = []
    cutoff = settings.get("cutoff_len")
    if not cutoff:
        cutoff = max(_USUAL_LIMIT, longest)
        if cutoff > _USUAL_LIMIT:
            notes.append(f"cutoff_len is raised to {cutoff:,} tokens, to fit the longest row.")
    elif context and cutoff > context:
        notes.append(f"cutoff_len is lowered to the model's context, {context:,} tokens.")
    return min(cutoff, context or cutoff), notes


def _describe_changed_rows(counts: RowCounts, limit: TokenLimit) -> list[str]:
    notes = []
    if counts.too_long:
        notes.append(f"{len(counts.too_long):,} of {counts.rows:,} rows are left out, as longer than {limit.name}.")
    if counts.split:
        notes.append(
            f"{counts.split:,} of {counts.rows:,} rows are split, since the chat template rewrites earlier turns."
        )
    return notes


def fit(template: ServedTemplate, settings: Json, into: Path, skips_long_rows: bool) -> Json:
    """Write the rows to train on into a folder. Return the length limit, their number, and what to tell the user."""
    context = _read_context(settings)
    limit = _choose_limit(settings, context)
    # Packing keeps one token of the limit for itself.
    reserved = 1 if settings.get("packing") or settings.get("neat_packing") else 0
    most = limit.tokens and limit.tokens - reserved
    encoder = RowEncoder(template, settings)
    counts = RowCounts()
    names = [f"{name}.jsonl" for name in settings["dataset"].split(",")]
    kept = [_write_fitting(Path(name), into / name, encoder, most, counts) for name in names]
    if counts.too_long and not (skips_long_rows and all(kept)):
        raise _refuse_long_rows(counts, limit, context, may_skip=all(kept))
    if into != Path():
        shutil.copy("dataset_info.json", into)

    cutoff, cutoff_notes = _choose_cutoff(settings, context, counts.longest_kept + reserved)
    notes = [*template.notes, *cutoff_notes, *_describe_changed_rows(counts, limit)]
    return {"cutoff_len": cutoff, "rows": sum(kept), "notes": notes}
