"""Have LLaMA-Factory train on the text of the chat template that the result is saved with.

Its own templates are written by hand, and many differ from the tokenizer's for a system prompt, a second turn or a
tool. So it is given one that asks the tokenizer.
"""

import copy
import dataclasses
import json
from typing import Any

import computeai_model
import computeai_untrained
from computeai_chat import Chat, Unfit
from computeai_messages import make_messages, read_tools
from computeai_refusal import Refusal
from llamafactory.data.formatter import StringFormatter
from llamafactory.data.template import TEMPLATES, Template
from llamafactory.hparams import ModelArguments
from llamafactory.model import load_config, load_tokenizer

Json = dict[str, Any]
Pair = tuple[list[int], list[int]]

OWN = "tokenizer"
PLAIN = "plain"
ROLES = {"human": "user", "gpt": "assistant", "observation": "observation", "function_call": "function"}
_SPEAKERS = {role: speaker for speaker, role in ROLES.items()}
_TOKENIZER_SETTINGS = (
    "model_name_or_path",
    "trust_remote_code",
    "use_fast_tokenizer",
    "split_special_tokens",
    "add_tokens",
    "add_special_tokens",
    "image_max_pixels",
    "image_min_pixels",
    "video_max_pixels",
    "video_min_pixels",
    "video_fps",
    "video_maxlen",
    "audio_sampling_rate",
)
_SAMPLE = [{"role": "user", "content": "Which bird is this?"}, {"role": "assistant", "content": "A wren."}]


class ServedTemplate(Template):  # type: ignore[misc]
    """A template for LLaMA-Factory that encodes rows with the tokenizer's chat template."""

    chat: Chat
    processor: Any
    notes: list[str]  # These are for the user.

    def fix_jinja_template(self, tokenizer: Any) -> None:
        tokenizer.chat_template = self.jinja

    def get_ollama_modelfile(self, tokenizer: Any) -> str:
        return "FROM .\n"  # LLaMA-Factory would add a template that is not this one.

    def conversation(self, turns: list[Json], system: str | None) -> list[Json]:
        shared = [{"from": _SPEAKERS[turn["role"]], "value": turn["content"]} for turn in turns]
        return list(make_messages(shared, system))

    def encode_oneturn(self, tokenizer: Any, turns: list[Json], system: Any = None, tools: Any = None) -> Pair:
        prompt, answer = self.chat.exchange(self.conversation(turns, system), read_tools(tools))
        prompt_ids = self.chat.encode(prompt)
        return prompt_ids, self.chat.encode_after(prompt, prompt_ids, answer)

    def encode_multiturn(
        self, tokenizer: Any, turns: list[Json], system: Any = None, tools: Any = None, *_: Any
    ) -> list[Pair]:
        """Encode the last answer, and as many before it as are served with the same text."""
        pairs = [self.encode_oneturn(tokenizer, turns, system, tools)]
        for end in range(len(turns) - 2, 0, -2):
            prompt, answer = self.encode_oneturn(tokenizer, turns[:end], system, tools)
            later_prompt, later_answer = pairs[0]
            known = len(prompt) + len(answer)
            if later_prompt[:known] != prompt + answer:
                break
            pairs[:1] = [(prompt, answer), (later_prompt[known:], later_answer)]
        return pairs


def _add_defaults(jinja: Any, settings: Json) -> Any:
    """Write the settings that change the text into the template, so that they hold when it is served."""
    if isinstance(jinja, dict):
        return {name: _add_defaults(one, settings) for name, one in jinja.items()}
    lines = []
    for name in ("enable_thinking", "preserve_thinking"):
        value = settings.get(name)
        if isinstance(value, bool):
            lines.append(f"{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}")
    if system := settings.get("default_system"):
        message = json.dumps({"role": "system", "content": str(system)}, ensure_ascii=False)
        lines.append(
            f"{{% if messages[0].role != 'system' %}}{{% set messages = [{message}] + messages %}}{{% endif %}}"
        )
    return "".join(lines) + jinja


def _find_named(name: str) -> Any:
    """Return LLaMA-Factory's template of this name, or None for one of our two."""
    if name in (OWN, PLAIN):
        return None
    if name not in TEMPLATES:
        detail = f"There are {OWN}, {PLAIN}, and LLaMA-Factory's: {', '.join(TEMPLATES)}."
        raise Refusal(f'there is no template "{name}"', detail, "leave out --set template")
    return TEMPLATES[name]


def _render_sample_with_named(named: Any, tokenizer: Any) -> str:
    prompt, answer = named.encode_oneturn(tokenizer, copy.deepcopy(_SAMPLE))
    ending = [tokenizer.eos_token_id] if named.efficient_eos else []
    return str(tokenizer.decode(prompt + answer + ending))


def _render_sample_with_jinja(jinja: Any, tokenizer: Any, stops: list[int]) -> str:
    tokenizer.chat_template = jinja
    try:
        chat = Chat(tokenizer, stops)
        return str(tokenizer.decode(chat.encode("".join(chat.exchange(_SAMPLE, None)))))
    except Unfit as error:
        return str(error.title)


