"""Sets up the language models' tools as the product would, but with torch for the CPU. Lab users have no network."""

import json
import os
import re
import shutil
import subprocess
import sys

from computeai_hpc.registry.tools import pip_install, pip_settings, tools
from tests.support import CHECKOUT

FOLDER = CHECKOUT / ".venv-tools"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHARING = {"llamafactory": ["llamafactory"], "ppo": ["llamafactory-ppo"], "transformers": ["transformers", "lm-eval"]}
# These take 10 GB, and only a GPU needs them.
_FOR_GPUS = re.compile(
    r"nvidia-(?!ml-py)|cuda-|torch(vision|audio|codec)?=|flashinfer|tilelang|tokenspeed|sgl-(deep-|fa3|flash)|sglang-kernel"
)


def set_up_parser(engine):
    """Install as much of the pinned vLLM or SGLang as reading a command takes."""
    folder = FOLDER / engine
    python = folder / "bin/python"
    subprocess.run([os.path.realpath(sys.executable), "-m", "venv", "--clear", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", pip_install.UV], check=True)
    options = {"env": pip_settings.for_uv(python, os.environ).variables, "text": True, "check": True}
    uv = [folder / "bin/uv", "--quiet", "--no-cache", "pip"]
    wanted = "\n".join(tools._bundled()[engine].requirements)
    resolve = [*uv, "compile", f"--python={python}", "--no-annotate", "-"]
    pinned = subprocess.run(resolve, input=wanted, stdout=subprocess.PIPE, **options).stdout
    needed = "\n".join(line for line in pinned.splitlines() if not _FOR_GPUS.match(line))
    subprocess.run([*uv, "install", f"--python={python}", "--no-deps", "-r", "-"], input=needed, **options)


def profile(checkout):
    places = {tool: f"{checkout}/.venv-tools/{name}" for name, own in _SHARING.items() for tool in own}
    places["llama.cpp"] = f"{checkout}/.venv-tools/llama.cpp"
    return "[tools]\n" + "".join(
        f'"{name}" = "{path}"\n' for name, path in places.items() if (FOLDER / path.rpartition("/")[2]).exists()
    )


def write_gguf(source, target):
    """Of a Llama model with a BPE vocabulary. conda-forge's llama.cpp has no converter."""
    import gguf
    from safetensors.torch import load_file

    config, vocabulary = (json.loads((source / name).read_text()) for name in ("config.json", "tokenizer.json"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    special = {token["content"] for token in vocabulary["added_tokens"]}
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # the two order a head's rotated pairs differently
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        array = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name, own in _SHARING.items():
        subprocess.run([os.path.realpath(sys.executable), "-m", "venv", FOLDER / name], check=True)
        pip, needed = (
            [FOLDER / name / "bin/python", "-m", "pip"],
            [r for t in own for r in tools._bundled()[t].requirements],
        )
        subprocess.run([*pip, "install", "--quiet", "torch==2.13.0", *needed], check=True)
    # Their native parts are built for CUDA's torch. LLaMA-Factory imports torchaudio, and needs neither for text.
    subprocess.run([FOLDER / "llamafactory/bin/python", "-m", "pip", "uninstall", "-qy", "torchvision"], check=True)
    for library in FOLDER.glob("llamafactory/lib/*/site-packages/torchaudio/lib/*.so"):
        library.unlink()
    set_up_parser("vllm")
    set_up_parser("sglang")
    if shutil.which("micromamba") and not (FOLDER / "llama.cpp").exists():
        create = ["micromamba", "create", "-qy", "--always-copy", "-c", "conda-forge", "-p", FOLDER / "llama.cpp"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    snapshot_download(
        MODEL, local_dir=FOLDER / "smol", allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    shutil.rmtree(FOLDER / "smol/.cache")
    write_gguf(FOLDER / "smol", FOLDER / "smol.gguf")
    subprocess.run(["chmod", "-R", "a+rX", FOLDER], check=True)
