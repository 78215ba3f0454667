"""The commands for vLLM and SGLang, read by the pinned releases' own parsers; and the builds of llama.cpp."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.registry.tools import pip_settings, running, tools
from computeai_hpc.serving.deployments import commands, parsers
from tests.heavy.tools import FOLDER
from tests.serving.llm.engines import THINKER, add_adapter, add_model, command_of, filled, placed
from tests.support import SCRIPTS

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]
CALL = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'


@pytest.fixture
def site(user):
    return Site(user.environ)


def with_tokenizer(site, folder, template):
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FOLDER / "smol" / name, folder)
    config = json.loads((FOLDER / "smol/config.json").read_text())
    return add_model(site, folder, template, **config)


def parsed(user, engine, every, answers=()):
    python = FOLDER / engine / "bin/python"
    (pin,) = tools._bundled()[engine].requirements
    assert any((FOLDER / engine).glob(f"lib/*/site-packages/{pin.replace('==', '-')}.dist-info"))
    argv = [python, SCRIPTS / "parse_engine.py", json.dumps(answers)]
    said = user.shell(*argv, typed=json.dumps(every), env={"HF_HUB_OFFLINE": "1"}).stdout
    return json.loads(said.splitlines()[-1])


def test_vllm_takes_its_commands_and_reads_tools_and_thoughts(user, site, tmp_path):
    plain = with_tokenizer(site, tmp_path / "plain", None)
    thinker = with_tokenizer(site, tmp_path / "thinker", THINKER)
    adapter = add_adapter(site, tmp_path / "tuned", plain, THINKER, r=48)
    own = ["--max_model_len", "1k", "-pp", "2", "--tool-call-parser=pythonic"]
    every = [
        command_of(site, plain, "vllm", gpus=3),
        command_of(site, thinker, "vllm"),
        command_of(site, adapter, "vllm"),
        command_of(site, plain, "vllm", *own, gpus=6),
    ]
    whole, thinking, tuned, told = parsed(user, "vllm", every, ["Paris", CALL, "<think>Hm.</think>Paris"])
    assert (whole["tensor_parallel_size"], whole["max_model_len"], whole["uds"]) == (3, -1, "/tmp/engine.sock")
    assert whole["answers"][0]["text"] == "Paris"
    assert whole["answers"][1]["calls"] == ["weather"]
    assert thinking["answers"][2] == {"thought": "Hm.", "text": "Paris", "calls": []}
    assert tuned["max_lora_rank"] == 64
    assert tuned["chat_template"] == tuned["tokenizer"] + "/chat_template.jinja"
    assert "name='helper'" in tuned["lora_modules"][0]
    assert (told["max_model_len"], told["tool_call_parser"], told["tensor_parallel_size"]) == (1000, "pythonic", 3)


def test_vllm_starts_with_every_parser_that_we_choose(user, site, tmp_path):
    every = []
    for number, known in enumerate(parsers._FORMATS):
        template = "".join(known.marks) + "<think>"
        every.append(command_of(site, with_tokenizer(site, tmp_path / f"net{number}", template), "vllm"))
    chosen = {found["tool_call_parser"] for found in parsed(user, "vllm", every, ["Paris"])}
    assert chosen == {known.tools for known in parsers._FORMATS if not known.needs_token}


def test_sglang_takes_its_commands(user, site, tmp_path):
    plain = with_tokenizer(site, tmp_path / "plain", None)
    adapter = add_adapter(site, tmp_path / "tuned", plain, THINKER, r=48)
    every = [
        command_of(site, plain, "sglang", gpus=3),
        command_of(site, adapter, "sglang"),
        command_of(site, plain, "sglang", "--tool-call-parser", "qwen", "--dp-size", "2", gpus=2),
    ]
    whole, tuned, told = parsed(user, "sglang", every)
    assert (whole["tp_size"], whole["tool_call_parser"], whole["reasoning_parser"]) == (3, "auto", "auto")
    assert tuned["enable_lora"]
    assert tuned["chat_template"] == tuned["tokenizer_path"] + "/chat_template.jinja"
    assert tuned["lora_paths"][0].startswith("helper=/")
    assert (told["tp_size"], told["dp_size"], told["tool_call_parser"]) == (1, 2, "qwen")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_pinned_release_has_wheels_from_the_stated_glibc_on(engine, tmp_path):
    tool = tools._bundled()[engine]
    python = FOLDER / engine / "bin/python"
    environ = pip_settings.for_uv(python, os.environ).variables

    def has_wheels(glibc):
        platform = f"--python-platform=x86_64-manylinux_{glibc.replace('.', '_')}"
        argv = [python.with_name("uv"), "pip", "compile", "--only-binary=:all:", f"--python={python}", platform, "-"]
        options = {"env": environ | {"UV_CACHE_DIR": str(tmp_path)}, "capture_output": True, "text": True}
        return subprocess.run(argv, input="\n".join(tool.requirements), **options).returncode == 0

    assert has_wheels(tool.glibc)
    assert not has_wheels("2.28")


def test_the_check_fails_with_a_llama_cpp_that_is_built_for_the_cpu(user):
    if not (FOLDER / "llama.cpp").exists():
        pytest.skip("llama.cpp comes from conda-forge, by micromamba")
    user.configure(f'tools = {{ "llama.cpp" = "{FOLDER}/llama.cpp" }}')
    revision = placed(Site(user.environ), str(FOLDER / "smol.gguf"), "llama.cpp")
    check = filled(revision, revision.command.gpu_check, 1)
    status, said = running.run(check, {"PATH": f"{revision.command.programs}:/usr/bin:/bin"})
    assert status == 1
    assert "Available devices" in said
    assert "finds no GPU" in said.splitlines()[-1]


def test_llama_cpp_is_set_up_for_cuda_from_a_login_node_with_no_gpu(user):
    if not (micromamba := shutil.which("micromamba")):
        pytest.skip("llama.cpp comes from conda-forge, by micromamba")
    user.configure('scratch = "$SCRATCH"')
    certificates = {name: value for name, value in os.environ.items() if name.endswith(("_CA_BUNDLE", "_CERT_FILE"))}
    site = Site(certificates | user.environ | {"CONDA_EXE": micromamba})
    revision = placed(site, str(FOLDER / "smol.gguf"), "llama.cpp")
    try:
        folder = Path(commands.fit_to_gpus(site, revision, 1, ProgressMeter(None)).command.programs).parent
        assert folder.is_relative_to(user.scratch)
        assert any(folder.glob("conda-meta/llama.cpp-*-cuda12*.json"))
        assert not tools.find(site, "llama.cpp", 1).is_due
        assert tools.find(site, "llama.cpp", 0).is_due
        assert list(user.home.rglob("*cuda*")) == []
    finally:
        shutil.rmtree(site.workspace.root / "tools", ignore_errors=True)  # It takes gigabytes.
