"""Have a language model answer prompts or conversations, with the text that it is served with."""

import ast
import json
import re
from typing import Any

import computeai_gpus
import computeai_model
import computeai_questions
import torch
from computeai_chat import Chat, Unfit
from computeai_messages import read_tools
from computeai_stages import BadInputError, Stages

Json = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(?P<quote>["'])(role|from|content)(?P=quote)\s*:""")
_PADDING_TOLERANCE = 0.1  # This is a share of the spread of the logits.


def _read_content(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str | None):
        raise BadInputError("a message has something other than text")
    return content or ""


def _read_message(turn: Any) -> Json:
    """Return a message of OpenAI's, or a turn of ShareGPT's, as a chat template takes it."""
    if not isinstance(turn, dict):
        raise BadInputError("a message is not an object")
    role = str(turn.get("role") or turn.get("from"))
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise BadInputError(f'a message has the unknown role "{role[:40]}"')
    # Parquet gives every message the fields that any has.
    kept = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name") if turn.get(key)}
    return {"role": role, "content": _read_content(turn.get("content", turn.get("value"))), **kept}


def _read_conversation(prompt: Any, system: str | None) -> list[Json]:
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    messages = list(map(_read_message, turns))
    if messages and messages[-1]["role"] == "assistant":  # It is the reference of a row to train or test on.
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise BadInputError("it has no question")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _read_prompt(prompt: Any) -> Any:
    """Return a row's text or its messages, which a CSV file holds as JSON, or from pandas as Python prints them."""
    if prompt is None or prompt == "":
        raise BadInputError("it has no prompt")
    if isinstance(prompt, str) and (start := _MESSAGES.match(prompt)):
        try:
            return json.loads(prompt) if start["quote"] == '"' else ast.literal_eval(prompt.strip())
        except (ValueError, SyntaxError):
            raise BadInputError("its messages are not valid JSON") from None
    return str(prompt) if isinstance(prompt, int | float) else prompt


def _load_network(settings: Json) -> Any:
    from transformers import AutoModelForCausalLM, __version__

    asked = settings["generation"]
    is_on_cpu = computeai_gpus.for_torch(settings) == "cpu"
    dtype = "torch_dtype" if __version__.startswith("4.") else "dtype"
    options: Json = {dtype: torch.float32}
    if not is_on_cpu:
        options = {dtype: "auto", "device_map": "auto" if torch.cuda.device_count() > 1 else "cuda"}
    torch.set_num_threads(settings["threads"])
    trusts = asked["trust_remote_code"]
    network = AutoModelForCausalLM.from_pretrained(settings["path"], trust_remote_code=trusts, **options)
    if asked["adapter"]:
        from peft import PeftModel

        network = PeftModel.from_pretrained(network, asked["adapter"])
    return network.eval()


class Writer:
    """One language model, which always takes its likeliest token."""

    def __init__(self, settings: Json) -> None:
        self._asked = settings["generation"]
        model = {"name": "the model", "path": settings["path"], "adapter": self._asked["adapter"]}
        tokenizer = computeai_questions.tokenizer_for(self._asked, model)
        stops = computeai_model.declared_stops(tokenizer, model["path"], model["adapter"])
        template = computeai_model.read_template(tokenizer, model["path"], model["adapter"])
        tokenizer.chat_template = template or computeai_model.plain_template(tokenizer)
        self._has_template = bool(template)
        self._chat = Chat(tokenizer, stops, must_stop=False)
        self._network = _load_network(settings)
        self._context = computeai_model.read_context(self._network.config)
        self._may_pad = self._ignores_padding()
        if not self._may_pad:
            print("Rows go through the model one at a time, since padding changes its answers.", flush=True)

    def _pad(self, prompts: list[list[int]]) -> Json:
        longest = max(map(len, prompts))
        # Any other token would count as used in a penalty for repetition.
        ids = [prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        device = self._network.device
        return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}

    def _generate(self, prompts: list[list[int]], most: int, **options: Any) -> Any:
        stops = self._chat.stop_ids
        options |= {"do_sample": False, "eos_token_id": stops or None, "pad_token_id": stops[0] if stops else 0}
        with torch.no_grad():
            return self._network.generate(**self._pad(prompts), max_new_tokens=most, **options)

    def _ignores_padding(self) -> bool:
        """Return whether a prompt gets the same logits beside a longer one. A recurrent model may read the padding."""
        short = self._chat.encode("The capital of France is")
        options = {"output_logits": True, "return_dict_in_generate": True}
        alone = self._generate([short], 1, **options).logits[0][0].float()
        padded = self._generate([short, short[::-1] * 4], 1, **options).logits[0][0].float()
        return bool((alone - padded).abs().mean() <= _PADDING_TOLERANCE * alone.std())

    def _encode(self, request: Json) -> list[int]:
        prompt = _read_prompt(request["prompt"])
        system = request.get("system") or self._asked["system"]
        if isinstance(prompt, str) and not self._has_template:
            return list(self._chat.tokenizer.encode(f"{system}\n{prompt}" if system else prompt))
        tools = request.get("tools")
        try:
            listed = read_tools(tools if isinstance(tools, str | None) else json.dumps(tools))
            return list(self._chat.encode(self._chat.prompt(_read_conversation(prompt, system), listed)))
        except Unfit as error:
            raise BadInputError(f"{error.title}. {error.detail}") from None
        except json.JSONDecodeError:
            raise BadInputError("its tools are not valid JSON") from None

    def prepare(self, given: Json) -> list[list[int]]:
        prompts = [self._encode(json.loads(request)) for request in given["prompt"]]
        longest = max(map(len, prompts))
        if self._context and longest >= self._context:
            raise BadInputError(f"it has {longest:,} tokens, and the model's context has {self._context:,}")
        return prompts

    def _write(self, prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        most = self._asked["max_tokens"]
        room = min(most, self._context - longest) if self._context else most
        # A long prompt must not shorten the answers beside it.
        if len(prompts) > 1 and (room < most or not self._may_pad):
            return [self._write([prompt])[0] for prompt in prompts]
        return list(self._generate(prompts, room)[:, longest:].tolist())

    def finish(self, prompts: list[list[int]]) -> Json:
        stops = self._chat.stop_ids
        answers = []
        cut = []
        for made in self._write(prompts):
            end = next((at for at, token in enumerate(made) if token in stops), len(made))
            answers.append(self._chat.tokenizer.decode(made[:end], skip_special_tokens=True))
            cut.append(end == len(made))
        return {"answer": answers, "cut": cut}


def load(settings: Json) -> Any:
    """Load a language model as two stages, which take the JSON of each row's prompt."""
    writer = Writer(settings)
    return Stages(writer.prepare, writer.finish)