def _jinja_for_named(name: str, named: Any, own: Any, tokenizer: Any, stops: list[int]) -> Any:
    """Return a chat template that writes what LLaMA-Factory's does. The model's own comes first, as it knows tools."""
    plugin = named.mm_plugin
    if own and (plugin.image_token or plugin.audio_token):
        return own  # Only that one can take media when it is served.
    candidates = [own] if own else []
    if named.efficient_eos:  # LLaMA-Factory adds this token itself, and leaves it out of the template that it writes.
        ending = StringFormatter(slots=[*named.format_assistant.slots, {"eos_token"}])
        candidates.append(dataclasses.replace(named, format_assistant=ending))
    else:
        candidates.append(named)
    wanted = _render_sample_with_named(named, tokenizer)
    served = ""
    for candidate in candidates:
        try:
            jinja = own if candidate is own else candidate._get_jinja_template(tokenizer)
        except ValueError:  # It has parts that cannot be written as a chat template.
            continue
        served = _render_sample_with_jinja(jinja, tokenizer, stops)
        if wanted.rstrip() == served.rstrip():
            return jinja
    detail = f"It trains on: {wanted!r}\nThe model would be served with: {served!r}"
    raise Refusal(f'the template "{name}" cannot be saved with the model', detail, "leave out --set template")


def _choose_jinja(name: str, named: Any, settings: Json, tokenizer: Any) -> Any:
    model = settings["model_name_or_path"]
    adapter = settings.get("adapter_name_or_path")
    own = computeai_model.read_template(tokenizer, model, adapter)
    if named:
        stops = computeai_model.declared_stops(tokenizer, model, adapter)
        return _jinja_for_named(name, named, own, tokenizer, stops)
    learns_to_answer = settings["do_train"] and settings["stage"] != "pt"
    if name == PLAIN or (learns_to_answer and not own):
        return computeai_model.plain_template(tokenizer)
    return own


def _find_unlearnable_stop(settings: Json, tokenizer: Any, declared: list[int]) -> str | None:
    """Return the token that ends the template's answers, if this training cannot teach the model to write it."""
    if computeai_untrained.trains_output_layer(settings):
        return None
    for token in Chat(tokenizer, declared).stop_ids:
        if token not in declared and computeai_untrained.has_twin(settings["model_name_or_path"], token):
            return str(tokenizer.convert_ids_to_tokens(token))
    return None


def _set_jinja(template: ServedTemplate, jinja: Any, settings: Json) -> None:
    template.jinja = jinja and _add_defaults(jinja, settings)
    template.fix_jinja_template(template.tokenizer)


def _learn_to_stop(template: ServedTemplate, settings: Json) -> None:
    """Find the tokens that end an answer, and make sure that the model can learn them."""
    tokenizer = template.tokenizer
    if token := _find_unlearnable_stop(settings, tokenizer, template.stop_ids):
        reason = f"The model was never trained to write {token}, and this method cannot teach it that."
        if settings["template"] != OWN:
            raise Refusal("the model would never learn to stop", reason, f"--set template={PLAIN}, or --method full")
        _set_jinja(template, computeai_model.plain_template(tokenizer), settings)
        template.notes.append(f"{reason} It gets the template {PLAIN}. With --method full, it keeps its own.")
    template.chat = Chat(tokenizer, template.stop_ids)
    template.stop_ids = template.chat.stop_ids


def _load(settings: Json) -> Any:
    """Return the tokenizer and the processor, as training will load them."""
    arguments = ModelArguments(**{key: settings[key] for key in _TOKENIZER_SETTINGS if key in settings})
    try:
        load_config(arguments)
        return load_tokenizer(arguments)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise Refusal("the model brings code of its own", fix="--set trust_remote_code=true, if you trust it") from None


def install(settings: Json) -> ServedTemplate:
    """Register the template under the name that the settings give."""
    name = settings["template"]
    if settings.get("tool_format"):
        detail = "Tools are written as the model's chat template writes them, since it is served that way."
        raise Refusal("--set cannot change tool_format", detail, "leave it out")
    named = _find_named(name)
    loaded = _load(settings)
    tokenizer = loaded["tokenizer"]

    # Of a named template, its special tokens and its way with media are kept.
    template = ServedTemplate(**vars(named or TEMPLATES["empty"]))
    template.efficient_eos = False
    template.processor = loaded["processor"]
    known = len(tokenizer)
    template.fix_special_tokens(tokenizer)
    if len(tokenizer) > known and not settings.get("resize_vocab"):
        new = ", ".join(tokenizer.convert_ids_to_tokens(list(range(known, len(tokenizer)))))
        raise Refusal(f'the template "{name}" needs tokens that the model lacks', new, "--set resize_vocab=true")

    template.tokenizer = tokenizer
    template.notes = []
    _set_jinja(template, _choose_jinja(name, named, settings, tokenizer), settings)
    model = settings["model_name_or_path"]
    adapter = settings.get("adapter_name_or_path")
    template.stop_ids = computeai_model.declared_stops(tokenizer, model, adapter)
    if settings["do_train"] and settings["stage"] != "pt":
        _learn_to_stop(template, settings)
    TEMPLATES[name] = template
    return template
