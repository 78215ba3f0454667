"""Pictures and text through a real Triton, from each kind of caller. Small loaders stand for the models."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy
import openai
import pytest
import tritonclient.grpc

from computeai_hpc.client.connect import examples
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.triton import samples
from computeai_hpc.serving.gateway.triton.schema import Schema
from tests.api.conftest import cluster  # noqa: F401
from tests.serving.hub.test_decoding import Image, saved
from tests.serving.support import call, new_key, printed_curl, serve, show, stock

LOADERS = """
import numpy
from computeai_decoding import decode_rows, read_picture, read_text

def colours(path):
    def finish(pictures):
        means = numpy.array([numpy.asarray(picture).mean((0, 1)) / 255 for picture in pictures])
        order = numpy.argsort(-means, axis=1)
        return {"labels": numpy.array(["red", "green", "blue"])[order], "scores": -numpy.sort(-means, axis=1)}
    return lambda image: finish(decode_rows({"image": image}, "image", read_picture))

def letters(path):
    def finish(texts):
        counts = numpy.array([[text.count(letter) for letter in "abc"] + [12] for text in texts], float)
        tokens = numpy.array([len(text.split()) for text in texts])
        return {"embedding": counts / numpy.linalg.norm(counts, axis=1, keepdims=True), "tokens": tokens}
    return lambda text: finish(decode_rows({"text": text}, "text", read_text))
