"""Data for a fine-tune, as people have it; and a judge's verdicts."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from computeai_hpc.client import Client
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.recipes import conversations
from computeai_hpc.recipes.scripts import computeai_overlap
from computeai_hpc.serving.gateway.llm.judge import score_in

ALPACA = {"instruction": "Grüße?", "input": "", "output": "42"}
TURNS = [{"from": "human", "value": "Grüße?"}, {"from": "gpt", "value": "42"}]
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Grüße?"}]}, {"role": "assistant", "content": "42"}]


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def read(user, files, stage="sft", inner="", encoding=None):
    for name, content in files.items():
        user.write(f"talk/{name}", content if isinstance(content, bytes) else content.encode())
    Client(user.environ).datasets.add(str(user.project / "talk"))
    site = Site(user.environ)
    found = conversations.read_checked_rows(
        site, *conversations.find(site, f"talk/{inner}"), stage, encoding, to_train=True
    )
    return [row for _, row in found]


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": json.dumps([ALPACA], indent=2), "README.md": "About", "dataset_info.json": "{}"},
        {"a.jsonl": ("\n" + lines(ALPACA | {"output": 42}) + "\n").replace("\n", "\r\n").encode("utf-8-sig")},
        {"a.JSON": lines({"conversations": TURNS, "id": 7})},
        {"a.jsonl.gz": gzip.compress(lines({"messages": MESSAGES}).encode())},
        {"a.csv": "Instruction;Input;Output\r\nGrüße?;;42\r\n".encode("utf-8-sig")},
        {"a.csv": "instruction, output\nGrüße?, 42".encode("utf-16")},
        {"a.jsonl": lines(ALPACA).encode("utf-16")},
        {"data/train-0000.parquet": parquet(ALPACA), "data/test-0000.parquet": parquet(ALPACA | {"output": "no"})},
        {"training_data/train.jsonl": lines(ALPACA), "training_data/test.jsonl": lines(ALPACA)},
        {"data.jsonl": lines(ALPACA), "test.jsonl": lines(ALPACA), ".ipynb_checkpoints/data.jsonl": lines(ALPACA)},
        {"a.jsonl": lines({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]})},
        {"a.parquet/part-0.parquet": parquet(ALPACA), "a.parquet/_SUCCESS": ""},
    ],
)
def test_every_form_gives_the_same_rows(user, files):
    assert read(user, files) == [{"conversations": TURNS, "system": "", "tools": ""}]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (lines(ALPACA, ALPACA | {"output": " "}), 'a.jsonl, line 2: "output" is missing or empty'),
        (lines(ALPACA) + '\n{"instruction": \n', "a.jsonl, line 3: it is not valid JSON"),
        (lines(ALPACA | {"tools": "nope"}), '"tools" is not JSON'),
        (lines({"conversations": TURNS[::-1]}), "must take turns"),
        (lines({"messages": MESSAGES[:1]}), "no answer to learn from"),
        (lines({"messages": [{"role": "bot", "content": "x"}]}), 'unknown role "bot"'),
        (lines({"question": "a", "answer": "b"}), "it has only question, answer"),
        (lines(ALPACA).encode("cp1252"), "not UTF-8"),
        ("\n", "no rows"),
        (lines(ALPACA | {"images": ["https://example.org/a.png"]}), '"images" must be the paths'),
    ],
)
def test_a_bad_row_is_named(user, text, named):
    with pytest.raises(InputError, match=named):
        read(user, {"a.jsonl": text})


def test_pairs_and_tool_calls():
    for row in (
        {"instruction": "Grüße?", "chosen": "42", "rejected": "no"},
        {"chosen": MESSAGES, "rejected": [MESSAGES[0], {"role": "assistant", "content": "no"}]},
        {"messages": MESSAGES, "chosen": MESSAGES, "rejected": {"role": "assistant", "content": "no"}},
    ):
        made = conversations.normalised(row, "dpo")
        assert (made["conversations"], made["chosen"], made["rejected"]["value"]) == (TURNS[:1], TURNS[1], "no")
    asks = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    made = conversations.normalised(
        {"messages": [MESSAGES[0], asks, *[{"role": "tool", "content": "1"}] * 2, MESSAGES[1]]}, "sft"
    )
    assert [turn["from"] for turn in made["conversations"]] == ["human", "function_call", "observation", "gpt"]


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        ("Fine.\nScore: 4", 4),
        ("**Score:** 5.", 5),
        ("score = 2/5\r\n", 2),
        ("Score: 4/10", None),
        ("Score: 4.5", None),
        ("Score: 0", None),
        ("Score: 2\nOn reflection:\nScore: 4", None),
        ("It deserves 3 points", None),
        ("", None),
    ],
)
def test_only_a_clear_verdict_is_a_score(verdict, score):
    assert score_in(verdict) == score


def test_a_preference_keeps_its_whole_conversation(user):
    longer = [*MESSAGES, *MESSAGES]
    (row,) = read(user, {"a.jsonl": lines({"prompt": "Grüße?", "chosen": longer, "rejected": longer})}, "dpo")
    assert row["conversations"] == [*TURNS, TURNS[0]]


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("<", ">", 0),
        ("", "+", 0),
        ("C++", "C#", 0),
        ("दिन", "दान", 0),
        ("-3", "3", 0),
        ("**Paris**.", "paris", 1),
        ("42个", "42只", 0.5),
    ],
)
def test_the_overlap_of_answers(answer, reference, expected):
    assert computeai_overlap.overlap(answer, reference) == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1250", "Zażółć gęślą jaźń"), ("cp1251", "Это кошка"), ("cp932", "猫は小さな動物です"), ("cp1252", "Größe")],
)
def test_a_code_page_is_refused_until_it_is_named(user, encoding, text):
    files = {"a.csv": f"instruction,output\nSay it,{text}\n".encode(encoding)}
    with pytest.raises(InputError, match=r"(?s)a.csv is not UTF-8 text.*--encoding"):
        read(user, files)
    assert read(user, files, encoding=encoding)[0]["conversations"][1]["value"] == text


def test_a_row_keeps_its_indentation(user):
    rows = read(user, {"a.csv": 'instruction,output\ndef f(x):,"    y = x\n    return y\n"\ndef g():,    pass\n'})
    assert [row["conversations"][1]["value"] for row in rows] == ["    y = x\n    return y\n", "    pass"]


@pytest.mark.parametrize("later", ["Add 2 and 3,5", 'Say it,"hello"'])
def test_an_unclosed_quote_is_an_error_with_its_line(user, later):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        read(user, {"a.csv": f'instruction,output\nHello,Hi\nQuote him,"To be\n{later}\n'})
