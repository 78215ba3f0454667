"""Ask a model a dataset's questions, with the text that it was trained on and is served with."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import computeai_model
import torch
from computeai_chat import Chat, Unfit, shared_length
from computeai_messages import split_thought
from computeai_overlap import is_same, overlap
from computeai_refusal import Refusal

Json = dict[str, Any]


class AnsweredQuestion(NamedTuple):
    answer: str
    reference: str
    is_cut: bool
    loss: float  # This is summed over the reference's tokens.
    tokens: int


def tokenizer_for(asked: Json, model: Json) -> Any:
    """Load a model's tokenizer."""
    from transformers import AutoConfig, AutoTokenizer

    # An adapter's own may have tokens that its base lacks.
    has_own = model["adapter"] and Path(model["adapter"], "tokenizer_config.json").exists()
    folder = model["adapter"] if has_own else model["path"]
    trusts = asked["trust_remote_code"]
    try:
        AutoConfig.from_pretrained(model["path"], trust_remote_code=trusts)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise Refusal(f"{model['name']} brings code of its own", fix="--trust-remote-code, if you trust it") from None


def _check_questions(chat: Chat, questions: list[Json]) -> Chat:
    for row in questions:
        try:
            chat.check([*row["conversation"], row["expected"]], row["tools"])
        except Unfit as error:
            raise Unfit(f"{row['where']}: {error.title}", error.detail, "a dataset without such rows") from None
    return chat


def chat_for(asked: Json, model: Json, questions: list[Json]) -> Chat:
    """Return the model's own format, or the plain one if it has none."""
    tokenizer = tokenizer_for(asked, model)
    stops = computeai_model.declared_stops(tokenizer, model["path"], model["adapter"])
    tokenizer.chat_template = computeai_model.read_template(tokenizer, model["path"], model["adapter"])
    if tokenizer.chat_template:
        try:
            # A model that cannot stop is still scored, and its answers count as cut.
            return _check_questions(Chat(tokenizer, stops, must_stop=False), questions)
        except Unfit as error:
            # A base model is only there to be compared with, and its fine-tune may have learnt a richer format.
            if model is asked["models"][0]:
                raise
            print(f"computeai: {model['name']} is asked in the plain format, since {error.title}", flush=True)
    tokenizer.chat_template = computeai_model.plain_template(tokenizer)
    return _check_questions(Chat(tokenizer, stops), questions)


def _without_stop(chat: Chat, ids: list[int]) -> list[int]:
    return ids[:-1] if ids and ids[-1] in chat.stop_ids else ids


def _decode_words(chat: Chat, prompt: str, ids: list[int]) -> str:
    """Return what a caller would be shown of these tokens."""
    text = chat.without_thought(prompt, chat.tokenizer.decode(_without_stop(chat, ids)))
    for token in chat.tokenizer.added_tokens_decoder.values():
        if token.special:
            text = text.replace(token.content, "")
    return str(text.strip())


def _measure_loss(network: Any, given: list[int], wanted: list[int], device: Any) -> float:
    ids = torch.tensor([given + wanted], device=device)
    logits = network(input_ids=ids).logits[0, len(given) - 1 : -1]
    return float(torch.nn.functional.cross_entropy(logits.float(), ids[0, len(given) :], reduction="sum"))


def _generate(chat: Chat, loaded: Any, given: list[int], most: int) -> list[int]:
    """Return up to so many tokens that the model writes after the given ones."""
    if most <= 0:
        return []
    ids = torch.tensor([given], device=loaded.device)
    output = loaded.model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=most,
        do_sample=False,
        eos_token_id=chat.stop_ids,
        pad_token_id=chat.stop_ids[0],
    )
    return list(output[0, len(given) :].tolist())


def _ask(asked: Json, chat: Chat, loaded: Any, row: Json) -> AnsweredQuestion:
    """Have the model answer one question, and measure its loss on the reference."""
    before = row["conversation"]
    expected = row["expected"]
    tools = row["tools"]
    thought, words = split_thought(expected["content"])
    if not words and "tool_calls" not in expected:
        expected = expected | {"content": expected["content"] + "-"}  # Some templates refuse an empty answer.
    prompt, reference = chat.exchange([*before, expected], tools)
    prompt_ids = chat.encode(prompt)
    reference_ids = chat.encode_after(prompt, prompt_ids, reference)

    # Where the reference has no thought, the model is given the empty one that training would have put there.
    opening: list[int] = []
    if not thought and not asked["thinking"]:
        usual = chat.encode_after(prompt, prompt_ids, chat.opening(before, tools))
        opening = usual[: shared_length(usual, reference_ids)]
    given = prompt_ids + opening
    wanted = _without_stop(chat, reference_ids)[len(opening) :]

    context = computeai_model.read_context(loaded.model.config)
    room = asked["max_tokens"]
    if context:
        room = min(room, context - len(given))
        wanted = wanted[: max(0, context - len(given))]
    made = _generate(chat, loaded, given, room)
    if "tool_calls" in expected:
        words = _decode_words(chat, prompt, reference_ids)
    if not words:
        wanted = []
    return AnsweredQuestion(
        answer=_decode_words(chat, prompt, opening + made),
        reference=words,
        is_cut=not made or made[-1] not in chat.stop_ids,
        loss=_measure_loss(loaded.model, given, wanted, loaded.device) if wanted else 0.0,
        tokens=len(wanted),
    )


def _compare_with_references(outcomes: list[AnsweredQuestion]) -> Json:
    """Return the scores of the answers that have a reference."""
    known = [outcome for outcome in outcomes if outcome.reference]
    if not known:
        return {}
    return {
        "exact match": sum(is_same(one.answer, one.reference) for one in known) / len(known),
        "word F1": sum(overlap(one.answer, one.reference) for one in known) / len(known),
        "loss of the reference": sum(one.loss for one in known) / max(1, sum(one.tokens for one in known)),
    }


def score(asked: Json, model: Json, chat: Chat, loaded: Any, questions: list[Json], record: Path) -> Json:
    """Ask all questions, write the answers to `record`, and return the scores."""
    outcomes = []
    lines = []
    for row in questions:
        with torch.no_grad():
            outcome = _ask(asked, chat, loaded, row)
        outcomes.append(outcome)
        shown = {key: row[key] for key in ("conversation", "tools") if row[key]}
        shown |= {"reference": outcome.reference, "answer": outcome.answer, "cut": outcome.is_cut}
        lines.append(json.dumps(shown, ensure_ascii=False))
        print(f"{model['name']} has answered {len(outcomes)} of {len(questions)}", flush=True)
    record.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    counts = {
        "answers": len(outcomes),
        "cut answers": sum(outcome.is_cut for outcome in outcomes),
        "training rows": model["training_rows"],
    }
    return counts | _compare_with_references(outcomes)
