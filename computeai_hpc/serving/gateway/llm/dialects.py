"""Where the upstreams that speak chat completions differ."""

import json
import re
from urllib.parse import urlsplit

from computeai_hpc.serving.gateway.llm.protocol import (
    Json,
    Untranslatable,
    as_parts,
    cannot_send,
    chat_content,
    refuse_others,
    without,
)
from computeai_hpc.storage.deployments.routing import Provider

_NOT_FOR_ZHIPU = ("logprobs", "logit_bias", "seed", "top_k")


def _rename_field(body: Json, old: str, new: str) -> Json:
    if body.get(old) is None:
        return body
    return without(body, old) | {new: body.get(new) or body[old]}


def _with_free_choice(body: Json) -> Json:
    """Return the request for an upstream that always lets its model choose whether to call a tool."""
    choice = body.get("tool_choice") or "auto"
    if choice == "none":
        return without(body, "tools", "tool_choice")
    if choice != "auto":
        raise cannot_send("a tool_choice that forces a call")
    return body


def _refuse_several(body: Json) -> None:
    if body.get("n") not in (None, 1):
        raise cannot_send("n")


def _with_schema_in_prompt(body: Json) -> Json:
    """Move a schema that is not strict into the prompt, since Zhipu ensures only that the answer is JSON."""
    wanted = body["response_format"]["json_schema"]
    if wanted.get("strict"):
        raise cannot_send("a strict JSON schema (response_format, text.format or output_config.format)")
    schema = json.dumps(wanted.get("schema") or {}, ensure_ascii=False)
    instruction = {"role": "system", "content": f"Answer with JSON that follows this schema: {schema}"}
    return body | {"messages": [instruction, *body["messages"]], "response_format": {"type": "json_object"}}


def for_zhipu(body: Json) -> Json:
    """Return the request as Zhipu takes it, or raise Untranslatable."""
    refuse_others(body, body.keys() - _NOT_FOR_ZHIPU)
    _refuse_several(body)
    body = without(body, "stream_options")  # It always counts a stream.
    body = _rename_field(_with_free_choice(body), "max_completion_tokens", "max_tokens")
    if body.get("temperature") == 0:
        body["do_sample"] = False
    elif body.get("temperature"):
        body["temperature"] = min(1, body["temperature"])
    if body.get("reasoning_effort") == "none":
        body = without(body, "reasoning_effort") | {"thinking": {"type": "disabled"}}
    elif body.get("reasoning_effort"):
        body.setdefault("thinking", {"type": "enabled"})
    if (body.get("response_format") or {}).get("type") == "json_schema":
        body = _with_schema_in_prompt(body)
    return body


def for_openai(body: Json, provider: Provider) -> Json:
    """Return the request with its limit on tokens under the name that this provider knows.

    OpenAI's reasoning models refuse max_tokens. Many providers that copy the protocol ignore any other name.
    """
    if provider.name.lower() == "openai" or urlsplit(provider.url).hostname == "api.openai.com":
        return _rename_field(body, "max_tokens", "max_completion_tokens")
    return body


def with_one_system_message(body: Json) -> Json:
    """Return the request with each later system message turned into the user's words.

    Agents send such messages in every turn, and many chat templates refuse them or leave them out.
    """
    messages: list[Json] = []
    for message in body["messages"]:
        if message["role"] != "system" or not messages:
            messages.append(message)
        elif messages[-1]["role"] in ("system", "user"):
            parts = as_parts(messages[-1]["content"]) + as_parts(message["content"])
            messages[-1] = messages[-1] | {"content": chat_content(parts)}
        else:
            messages.append(message | {"role": "user"})
    return body | {"messages": messages}


def _with_effort_in_template(body: Json) -> Json:
    effort = body.get("reasoning_effort")
    if not effort:
        return body
    for_template: Json = {"enable_thinking": effort != "none"}
    if effort != "none":
        for_template["reasoning_effort"] = effort
    return body | {"chat_template_kwargs": for_template | (body.get("chat_template_kwargs") or {})}


def _for_llama_cpp(body: Json) -> Json:
    body = _with_effort_in_template(body)
    choice = body.get("tool_choice")
    if not isinstance(choice, dict):
        return body
    # It cannot be told which tool to call, so it is offered only that tool.
    named = [tool for tool in body["tools"] if tool["function"]["name"] == choice["function"]["name"]]
    return body | {"tools": named, "tool_choice": "required"}


def _for_transformers(body: Json) -> Json:
    body = _with_effort_in_template(body)
    if (body.get("response_format") or {}).get("type", "text") != "text":
        raise Untranslatable(
            "the engine transformers cannot keep to a format (response_format, text.format or "
            "output_config.format). Serve the model with llama.cpp, vllm or sglang"
        )
    refuse_others(body, body.keys() - {"logprobs", "functions"})
    _refuse_several(body)
    return _with_free_choice(body)


_ENGINE_DIALECTS = {"llama.cpp": _for_llama_cpp, "transformers": _for_transformers}


def for_engine(body: Json, engine: str) -> Json:
    """Return the request as this engine takes it, or raise Untranslatable.

    Some engines ignore a field that they do not implement, and answer as if it had not been sent.
    """
    adapt = _ENGINE_DIALECTS.get(engine)
    return adapt(body) if adapt else body


def _can_drop_effort(body: Json, complaint: str, may_skip_reasoning: bool) -> bool:
    effort = body.get("reasoning_effort")
    words = re.findall(r"\w+", complaint)
    # A model that cannot reason complains of the field. One that must reason complains of its value.
    refuses_the_field = bool(effort) and "reasoning_effort" in words and effort not in words
    return refuses_the_field and (effort == "none" or may_skip_reasoning)


def repair(body: Json, complaint: str, may_skip_reasoning: bool) -> Json | None:
    """Return a request that means the same and avoids the complaint, if there is one. Models differ in these."""
    if "max_completion_tokens" in complaint and body.get("max_tokens") is not None:
        return _rename_field(body, "max_tokens", "max_completion_tokens")
    if _can_drop_effort(body, complaint, may_skip_reasoning):
        return without(body, "reasoning_effort")
    # Some providers need their earlier reasoning back, and others refuse it.
    if "reasoning_content" in complaint and any("reasoning_content" in message for message in body["messages"]):
        return body | {"messages": [without(message, "reasoning_content") for message in body["messages"]]}
    return None
