"""The example loaders of the manual, typed as they are printed, give their models' own answers."""

import json

import numpy
import pytest
import torch
from PIL import Image

from tests.guides import enter, printed
from tests.serving.support import X
from tests.support import CHECKOUT

HEAVY_PYTHON = CHECKOUT / ".venv-heavy/bin/python"


def follow(owner, number, module, options=""):
    """Type one example, and return what its `predict` gives."""
    numpy.save(owner.project / "rows.npy", X)
    owner.write(module, printed("loaders", "python")[number])
    add, serve, predict = printed("loaders")[number].replace("\\\n", "").splitlines()
    return json.loads(enter(owner, add, f"{serve} {options}", f"{predict} --json"))


def make_net(width):
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.ReLU(), torch.nn.Linear(width, 3))


def run(net):
    return net(torch.from_numpy(X)).detach().numpy()


def test_a_module_and_its_next_version(owner):
    first, second = make_net(8), make_net(8)
    torch.save({"model": first.state_dict(), "epoch": 3}, owner.project / "best.pt")
    numpy.testing.assert_allclose(follow(owner, 0, "net.py")["logits"], run(first), atol=1e-5)
    (owner.project / "net.py").unlink()
    torch.save(second.state_dict(), owner.project / "next.pt")
    owner("models", "add", "next.pt", "--name", "net")
    assert "tensors of net@1" in owner("serve", "net", "--name", "next", "--wait").stderr
    numpy.testing.assert_allclose(owner.json("predict", "next", "-i", "rows.npy")["logits"], run(second), atol=1e-5)


@pytest.mark.heavy
def test_a_checkpoint_with_its_settings(owner):
    net = make_net(5)
    torch.save({"model": net.state_dict(), "config": {"width": 5}}, owner.project / "ckpt.pt")
    expected = run(torch.nn.Sequential(net, torch.nn.Softmax(dim=1)))
    numpy.testing.assert_allclose(follow(owner, 1, "wide.py")["scores"], expected, atol=1e-5)


@pytest.mark.heavy
def test_pictures(owner):
    torch.save({"weight": torch.eye(3).repeat(1, 64), "bias": torch.zeros(3)}, owner.project / "colours.pt")
    Image.new("RGB", (20, 30), (10, 200, 30)).save(owner.project / "leaf.png")
    assert numpy.ravel(follow(owner, 2, "colours.py")["label"]).tolist() == ["green"]
    owner.write("broken.png", b"\x89PNG and no more")
    refusal = owner("predict", "colours", "-i", "broken.png", status=2).stderr
    assert "400" in refusal and "that is not a picture" in refusal


@pytest.mark.heavy
def test_text(owner):
    train = """
import joblib
from sklearn import feature_extraction, naive_bayes, pipeline
steps = pipeline.make_pipeline(feature_extraction.text.CountVectorizer(), naive_bayes.MultinomialNB())
joblib.dump(steps.fit(["a great film", "a dull film"], ["good", "bad"]), "model.joblib")
"""
    owner.shell(HEAVY_PYTHON, "-c", train)
    owner.write("reviews.txt", "so dull\ngreat fun\n")
    assert numpy.ravel(follow(owner, 3, "reviews.py", f"--python {HEAVY_PYTHON}")["label"]).tolist() == ["bad", "good"]


@pytest.mark.heavy
def test_keras_weights(owner):
    owner.write("dense.py", printed("loaders", "python")[4])
    save = f"import dense, numpy; m = dense.build(); m.save_weights('dense.weights.h5'); x = numpy.array({X.tolist()})"
    expected = json.loads(owner.shell(HEAVY_PYTHON, "-c", f"{save}; print(m.predict_on_batch(x).tolist())").stdout)
    numpy.testing.assert_allclose(follow(owner, 4, "dense.py", f"--python {HEAVY_PYTHON}")["y"], expected, atol=1e-5)


def test_every_example_is_tested():
    assert len(printed("loaders", "python")) == len(printed("loaders")) == 5
