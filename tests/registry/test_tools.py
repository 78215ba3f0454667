"""Tools are set up on scratch by the real pip and uv, from indexes on disk that hold tiny packages."""

import hashlib
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.registry import clean
from computeai_hpc.registry.tools import caches, running, tools
from tests.registry.wheels import publish, publish_uv

ENGINES = """
scratch = "$SCRATCH"
[engines]
first = { requirements = ["first"] }
second = { requirements = ["second"] }
huge = { requirements = ["first"], size = "9000T" }
modern = { requirements = ["first==1"], glibc = "99.1" }
"""


class Refuser(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline())
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")


@pytest.fixture
def proxy():
    """It stands for a site's firewall, so that nothing leaves this machine."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuser) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def index(user, tmp_path, proxy):
    """As on PyPI, its PyTorch is built for CUDA 13 and does not say so in its version. pip's own file names it."""
    index = tmp_path / "index"
    publish_uv(index)
    for version in ("2.14.0", "2.16.0"):
        publish(index, "torch", version, cuda="13.0")
    for name in ("first", "second"):
        publish(index, name, "1", ["torch"])
    for build in ("cpu", "cu126", "rocm6.4"):
        publish(tmp_path / build, "torch", f"2.9.1+{build}")
    settings = f"""
        [global]
        index-url = {index.as_uri()}
        extra-index-url =
        find-links =
        retries = 0
        proxy = http://127.0.0.1:{proxy.server_address[1]}
    """
    user.environ["PIP_CONFIG_FILE"] = str(user.write("pip.conf", settings))
    return index


def site_of(user, settings=""):
    user.configure(settings + ENGINES)
    return Site(user.environ)


def mirror(index):
    return f'torch_index = "{index.parent.as_uri()}/{{build}}"\n'


def prepare(site, name="first", gpus=None):
    return tools.prepare(site, name, ProgressMeter(None), gpus)


def torch_of(place, what="__version__"):
    status, said = running.run([f"{place.programs}/python", "-B", "-c", f"import torch; print(torch.{what})"], {})
    assert status == 0, said
    return said.strip()


def test_tools_lie_on_scratch_and_share_one_pytorch(user, index):
    site = site_of(user, 'torch_build = "cu130"')
    places = [prepare(site, "first"), prepare(site, "second")]
    assert all(Path(place.programs).is_relative_to(user.scratch) for place in places)
    assert [torch_of(place) for place in places] == ["2.14.0", "2.14.0"]
    assert os.path.samefile(*(torch_of(place, "__file__") for place in places))
    assert sum(path.stat().st_size for path in user.home.rglob("*") if path.is_file()) < 10_000
    assert tools.find(site, "first") == places[0]


@pytest.mark.parametrize("build", ["rocm6.4", "cu126"])
def test_the_sites_build_is_installed_and_never_another(user, index, proxy, build):
    setting = f'torch_build = "{build}"\n'
    with pytest.raises(ComputeAIError, match=f"(?s)needs PyTorch's {build} build.*torch_index"):
        prepare(site_of(user, setting))
    assert any(b"pytorch" in line for line in proxy.asked)
    assert list(user.scratch.rglob("torch/version.py")) == []
    assert torch_of(prepare(site_of(user, setting + mirror(index)))) == f"2.9.1+{build}"


def test_with_no_gpus_any_build_does_where_that_for_the_cpu_is_out_of_reach(user, index):
    assert torch_of(prepare(site_of(user))) == "2.14.0"


def test_a_job_without_gpus_runs_where_the_build_for_the_sites_gpus_is_out_of_reach(user, index):
    assert torch_of(prepare(site_of(user, 'torch_build = "rocm6.4"'), gpus=0)) == "2.14.0"


def test_a_build_for_the_cpu_gives_way_once_there_are_gpus(user, index):
    site = site_of(user, mirror(index))
    assert torch_of(prepare(site, gpus=0)) == "2.9.1+cpu"
    assert tools.find(site, "first", 1).is_due
    assert torch_of(prepare(site, gpus=1)) == "2.9.1+cu126"


def test_pips_constraints_and_variables_count(user, index):
    publish(index.parent / "more", "torch", "2.12.0")
    user.environ["PIP_EXTRA_INDEX_URL"] = (index.parent / "more").as_uri()
    user.environ["PIP_CONSTRAINT"] = str(user.write("constraints.txt", "torch<2.13"))
    assert torch_of(prepare(site_of(user, 'torch_build = "cu130"'))) == "2.12.0"


