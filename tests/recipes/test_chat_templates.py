"""What LLaMA-Factory trains on, against what real chat templates give an engine. TRL's package has the templates."""

import json
import subprocess

import pytest

from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.recipes import conversations
from tests.heavy import tools
from tests.support import SCRIPTS

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]
PYTHON = tools.FOLDER / "llamafactory/bin/python"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def asks_for(number, city):
    return {
        "id": f"c00001{number:03}",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": city}},
    }


def result(number, content):
    return said("tool", content, tool_call_id=f"c00001{number:03}", name="weather")


SYSTEM = said("system", "Be brief.")
FRANCE = [said("user", "Capital of France?"), said("assistant", "Paris")]
PERU = [said("user", "And of Peru?"), said("assistant", "Lima")]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": CITY}}]
RAIN = said("user", "Does it rain?")
SHAPES = {
    "one turn": {"messages": FRANCE},
    "two turns": {"messages": [*FRANCE, *PERU]},
    "system": {"messages": [SYSTEM, *FRANCE, *PERU]},
    "thought": {"messages": [FRANCE[0], said("assistant", "<think>\nIt is on the Seine.\n</think>\n\nParis")]},
    "tool": {
        "messages": [RAIN, said("assistant", "", tool_calls=[asks_for(0, "Oslo")]), result(0, "wet"), PERU[1]],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [
            RAIN,
            said("assistant", "", tool_calls=[asks_for(0, "Oslo"), asks_for(1, "Rome")]),
            result(0, "wet"),
            result(1, "dry"),
            PERU[1],
        ],
        "tools": TOOLS,
    },
}
# Each comes with the shapes that its own template cannot express.
FAMILIES = {
    "deepseek_r1_distill": {"tool", "two calls"},
    "gemma": {"system", "tool", "two calls"},
    "gemma3": {"tool", "two calls"},
    "gemma4": set(),
    "glm4moe": set(),
    "gptoss": {"two calls"},
    "llama3_1": {"two calls"},
    "llava_next": {"tool", "two calls"},
    "mistral_7b_v0_3": set(),
    "phi3_5": {"tool", "two calls"},
    "qwen2_5": set(),
    "qwen3": set(),
    "qwen3_5_nothink": set(),
    "qwen3_5_think": set(),
    "smollm2": {"tool", "two calls"},
}


def survey(folder, templates):
    rows = {name: (row, conversations.normalised(row, "sft")) for name, row in SHAPES.items()}
    command = [PYTHON, "-B", SCRIPTS / "chat_templates.py", PACKAGE / "recipes/scripts", tools.FOLDER / "smol"]
    subprocess.run([*command, *templates], input=json.dumps(rows), text=True, cwd=folder, check=True)
    return json.loads((folder / "found.json").read_text())


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "trl==1.21.0"], check=True)
    return survey(folder, [folder / f"trl/chat_templates/{name}.jinja" for name in FAMILIES])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_is_learnt_after_the_prompt_that_is_served(found, family):
    verdicts = {shape: text.partition(":")[0] for shape, text in found[family].items()}
    assert verdicts == {shape: "refused" if shape in FAMILIES[family] else "right" for shape in SHAPES}, found[family]


@pytest.mark.parametrize(
    ("family", "shape", "learnt"),
    [
        ("qwen3", "one turn", "<think>\n\n</think>\n\nParis<|im_end|>"),
        ("qwen2_5", "tool", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'),
        ("deepseek_r1_distill", "thought", "It is on the Seine.\n</think>\n\nParis"),
        ("phi3_5", "two turns", "Paris<|end|>"),
        ("glm4moe", "one turn", "Paris<|user|>"),
    ],
)
def test_an_answer_is_written_as_its_template_writes_it(found, family, shape, learnt):
    assert learnt in found[family][shape]


def test_a_refusal_shows_the_row_and_what_the_model_would_see(found):
    refusal = found["smollm2"]["tool"]
    assert "leaves out the tools" in refusal
    assert "Oslo" in refusal.partition("The model would see")[0]
    assert "<|im_start|>user" in refusal.partition("The model would see")[2]
