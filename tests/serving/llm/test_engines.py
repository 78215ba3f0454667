"""An engine's command is fitted to the model and the GPUs, before the queue."""

import json
import sys
from pathlib import Path

import pytest

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError
from computeai_hpc.registry.tools import running
from computeai_hpc.serving.deployments import commands, parsers
from computeai_hpc.storage.deployments.records import Command, Revision
from tests.registry.conftest import purge
from tests.registry.hub import language_model, serving
from tests.registry.test_builds import KnownSite, asking
from tests.registry.test_tools import index, mirror, proxy, torch_of  # noqa: F401
from tests.serving.llm.engines import ASKING, THINKER, add_adapter, add_model, command_of, filled, placed

DISTILLED = ASKING + "{# <\uff5ctool\u2581calls\u2581begin\uff5c> ```json #}<think>\n"


@pytest.fixture
def site(user):
    user.configure('scratch = "$SCRATCH"')
    return Site(user.environ)


@pytest.fixture
def model(site, tmp_path):
    """It has 12 heads, and 4 for keys and values."""
    return add_model(site, tmp_path / "net", THINKER)


def value_of(words, option):
    assert words.count(option) == 1
    return words[words.index(option) + 1]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("", ["hermes"]),
        (THINKER, ["hermes", "qwen3"]),
        (ASKING + "{# <tool_call><function= #}<think>\n", ["qwen3_coder", "qwen3"]),
        (ASKING + "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}", ["hermes"]),
        (ASKING + "{# It only strips <think> from earlier turns. #}", ["hermes"]),
        (ASKING + "<|start_header_id|>ipython", ["llama3_json"]),
        (DISTILLED, ["hermes", "qwen3"]),
        ("<think>{{ raise_exception('no') }}", ["hermes"]),
    ],
)
def test_vllms_parsers_follow_from_the_chat_template(tmp_path, template, expected):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert parsers.for_vllm(tmp_path)[2::2] == expected