def test_an_index_without_uv_still_serves(user, index):
    (index / "uv/index.html").write_text("")
    assert torch_of(prepare(site_of(user))) == "2.14.0"
    with pytest.raises(ComputeAIError, match="It takes uv"):
        prepare(site_of(user, 'torch_build = "rocm6.4"'))


def test_a_tool_that_has_lost_a_file_is_set_up_again_though_the_cache_has_lost_it_too(user, index):
    site = site_of(user, 'torch_build = "cu130"')
    place = prepare(site)
    damaged = Path(place.programs).parent.resolve()
    copies = list(user.scratch.rglob("torch/version.py"))
    assert len(copies) == 2
    for path in copies:
        path.unlink()
    assert tools.find(site, "first").is_due
    assert prepare(site) == place
    assert torch_of(place) == "2.14.0"
    os.utime(damaged, (0, 0))
    assert [part.path for part in clean.clean(site, dry_run=False).unused] == [str(damaged)]
    assert not tools.find(site, "first").is_due


def test_pytorch_is_still_shared_after_another_package_has_lost_a_file(user, index):
    site = site_of(user, 'torch_build = "cu130"')
    before = torch_of(prepare(site), "__file__")
    inode = os.stat(before).st_ino
    for path in list(user.scratch.rglob("first/version.py")):
        path.unlink()
    assert os.stat(torch_of(prepare(site), "__file__")).st_ino == inode


def test_a_package_that_is_gone_from_the_cache_is_downloaded_again(user, index):
    site = site_of(user, 'torch_build = "cu130"')
    prepare(site)
    (unpacked,) = user.scratch.rglob("archive-*/*/torch")
    shutil.rmtree(unpacked.parent)
    for link in filter(Path.is_symlink, list(user.scratch.rglob("wheels-*/**/*"))):
        link.unlink()
    assert torch_of(prepare(site, "second")) == "2.14.0"


def test_a_tool_that_does_not_fit_is_refused_before_its_download(user, index):
    with pytest.raises(InputError, match="huge does not fit in the free space"):
        prepare(site_of(user, 'torch_build = "cu130"'), "huge")
    assert list(user.scratch.rglob("torch/version.py")) == []


def test_free_inodes_are_counted(tmp_path):
    check = "import sys, pathlib, computeai_hpc.registry.sources.room as r\n"
    check += "r.check(pathlib.Path(sys.argv[1]), 'it', 1, 500)"
    script = 'mount -t tmpfs -o nr_inodes=100 none "$0" && "$1" -c "$2" "$0"'
    done = subprocess.run(["unshare", "-Urm", "sh", "-c", script, tmp_path, sys.executable, check], capture_output=True)
    assert b"It needs about 500 files" in done.stderr


def test_too_old_a_glibc_is_told_before_anything_is_written(user):
    with pytest.raises(InputError, match=r"(?s)need glibc 99\.1, and this system has 2\.\d+.*--image"):
        prepare(site_of(user), "modern")
    assert list(user.scratch.iterdir()) == []


def test_a_tool_in_the_durable_folder_is_used_where_its_build_suits(user, index):
    site = site_of(user, 'torch_build = "cu130"')
    key = hashlib.sha256(repr((["first"], "")).encode()).hexdigest()[:8]
    folder = site.create_workspace().durable / f"tools/first-{key}.0123abcd"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "first"], env=user.environ, check=True)
    folder.with_suffix("").symlink_to(folder.name)
    assert prepare(site, gpus=1).programs == f"{folder.with_suffix('')}/bin"
    assert tools.find(site_of(user, 'torch_build = "cu126"'), "first", 1).is_due
    # A tool that has been pinned since keeps its environment only if that has the same release.
    for pin, is_due in (("first==1", False), ("first==2", True)):
        user.configure(f'scratch = "$SCRATCH"\nengines.first.requirements = ["{pin}"]')
        assert tools.find(Site(user.environ), "first").is_due == is_due


def test_caches_go_to_scratch_unless_the_user_has_chosen_and_begin_anew_after_a_purge(user):
    user.environ["TRITON_CACHE_DIR"] = "/mine"
    site = site_of(user)
    caches.begin(site)
    before = caches.variables(site)
    assert "TRITON_CACHE_DIR" not in before
    assert before.pop("HF_TOKEN_PATH") == f"{user.home}/.cache/huggingface/token"
    assert all(Path(value).is_relative_to(user.scratch) for value in before.values())
    assert caches.renewed(site, before) == before
    for path in Path(before["HF_HOME"]).parent.iterdir():
        path.unlink()
    assert caches.renewed(site, before)["VLLM_CACHE_ROOT"] != before["VLLM_CACHE_ROOT"]
