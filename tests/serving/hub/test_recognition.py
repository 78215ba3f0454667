"""A model is known by its configuration, and one that cannot be served by its library says why."""

import json
import sys

import numpy
import pytest
import safetensors.numpy

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.registry import model_python, readiness
from computeai_hpc.registry.sources import hub_choice
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.versions.records import ModelUsage

TOKENIZER = {"tokenizer.json": {}}
PICTURES = {"preprocessor_config.json": {"size": 224}}
SOUNDS = {"preprocessor_config.json": {"sampling_rate": 16000}}
STEPS = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    {"type": "sentence_transformers.models.Normalize", "path": "2_Normalize"},
]
SENTENCES = TOKENIZER | {"modules.json": STEPS, "1_Pooling/config.json": {}}
TIMM = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {}}
SEVEN = {"id2label": dict.fromkeys("0123456", "a")}


def of(architecture, **config):
    return {"architectures": [architecture], **config}


def look(folder, config, files, **usage):
    safetensors.numpy.save_file({"w": numpy.zeros(1)}, folder / "model.safetensors")
    for name, content in {"config.json": config, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return readiness.interface(folder, ModelUsage(**usage), "net", strict=True)


@pytest.mark.parametrize(
    ("config", "files", "task", "output"),
    [
        (TIMM, {}, "image classification, by timm", "labels:string:-1,5"),
        (TIMM | {"num_classes": 0}, {}, "image embedding, by timm", "embedding:float32:-1,-1"),
        (of("ViTForImageClassification", **SEVEN), PICTURES, "image classification", "labels:string:-1,5"),
        (of("BertForSequenceClassification", eps=float("inf")), TOKENIZER, "text classif", "labels:string:-1,2"),
        (
            of("BertForSequenceClassification", problem_type="multi_label_classification", **SEVEN),
            TOKENIZER,
            "text classification",
            "labels:string:-1,7",
        ),
        (of("HubertForSequenceClassification"), SOUNDS | TOKENIZER, "audio classification", "labels:string:-1,2"),
        (of("Wav2Vec2ForCTC"), SOUNDS | TOKENIZER, "speech recognition", "transcript:string:-1"),
        (of("Dinov2Model", num_channels=3), PICTURES, "image embedding", "embedding:float32:-1,-1"),
        (of("BertModel", vocab_size=9), TOKENIZER, "text embedding", "embedding:float32:-1,-1"),
        (of("Qwen3ForCausalLM"), SENTENCES, "text embedding", "embedding:float32:-1,-1"),
    ],
)
def test_a_model_is_ready_by_its_configuration(tmp_path, config, files, task, output):
    found = look(tmp_path, config, files)
    assert found.ready
    assert found.task.startswith(task)
    assert str(found.outputs[0]) == output


@pytest.mark.parametrize(
    ("config", "files", "reason"),
    [
        (of("BertForTokenClassification"), TOKENIZER, "it is a BertForTokenClassification. Built in are"),
        (of("CLIPModel", vision_config={"a": 1}), TOKENIZER | PICTURES, "it is a CLIPModel"),
        (of("BertForSequenceClassification"), {}, "tokenizer.save_pretrained"),
        (of("ViTForImageClassification"), {}, "no preprocessor_config.json"),
        (of("BertModel", auto_map={"AutoModel": "own.Net"}), SENTENCES, "code of its own"),
        (of("BertModel"), SENTENCES | {"modules.json": [{"type": "own.Step"}]}, "code of its own, own.Step"),
        (of("BertModel"), TOKENIZER | {"modules.json": STEPS}, "lacks the folder 1_Pooling"),
        (of("BertModel"), SENTENCES | {"modules.json": [STEPS[0] | {"path": "../a"}]}, "outside its folder"),
        ({"architectures": 3}, {}, "config.json cannot be read"),
    ],
)
def test_another_model_says_why_it_needs_a_loader(tmp_path, config, files, reason):
    found = look(tmp_path, config, files)
    assert not found.ready
    assert reason in found.lacks[0]
    assert "--loader" in found.lacks[1]


def test_a_language_model_is_left_to_the_engines(tmp_path):
    found = look(tmp_path, of("GPT2LMHeadModel", vocab_size=9, auto_map={"a": "b"}), TOKENIZER)
    assert (found.ready, found.inputs, found.task) == (True, [], "")


def test_a_loader_and_tensors_win(tmp_path):
    tensors = {"inputs": parse_tensors(["x:float32:-1,3"], ""), "outputs": parse_tensors(["y:float32:-1,9"], "")}
    own = look(tmp_path, TIMM, {}, loader="net:load", **tensors)
    assert (own.ready, own.task, own.inputs, own.outputs) == (True, "", *tensors.values())
    assert "not among its own, which are image:bytes:-1" in look(tmp_path, TIMM, {}, **tensors).lacks[0]
    ten = parse_tensors(["labels:string:-1,10", "scores:float32:-1,10"], "")
    assert look(tmp_path, TIMM, {}, outputs=ten).outputs == ten


def test_a_download_has_one_copy_of_each_steps_weights():
    kept = ["config.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "sentencepiece.bpe.model"]
    surplus = ["onnx/model.onnx", "openvino/openvino_model.bin", "tf_model.h5"]
    pickled = dict.fromkeys([*kept, "pytorch_model.bin", *surplus], 1)
    assert hub_choice.needed(pickled) == [*kept, "pytorch_model.bin"]
    assert hub_choice.needed(pickled | {"model.safetensors": 1}) == [*kept, "model.safetensors"]


def test_a_python_is_set_up_only_if_none_can_load_the_model_and_none_was_named(user, tmp_path):
    site = Site(user.environ)
    look(tmp_path, TIMM, {})
    needs = model_python.list_needs(tmp_path, "huggingface", None)
    ours = model_python.choose(site, "net", needs, [sys.executable], is_named=False)
    assert model_python.is_ours(site, ours)
    with pytest.raises(InputError, match=r"net needs torch, timm>=1\.0\.16"):
        model_python.choose(site, "net", needs, [sys.executable], is_named=True)
    assert model_python.find_able(site, ["/no/python", sys.executable], ["numpy:numpy:1.9"]) == sys.executable
    assert model_python.find_able(site, [sys.executable], ["numpy:numpy:99"]) is None
