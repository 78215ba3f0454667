"""Fit an engine's options to the model. An option that the user gives takes the place of ours."""

from pathlib import Path

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments import model_traits, parsers

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
# The engines have several names for each of these options.
_OTHER_NAMES = {
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "--pp": "--pipeline-parallel-size",
    "--pp-size": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "--dp": "--data-parallel-size",
    "--dp-size": "--data-parallel-size",
    "--no-enable-auto-tool-choice": "--enable-auto-tool-choice",
}
# These are ours only where the user leaves them out. Each takes a value, but for the first.
_DEFAULTS = (
    "--enable-auto-tool-choice",
    "--max-lora-rank",
    "--max-model-len",
    "--reasoning-parser",
    "--tensor-parallel-size",
    "--tool-call-parser",
)


def get_full_name(option: str) -> str:
    """Return the one spelling by which we know an option that has several."""
    name = option.replace("_", "-")
    return _OTHER_NAMES.get(name, name)


def parse_options(words: list[str]) -> dict[str, str]:
    """Return the options among the user's words, and in their --config file, by their full names."""
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            found[get_full_name(name)] = value if equals else following
    if "--config" in found:
        return _read_config_file(found["--config"]) | found
    return found


def _read_config_file(path: str) -> dict[str, str]:
    """Return the options in an engine's --config file. The command line overrides them, so ours would hide them."""
    import yaml

    try:
        settings = yaml.safe_load(files.read_text(Path(path)))
    except (OSError, yaml.YAMLError) as error:  # The engine itself reports a file that it cannot read.
        log.debug("%s cannot be read: %s", path, type(error).__name__)
        return {}
    if not isinstance(settings, dict):
        return {}
    return {get_full_name(f"--{name}"): str(value) for name, value in settings.items()}


def _drop_overridden(words: list[str], given: dict[str, str]) -> list[str]:
    """Return our words without those of our defaults, and their values, that the user has given too."""
    kept = []
    remaining = iter(words)
    for word in remaining:
        name = get_full_name(word)
        if name not in given or name not in _DEFAULTS:
            kept.append(word)
        elif name != "--enable-auto-tool-choice":
            next(remaining, None)
    return kept


def _choose_vllm_rank(adapter: Path) -> int:
    rank = model_traits.read_adapter_rank(adapter)
    if rank > _VLLM_RANKS[-1]:
        raise InputError(
            f"the adapter has rank {rank}, and vLLM takes at most {_VLLM_RANKS[-1]}",
            fix="computeai finetune MODEL --merge, and serve the result",
        )
    return next(allowed for allowed in _VLLM_RANKS if allowed >= rank)


def _make_adapter_text_options(adapter: Path, engine: str, given: dict[str, str]) -> list[str]:
    """Return the options by which an adapter is served with the template and stop tokens that it was trained on."""
    wanted = {"--chat-template": adapter / "chat_template.jinja"}
    if (adapter / "tokenizer_config.json").exists():
        wanted["--tokenizer" if engine == "vllm" else "--tokenizer-path"] = adapter
    if engine == "vllm" and (adapter / "generation_config.json").exists():
        wanted["--generation-config"] = adapter
    return [word for option, path in wanted.items() if option not in given for word in (option, str(path))]


def make_engine_arguments(tool: Tool, model: Path, base: Path | None, extra: list[str]) -> list[str]:
    """Return the whole command, which ends in the user's words. With a `base`, the model is an adapter."""
    words = list(tool.adapter_command if base else tool.command)
    if tool.options_of is None:
        return [*words, *extra]
    given = parse_options(extra)
    has_own_text = base is not None and (model / "chat_template.jinja").exists()
    if has_own_text:
        words += _make_adapter_text_options(model, tool.options_of, given)
    # SGLang finds its parsers and the adapter's rank by itself.
    if tool.options_of == "vllm":
        with_template = base if base and not has_own_text else model
        words += parsers.for_vllm(with_template)
        if base and "--max-lora-rank" not in given:
            words += ["--max-lora-rank", str(_choose_vllm_rank(model))]
    return [*_drop_overridden(words, given), *extra]
