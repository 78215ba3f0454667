"""`infer` on a folder of pictures, beside a hand-written DataLoader loop. Prints docs/benchmarks.md's table."""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy
from PIL import Image

from tests.support import CHECKOUT, User

PYTHON = CHECKOUT / ".venv-heavy/bin/python"
# ResNet-18 takes most of the time on a CPU. With the small model decoding does, as it would beside a GPU.
MODELS = {"resnet18": 768, "test_resnet": 1280}
# `infer` sets these itself. The loop gets them too, so that only the paths of the data differ.
TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), "OMP_WAIT_POLICY": "PASSIVE"}
SAVE = """
    import json, sys, timm, safetensors.torch
    from pathlib import Path

    for name in sys.argv[1:]:
        model = timm.create_model(name)
        preprocessing = timm.models.get_pretrained_cfg("resnet18").to_dict()
        config = {"architecture": name, "num_classes": 1000, "pretrained_cfg": preprocessing}
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(model.state_dict(), f"{name}/model.safetensors")
"""
BY_HAND = """
    import json, os, sys, time
    import timm, torch
    from timm.data import ImageNetInfo
    from torchvision.datasets import ImageFolder

    model = timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    describe = ImageNetInfo().index_to_description
    pictures = ImageFolder(sys.argv[2], transform)
    paths = (os.path.relpath(path, sys.argv[2]) for path, _ in pictures.samples)
    loader = torch.utils.data.DataLoader(pictures, batch_size=32, num_workers=len(os.sched_getaffinity(0)))
    began = time.monotonic()
    with torch.inference_mode(), open("by-hand.jsonl", "w") as file:
        for pixels, _ in loader:
            best = model(pixels).softmax(dim=1).topk(5)
            for scores, indexes in zip(best.values.tolist(), best.indices.tolist()):
                row = {"id": next(paths), "labels": list(map(describe, indexes)), "scores": scores}
                print(json.dumps(row), file=file)
    print(f"Answered {len(pictures)} rows in {time.monotonic() - began:.2f} s.")
"""


def write_pictures(folder, count):
    """They have the size of ImageNet's, and as JPEG about as many bytes."""
    random = numpy.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(count):
        coarse = Image.fromarray(random.integers(256, size=(75, 100, 3), dtype="uint8"))
        coarse.resize((500, 375), Image.Resampling.BILINEAR).save(folder / f"{number:05}.jpg", quality=90)


def split_time(run):
    """Return the seconds of the loop over the pictures, and all others."""
    began = time.monotonic()
    printed = run()
    whole = time.monotonic() - began
    loop = float(re.search(r"Answered [\d,]+ rows in ([\d.]+) s", printed)[1])
    return loop, whole - loop


def check_same_answers(user, name):
    results = Path(user.json("data", "list", name)[0]["path"], "results.jsonl")
    pairs = zip(
        results.read_text().splitlines(), (user.project / "by-hand.jsonl").read_text().splitlines(), strict=True
    )
    for ours, theirs in (map(json.loads, pair) for pair in pairs):
        assert ours["id"] == theirs["id"]
        assert numpy.allclose(ours["scores"], theirs["scores"], rtol=1e-3)


def compare(user, model, count, rounds):
    folder = user.project / f"photos-{model}"
    write_pictures(folder / "all", count)
    user("data", "add", folder)
    user("models", "add", model)
    by_hand = []
    ours = []
    for number in range(rounds):
        name = f"{model}-{number}"
        command = ("infer", model, "--data", folder.name, "--name", name, "--python", PYTHON, "--follow")
        by_hand.append(split_time(lambda: user.shell(PYTHON, "by_hand.py", model, folder, env=TUNING).stdout))
        ours.append(split_time(lambda command=command: user(*command).stdout))
        check_same_answers(user, name)
    rates = [count / statistics.median(loop for loop, _ in runs) for runs in (by_hand, ours)]
    starts = [statistics.median(other for _, other in runs) for runs in (by_hand, ours)]
    ratio = rates[1] / rates[0]
    figures = f"{rates[0]:.0f} | {rates[1]:.0f} | {ratio:.2f} | {starts[0]:.1f} | {starts[1]:.1f}"
    print(f"| {model}, {count:,} pictures | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as root:
        user = User(Path(root))
        user.write("save.py", SAVE)
        user.write("by_hand.py", BY_HAND)
        user.shell(PYTHON, "save.py", *MODELS)
        print(f"On {len(os.sched_getaffinity(0))} CPUs:\n")
        print("| Work | DataLoader, a second | `infer`, a second | Ratio | Start-up: DataLoader | `infer` |")
        print("|---|---|---|---|---|---|")
        for model, count in MODELS.items():
            compare(user, model, count, rounds)


if __name__ == "__main__":
    main()
