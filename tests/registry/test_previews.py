import gzip
import os
import pickle

import h5py
import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch

from computeai_hpc.storage.file_formats import preview

ROWS = [["name", "city", "score"], ["Zoë", "Köln, am Rhein", "1.5"], ["José", "São Paulo", "2"]]


def shown(path, most=5):
    found = preview.preview_file(path, path.name, most)
    return [found.columns, *found.rows]


def spelt(delimiter=",", end="\n", rows=ROWS):
    return "".join(delimiter.join(f'"{c}"' if delimiter in c else c for c in row) + end for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        spelt().encode(),
        spelt(end="\r\n").encode("utf-8-sig"),
        spelt(end="\r").encode(),
        spelt(";", "\r\n").encode(),
        spelt("\t", "\r\n").encode("utf-16"),
        f"sep=;\r\n{spelt(';')}".encode(),
        f"Scores,,\n,,\n{spelt(end=',,' + chr(10))}\n,,,,\n".encode(),
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "a.CSV").write_bytes(content)
    assert shown(tmp_path / "a.CSV") == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_beginning_of_a_large_file_is_read(tmp_path, encoding):
    rows = [["姓名", "城市"], *[["张三", "北京"]] * 40_000]
    with (tmp_path / "a.csv").open("wb") as file:
        file.write(spelt(rows=rows).encode(encoding))
        file.truncate(2**40)
    assert shown(tmp_path / "a.csv", 2) == rows[:3]


def test_a_code_page_is_never_guessed(tmp_path):
    (tmp_path / "a.csv").write_bytes("name\nDvořák\n".encode("cp1250"))
    assert "not UTF-8 text. Try: --encoding" in preview.preview_file(tmp_path / "a.csv", "a.csv", 5).note
    assert preview.preview_file(tmp_path / "a.csv", "a.csv", 5, "cp1250").rows == [["Dvořák"]]


def test_json_and_parquet(tmp_path):
    expected = [["text", "tags"], ["é", '["a"]'], ["b", "[]"]]
    lines = ['{"text": "é", "tags": ["a"]}', '{"text": "b", "tags": []}']
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    (tmp_path / "a.json").write_text(f"[\n{','.join(lines)}\n]")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["é", "b", "c"], "tags": [["a"], [], []]}), tmp_path / "a.parquet"
    )
    for name in ("a.jsonl", "a.json", "a.jsonl.gz", "a.parquet"):
        assert shown(tmp_path / name, 2) == expected


def test_arrays(tmp_path):
    numpy.save(tmp_path / "x.npy", numpy.zeros((3, 4), "float16"))
    numpy.savez_compressed(tmp_path / "a.npz", x=numpy.zeros(2, "int8"), objects=numpy.array([{}]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/images", (10**9, 28), "uint8", chunks=(1, 28))
        file["train/loop"], file["outside"] = file["train"], h5py.ExternalLink("other.h5", "/")
    assert shown(tmp_path / "x.npy")[1:] == [["x", "float16", "[3, 4]"]]
    assert shown(tmp_path / "a.npz")[1:] == [["x", "int8", "[2]"], ["objects", "object", "[1]"]]
    assert shown(tmp_path / "a.h5")[1:] == [
        ["outside", "link", ""],
        ["train/", "group", ""],
        ["train/images", "uint8", "[1000000000, 28]"],
    ]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_pytorch_files_are_never_unpickled(tmp_path, options):
    net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3).half())
    expected = [[name, str(t.dtype)[6:], str(list(t.shape))] for name, t in net.state_dict().items()]
    state = {
        "model": net.state_dict(),
        "trap": Trap(str(tmp_path / "sprung")),
        "more": [torch.zeros(2, dtype=torch.uint16)],
    }
    torch.save(state, tmp_path / "a.pt", **options)
    assert shown(tmp_path / "a.pt")[1:] == [
        *([f"model.{name}", *rest] for name, *rest in expected),
        ["more.0", "uint16", "[2]"],
    ]
    torch.save(net, tmp_path / "whole.pth", **options)
    assert shown(tmp_path / "whole.pth")[1:] == expected
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(state["trap"]))
    assert shown(tmp_path / "plain.pt")[1:] == [] and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("suffix", ["parquet", "tfrecord", "h5", "npy", "npz", "safetensors", "gguf", "pt"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 not what it says" * 9])
def test_a_broken_file_is_a_note(tmp_path, suffix, content):
    (path := tmp_path / f"a.{suffix}").write_bytes(content)
    assert preview.preview_file(path, "a", 5).note.startswith("cannot be read")


def test_show_counts_classes_and_keeps_text_as_text(user):
    for name in ("train/cat/1.jpg", "train/cat/2.JPEG", "train/dog/1.png", "train/dog/._1.png", "train/dog/notes.txt"):
        user.write(f"pets/{name}")
    user.write("pets/labels.csv", "id,note\n1,\x1b]0;title\x07\n")
    user("data", "add", "pets")
    text = user("data", "show", "pets").stdout
    assert "2 classes of 3 images in train\n  cat  2\n  dog  1" in text and r"1   \x1b]0;title\x07" in text


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("a.csv", f"id,text\n1,{'x' * 200_000}\n", ["1", "x" * 200]),
        ("a.csv", "text\none; two\nthree\n", ["one; two"]),
        ("a.tsv", 'text\tlabel\n"Well, he said\t1\nno\t0\n', ['"Well, he said', "1"]),
        ("a.json", '{\n "images": [\n' + "  1,\n" * 100_000 + "1]}", ["{"]),
        ("a.csv", "a\né\n", ["é"]),
    ],
    ids=["long field", "one column", "loose quote", "one large object", "one accent"],
)
def test_awkward_tables(user, name, text, first):
    assert preview.preview_file(user.write(name, text.encode()), name, 5).rows[0] == first
