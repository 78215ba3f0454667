"""Point the caches of the tools and their compilers at scratch. Left alone, they grow in the home."""

from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.cluster.site.settings import home
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files

_FOLDERS = {
    "CUDA_CACHE_PATH": "cuda",
    "CUTE_DSL_CACHE_DIR": "cute",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "HF_HOME": "huggingface",
    "HUMMING_CACHE_DIR": "humming",
    "LLAMA_CACHE": "llama.cpp",
    "MODELSCOPE_CACHE": "modelscope",
    "QUACK_CACHE_DIR": "quack",
    "SGLANG_CACHE_DIR": "sglang",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TORCH_HOME": "torch",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TVM_FFI_CACHE_DIR": "tvm",
    "VLLM_ASSETS_CACHE": "vllm-assets",
    "VLLM_CACHE_ROOT": "vllm",
}
_MARK = "begun"


def _locate_caches(site: Site) -> Path:
    return site.workspace.root / "tools" / "caches"


def _find_current_folder(site: Site) -> Path:
    """Return the folder for caches now.

    A compiler trusts a cache that has lost files, so a new folder is begun once a purge has reached the last one.
    The mark is the oldest file of a cache, and is never read. A purge by age therefore takes it first.
    """
    last = max((int(name) for name in files.names_in(_locate_caches(site)) if name.isdecimal()), default=0)
    is_untouched = (_locate_caches(site) / str(last) / _MARK).exists()
    return _locate_caches(site) / str(last if is_untouched else last + 1)


def begin(site: Site) -> None:
    """Make the folder that `variables` names."""
    folder = _find_current_folder(site)
    if not (folder / _MARK).exists():
        site.create_workspace()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()


def variables(site: Site) -> dict[str, str]:
    """Return a value for each variable that the user has not set. Nothing is written."""
    environ = {**site.environ, **(site.settings.defaults.env or {})}
    folder = _find_current_folder(site)
    found = {name: str(folder / inner) for name, inner in _FOLDERS.items() if not environ.get(name)}
    if "HF_HOME" in found and not environ.get("HF_TOKEN_PATH"):
        # The user's login to the hub stays where the hub's client put it.
        usual = Path(environ.get("XDG_CACHE_HOME") or home(environ) / ".cache")
        found["HF_TOKEN_PATH"] = str(usual / "huggingface" / "token")
    return found


def renewed(site: Site, earlier: Mapping[str, str]) -> dict[str, str]:
    """Return `earlier`, with those of its values that `variables` gave pointed at the current folder."""
    folder = _find_current_folder(site)
    ours = (name for name in _FOLDERS if Path(earlier.get(name, "")).is_relative_to(_locate_caches(site)))
    return {**earlier, **{name: str(folder / _FOLDERS[name]) for name in ours}}