"""


def serve_loader(owner, function, name, given, *outputs):
    owner.write("loaders.py", LOADERS)
    tensors = [f"--input-tensor={given}", *(f"--output-tensor={output}" for output in outputs)]
    return serve(owner, owner.write("net.dat", "weights"), f"--loader=loaders:{function}", *tensors, name=name)


def picture(colour):
    return saved(Image.new("RGB", (8, 8), colour))


def as_request(data):
    return {
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1, 1], "data": [base64.b64encode(data).decode()]}]
    }


def test_pictures(owner, cluster):  # noqa: F811
    serve_loader(owner, "colours", "vision", "image:bytes:-1", "labels:string:-1,3", "scores:float32:-1,3")
    status = show(owner)
    assert status["max_batch_size"] == 32
    assert printed_curl(owner)["outputs"][0]["shape"] == [1, 3]

    files = {"a.png": picture("red"), "b.jpg": b"<html>", "more/c.PNG": picture("blue"), "notes.md": b"", ".d.png": b""}
    for name, data in files.items():
        owner.write(f"photos/{name}", data)
    done = owner("predict", "vision", "-i", "photos", status=2)
    assert done.stdout.splitlines()[:2] == ["photos/a.png", "   1.0000  red"]
    assert "photos/more/c.PNG\n   1.0000  blue" in done.stdout
    assert "refused 1 of 3 inputs" in done.stderr
    assert "photos/b.jpg: it is not a picture" in done.stderr
    assert "left out for its suffix: photos/notes.md" in done.stderr
    found = json.loads(owner("predict", "vision", "--json", "-i", "photos/b.jpg", "photos/a.png", status=2).stdout)
    assert (found["sources"], found["labels"][0][0]) == (["photos/a.png"], "red")
    assert found["refused"][0]["source"] == "photos/b.jpg"

    key = new_key(owner)
    bodies = [as_request(data) for data in (picture("red"), b"no picture at all", picture("lime")) * 12]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda body: call(status["url"], key, body), bodies))
    assert [code for code, _, _ in replies] == [200, 400, 200] * 12
    assert [reply["outputs"][0]["data"][0] for code, reply, _ in replies if code == 200] == ["red", "green"] * 12
    tensor = tritonclient.grpc.InferInput("image", [1, 1], "BYTES")
    tensor.set_data_from_numpy(numpy.array([[picture("blue")]], object))
    result = stock(status["url"], "grpc").infer("vision", [tensor], headers={"authorization": f"Bearer {key}"})
    assert result.as_numpy("labels")[0, 0] == b"blue"
    code, reply, _ = call(status["url"], key, {"model": "vision", "input": "a"}, "/v1/embeddings")
    assert (code, reply["error"]["type"]) == (404, "not_found_error")

    vision = cluster.deployment("vision")
    mixed = [picture("lime"), owner.project / "photos/a.png", str(owner.project / "photos/more")]
    assert vision.predict(mixed)["labels"][:, 0].tolist() == ["green", "red", "blue"]
    with pytest.raises(InputError, match="refused 1 of 1") as refused:
        vision.predict(samples.make_sound(0))
    assert refused.value.detail.startswith("row 1: it is not a picture")
    with pytest.raises(InputError, match="does not fit"):
        vision.predict(numpy.zeros(16000))
    with pytest.raises(InputError, match="no text"):
        vision.predict(text="a cat")


def test_embeddings_with_the_stock_client(owner, cluster):  # noqa: F811
    serve_loader(owner, "letters", "vectors", "text:string:-1", "embedding:float32:-1,-1", "tokens:int32:-1")
    url = show(owner, "vectors")["url"]

    def connect(key):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)

    client = connect(new_key(owner, name="vectors"))
    assert [model.id for model in client.models.list()] == ["vectors"]
    texts = ["aaa bbbb", *("c" * count for count in range(1, 70))]
    made = client.embeddings.create(model="vectors", input=texts)
    assert [one.index for one in made.data] == list(range(70))
    assert (made.usage.prompt_tokens, made.usage.total_tokens) == (71, 71)
    numpy.testing.assert_allclose(made.data[0].embedding, numpy.array([3, 4, 0, 12]) / 13, rtol=1e-6)
    numpy.testing.assert_allclose(made.data[35].embedding, numpy.array([0, 0, 35, 12]) / 37, rtol=1e-6)
    short = client.embeddings.create(model="vectors", input=texts[0], dimensions=2, encoding_format="float")
    numpy.testing.assert_allclose(short.data[0].embedding, [0.6, 0.8], rtol=1e-6)

    refusals = {
        "dimensions from 1 to 4": {"input": "a", "dimensions": 5},
        "tokens differ by model": {"input": [[1, 2]]},
        "1 to 2048 texts": {"input": []},
        "empty input at index 1": {"input": ["a", ""]},
        "text 2 of 2: it has 300,000 bytes": {"input": ["a", "a" * 300_000]},
    }
    for reason, asked in refusals.items():
        with pytest.raises(openai.BadRequestError) as refused:
            client.embeddings.create(model="vectors", **asked)
        assert reason in refused.value.body["message"]
    with pytest.raises(openai.NotFoundError, match="expected the model"):
        client.embeddings.create(model="another", input="a")
    slow = connect(new_key(owner, "--rate", "1/h", name="vectors"))
    slow.embeddings.create(model="vectors", input=texts)
    with pytest.raises(openai.RateLimitError) as refused:
        slow.embeddings.create(model="vectors", input="a")
    assert refused.value.type == "rate_limit_error"
    with pytest.raises(openai.AuthenticationError) as refused:
        connect("wrong").embeddings.create(model="vectors", input="a")
    assert refused.value.type == "authentication_error"

    owner.write("lines.txt", "a\nb\n")
    owner("predict", "vectors", "-i", "lines.txt", "--text", texts[0], "-o", "out.npy")
    numpy.testing.assert_allclose(numpy.load(owner.project / "out.npy")[2], made.data[0].embedding)
    assert owner("predict", "vectors", "--text", texts[0]).stdout.startswith("aaa bbbb\n  4 values: 0.2308 0.3077")
    lines = owner.write("texts.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    assert "is JSON lines" in owner("predict", "vectors", "-i", lines, status=2).stderr

    vectors = cluster.deployment("vectors")
    assert vectors.predict(text=numpy.array(["a b", "c"]))["tokens"].ravel().tolist() == [2, 1]
    with pytest.raises(InputError, match="text 2 of 2 is no text"):
        vectors.predict(text=["a", numpy.nan])


@pytest.mark.parametrize(
    ("inputs", "outputs", "is_hub_model"),
    [
        ("image", {"labels": ("STRING", [5]), "scores": ("FP32", [5])}, True),
        ("text text_pair", {"labels": ("STRING", [1]), "scores": ("FP32", [1])}, True),
        ("text", {"embedding": ("FP32", [-1]), "tokens": ("INT32", [1])}, True),
        ("audio", {"transcript": ("STRING", [1])}, True),
        ("text", {"labels": ("STRING", [1]), "scores": ("FP32", [2])}, False),
        ("text", {"scores": ("FP32", [1])}, False),
        ("text", {"embedding": ("FP32", [-1, 8])}, False),
        ("image text", {"labels": ("STRING", [5]), "scores": ("FP32", [5])}, False),
    ],
)
def test_names_alone_do_not_make_a_users_model_a_hubs(inputs, outputs, is_hub_model):
    config = {
        "max_batch_size": 8,
        "input": [{"name": name, "data_type": "TYPE_STRING", "dims": [1]} for name in inputs.split()],
        "output": [{"name": name, "data_type": f"TYPE_{kind}", "dims": dims} for name, (kind, dims) in outputs.items()],
    }
    assert examples.answers_as_hub_model(Schema(config)) is is_hub_model
