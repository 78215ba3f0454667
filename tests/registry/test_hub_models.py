"""A hub's model lies on scratch, comes without its surplus, and is fetched again after a purge."""

import json
import shlex
import shutil
from pathlib import Path

import gguf
import numpy
import pytest

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.registry import resolve_model
from computeai_hpc.registry.sources import hub_choice
from computeai_hpc.storage.versions.records import Lineage
from tests.registry.conftest import purge, tree
from tests.registry.hub import language_model, serving

MODEL = language_model()
HUBS = ["hf", "modelscope"]


@pytest.fixture
def hub(user):
    user.configure('scratch = "$SCRATCH"')
    with serving(user, MODEL) as server:
        yield server


def add(user, *argv):
    return json.loads(user("models", "add", "--json", *argv).stdout)


def found(user, source):
    site = Site(user.environ)
    version = resolve_model.resolve(site, source, None, False, None)
    return str(version), tree(StoreResolver(site, "models").own.root(version))


def gguf_file(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", numpy.zeros(4, "float32"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize("scheme", HUBS)
def test_it_lies_on_scratch_with_one_copy_of_its_weights(user, hub, scheme):
    hub.revisions = [MODEL | {"pytorch_model.bin": b"the same again", "net-Q8_0.gguf": b"and again"}]
    path = Path(add(user, f"{scheme}://org/net")["path"])
    assert path.is_relative_to(user.scratch)
    assert tree(path) == MODEL
    assert list(user.home.rglob("*.safetensors")) == []
    assert {part["name"]: part["inodes"] for part in user.json("clean", "--dry-run")["parts"]}["models"] > 2
    user("models", "rm", "net", "--yes")
    assert not path.exists()


@pytest.mark.parametrize("scheme", HUBS)
def test_a_gguf_repository_brings_one_quantisation(user, hub, scheme, tmp_path):
    shards = [f"net-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
    others = ["mmproj-Q4_K_M.gguf", "net-Q2_K.gguf", "net-f16.gguf"]
    hub.revisions = [dict.fromkeys(shards + others, gguf_file(tmp_path / "tiny.gguf"))]
    assert Path(add(user, f"{scheme}://org/net")["path"]).name == shards[0]
    assert sorted(hub.sent) == shards
    assert Path(add(user, f"{scheme}://org/net", "--only", "*f16*")["path"]).name == "net-f16.gguf"


def test_of_unusual_quantisations_the_smallest_is_taken():
    sizes = {"a-f16.gguf": 9, "a-IQ3.gguf": 3, "mmproj.gguf": 1, "README.md": 1}
    assert hub_choice.needed(sizes) == ["a-IQ3.gguf", "README.md"]


@pytest.mark.parametrize("scheme", HUBS)
def test_one_that_does_not_fit_is_refused_before_its_download(user, hub, scheme):
    hub.claimed_size = shutil.disk_usage(user.scratch).total
    assert "does not fit in the free space" in user("models", "add", f"{scheme}://org/net", status=2).stderr
    assert hub.sent == []


def test_only_what_was_purged_is_fetched_again_and_at_the_same_revision(user, hub):
    path = Path(add(user, "hf://org/net")["path"])
    hub.revisions.append(language_model(seed=1))
    hub.sent.clear()
    purge(path / "model.safetensors")
    assert not user.json("models", "list")[0]["whole"]
    assert found(user, "hf://org/net") == ("net@1", MODEL)
    assert hub.sent == ["model.safetensors"]
    assert user.json("models", "list")[0]["whole"]


@pytest.mark.parametrize("scheme", HUBS)
def test_it_comes_back_when_all_of_scratch_is_gone(user, hub, scheme):
    add(user, f"{scheme}://org/net")
    files.delete_tree(user.scratch / "computeai")
    assert "purge" in user("models", "show", "net").stderr
    assert found(user, "net") == ("net@1", MODEL)


def test_a_lost_list_of_files_costs_no_download(user, hub):
    purge(Path(add(user, "hf://org/net")["path"]).parent / "manifest.jsonl")
    hub.sent.clear()
    found(user, "net")
    assert user.json("models", "list")[0]["whole"]
    assert hub.sent == []


def test_other_weights_never_take_the_place_of_purged_ones(user, hub):
    weights = Path(add(user, "modelscope://org/net")["path"], "model.safetensors")
    hub.revisions.append(language_model(seed=1))
    purge(weights)
    with pytest.raises(InputError, match="no longer has the same file"):
        found(user, "net")
    assert not weights.exists()


def test_the_base_of_an_adapter_is_fetched_again(user, hub):
    base = Path(add(user, "hf://org/net")["path"])
    user.write("tuned/adapter_config.json", '{"task_type": "CAUSAL_LM"}')
    user.write("tuned/adapter_model.safetensors", MODEL["model.safetensors"])
    assert Path(add(user, "tuned")["path"]).is_relative_to(user.home)
    site = Site(user.environ)
    store = StoreResolver(site, "models").own
    adapter = store.amend(store.find("tuned"), lineage=Lineage(job="j", attempt="j/0/1", command=[], base="net@1"))
    purge(base / "config.json")
    with pytest.raises(InputError, match="net@1 is not whole"):
        resolve_model.under_adapter(site, adapter)
    found(user, "tuned")
    assert tree(base) == MODEL


def test_the_command_that_a_refusal_names_restores_the_same_version(user, hub):
    path = Path(add(user, "hf://org/net")["path"])
    purge(path / "model.safetensors")
    assert "net@1 is not whole" in user("run", "--model", "net", "train.py", status=2).stderr
    refusal = user("serve", "--dry-run", "net", status=2).stderr
    user(*shlex.split(refusal.partition("Try: computeai ")[2]))
    assert [item["version"] for item in user.json("models", "list", "net")] == [1]
    assert tree(path) == MODEL


def test_one_in_the_durable_folder_is_still_used(user, hub):
    for name, content in MODEL.items():
        user.write(f"net/{name}", content)
    add(user, "net")
    store = StoreResolver(Site(user.environ), "models").own
    store.amend(store.find("net"), source="hf://org/net@c0ffee")
    assert found(user, "hf://org/net") == ("net@1", MODEL)
    assert hub.sent == []