def test_a_parser_that_needs_a_token_or_a_description_is_taken_where_the_model_has_it(tmp_path):
    config = {"chat_template": "[TOOL_CALLS]", "added_tokens_decoder": {"5": {"content": "[TOOL_CALLS]"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert parsers.for_vllm(tmp_path)[2::2] == ["mistral"]
    config = {"response_template": {"fields": {"tool_calls": {}, "thinking": {}}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert parsers.for_vllm(tmp_path)[2::2] == ["hf", "hf"]
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')
    assert parsers.for_vllm(tmp_path)[2::2] == ["openai"]


def test_an_adapters_largest_rank_is_allowed(site, model, tmp_path):
    adapter = add_adapter(site, tmp_path / "tuned", model, r=24, rank_pattern={"q_proj": 48})
    words = command_of(site, adapter, "vllm")
    assert value_of(words, "--max-lora-rank") == "64"
    assert value_of(words, "--reasoning-parser") == "qwen3"
    assert placed(site, adapter, "sglang").command.model_name == "base:{name}"
    with pytest.raises(InputError, match="rank 1024"):
        command_of(site, add_adapter(site, tmp_path / "vast", model, r=1024), "vllm")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_adapter_is_served_with_its_own_template(site, model, tmp_path, engine):
    words = command_of(site, add_adapter(site, tmp_path / "tuned", model, "its own", r=8), engine)
    assert Path(
        value_of(words, "--chat-template")
    ).read_text() == "its own" and "--reasoning-parser qwen3" not in " ".join(words)


def test_the_users_words_and_file_take_the_place_of_ours(site, model, tmp_path):
    assert value_of(command_of(site, model, "vllm"), "--max-model-len") == "auto"
    (file := tmp_path / "own.yaml").write_text("tool-call-parser: pythonic")
    own = ["--max_model_len=2048", "--no-enable-auto-tool-choice", "--config", str(file)]
    words = command_of(site, model, "vllm", *own)
    assert words[-4:] == own
    assert not {"auto", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"} & set(words)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("gpus", "fix"), [(3, 2), (6, 4), (8, 4)])
def test_a_count_that_cannot_share_the_heads_is_refused_before_any_download(user, site, model, engine, gpus, fix):
    with pytest.raises(InputError, match=rf"(?s)These counts work: 1, 2, 4, 12\..*--gpus {fix}"):
        commands.fit_to_gpus(site, placed(site, model, engine), gpus, ProgressMeter(None))
    assert not (site.workspace.root / "tools").exists()


def test_gpus_that_the_user_spreads_otherwise_do_not_split_the_heads(site, model):
    assert value_of(command_of(site, model, "vllm", "-pp", "3", gpus=6), "--tensor-parallel-size") == "2"
    assert value_of(command_of(site, model, "sglang", "--dp=3", gpus=3), "--tp-size") == "1"
    assert "--tensor-parallel-size" not in command_of(site, model, "vllm", "-tp", "2", gpus=3)
    with pytest.raises(InputError, match="need 4 GPUs"):
        command_of(site, model, "vllm", "-tp", "4", gpus=2)
    with pytest.raises(InputError, match="3 groups"):
        command_of(site, model, "vllm", "-pp", "3", gpus=4)


def test_our_vllm_is_refused_where_it_cannot_run_and_a_users_own_is_not(user, tmp_path):
    site = KnownSite(user, "v100", "a100")
    model = add_model(site, tmp_path / "net")
    ours = placed(site, model, "vllm")
    with pytest.raises(InputError, match="CUDA 13 has no code for v100"):
        commands.fit_to_gpus(site, ours, 1, None, asking(gpu_type="v100"))
    with pytest.raises(InputError, match="vllm needs a GPU"):
        commands.fit_to_gpus(site, ours, 0, None)
    assert commands.fit_to_gpus(site, ours, 1, None, asking(gpu_type="a100")).command.fills_gpus
    theirs = placed(site, model, "vllm", python=sys.executable)
    assert commands.fit_to_gpus(site, theirs, 1, None, asking(gpu_type="v100")) == theirs


def test_an_engines_caches_are_on_scratch_unless_the_job_sets_them(user, site, model):
    variables = placed(site, model, "vllm", env={"HF_HOME": "/mine"}).command.variables
    assert Path(variables["VLLM_CACHE_ROOT"]).is_relative_to(user.scratch)
    assert "HF_HOME" not in variables


def test_what_has_no_engine_is_returned_as_it_is(site):
    for command in (None, Command(words=["python", "app.py"])):
        revision = Revision(model="app", path="/", format="command", command=command)
        assert commands.fit_to_gpus(site, revision, 3, ProgressMeter(None)) is revision


def test_a_revision_is_made_whole_and_follows_the_count_of_gpus(user, index):  # noqa: F811
    engine = 'engines.small = { requirements = ["first"], command = ["python"] }'
    user.configure(f'scratch = "$SCRATCH"\n{mirror(index)}{engine}')
    with serving(user, language_model()):
        site = Site(user.environ)
        revision = commands.fit_to_gpus(site, placed(site, "hf://org/net", "small"), 0, ProgressMeter(None))
        assert torch_of(revision.command) == "2.9.1+cpu"
        assert commands.fit_to_gpus(site, revision, 0, ProgressMeter(None)) == revision
        weights = Path(revision.path, "model.safetensors")
        purge(weights, torch_of(revision.command, "__file__"))
        with pytest.raises(InputError, match="computeai models add hf://org/net@"):
            commands.fit_to_gpus(site, revision, 0, None)
        assert torch_of(commands.fit_to_gpus(site, revision, 0, ProgressMeter(None)).command) == "2.9.1+cpu"
        assert weights.exists()
    assert torch_of(commands.fit_to_gpus(site, revision, 1, ProgressMeter(None)).command) == "2.9.1+cu126"


@pytest.mark.parametrize("engine", ["transformers", "vllm", "sglang", "vllm-ascend", "mindie"])
def test_the_check_fails_with_a_pytorch_that_cannot_use_the_gpus(site, model, engine):
    revision = placed(site, model, engine, python=sys.executable)
    check = filled(revision, revision.command.gpu_check, 1)
    status, said = running.run(check, {"PATH": revision.command.programs, "CUDA_VISIBLE_DEVICES": ""})
    assert status == 1
    assert "cannot use the job's GPUs" in said.splitlines()[-1]
    assert ("torch_npu" in said) == (engine in ("vllm-ascend", "mindie"))
    assert revision.command.fills_gpus == (engine != "transformers")
