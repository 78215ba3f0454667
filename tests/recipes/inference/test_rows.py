"""Which files and columns are read, and what becomes of each row."""

import gzip
import io
import tracemalloc

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.recipes.inference import columns
from computeai_hpc.recipes.inference.shard import examples, sources
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.inference.records import ModelSettings, RowSource
from computeai_hpc.storage.versions import manifest

TEXT = "text:string:-1"
IMAGE = "image:bytes:-1"
NUMBERS = "x:float32:-1,2"


def open_rows(tmp_path, contents, *tensors, typed=(), typed_id=None, encoding=None, inner=""):
    for name, data in contents.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    entries = [manifest.ManifestEntry(name, 0, "0") for name in sorted(contents)]
    (tmp_path / "manifest").write_bytes(b"".join(map(manifest.encode_line, entries)))
    settings = ModelSettings(path="", format="", inputs=parse_tensors(tensors, ""), outputs=[])
    source = RowSource(root=f"{tmp_path}/files", manifest=f"{tmp_path}/manifest", encoding=encoding, inner=inner)
    source, _ = columns.choose_files(source, "d@1", settings, bool(typed))
    if source.tables:
        source, _ = columns.choose_columns(source, "d@1", settings, list(typed), typed_id)
    return examples.ExampleReader(source, settings), sources.count_rows(source, examples.is_numeric(settings))


def show(example):
    return example.id, example.problem or [
        array[0].tolist() if array.ndim > 1 else array[0] for array in example.given.values()
    ][-1]


def read(tmp_path, contents, *tensors, **options):
    reader, counts = open_rows(tmp_path, contents, *tensors, **options)
    rows = list(map(show, reader.read(counts, 0)))
    assert len(rows) == sum(counts)
    for start in range(len(rows) + 1):
        assert list(map(show, reader.read(counts, start))) == rows[start:]
    return rows


def parquet(**values):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(values), file, row_group_size=2)
    return file.getvalue()


def npy(values):
    file = io.BytesIO()
    numpy.save(file, numpy.array(values))
    return file.getvalue()


@pytest.mark.parametrize(
    "contents",
    [
        {"a.csv": 'id,text\n007,"one, two\nthree"\n1e3,é\n'},
        {"a.csv": '\ufeffID;Text;;\r\n007;"one, two\nthree";;\r\n;;;\r\n1e3;é;;\r\n'},
        {"a.csv": 'sep=;\r\nMy reviews\r\nid;text\r\n007;"one, two\nthree"\r\n1e3;é'.encode("utf-16")},
        {"a.tsv.gz": gzip.compress('\tid\tbody\n0\t007\t"one, two\nthree"\n1\t1e3\té\n'.encode())},
        {
            "a.csv": 'id,text\n007,"one, two\nthree"\n',
            "b/c.csv": "text,id\né,1e3\n",
            "d.csv": "id,text\n",
            ".x.csv": "?",
        },
        {"a.jsonl": '\ufeff{"id": "007", "text": "one, two\\nthree"}\r\n\r\n\ufeff{"text": "é", "id": "1e3"}'},
        {"a.json": '[\n{"id": "007", "text": "one, two\\nthree"},\n{"text": "é", "id": "1e3"}\n]', "README.txt": "?"},
        {"a.parquet": parquet(id=["007", "1e3"], text=["one, two\nthree", "é"], other=[1, 2])},
    ],
)
def test_tables_as_people_save_them(tmp_path, contents):
    assert read(tmp_path, contents, TEXT) == [("007", b"one, two\nthree"), ("1e3", "é".encode())]


@pytest.mark.parametrize(
    "contents",
    [
        {"a.csv": "a,b\n1.5,2\n3,4\n"},
        {"a.csv": "1.5,2\n3,4\n"},
        {"a.csv": ",a,b\n0,1.5,2\n1,3,4\n"},
        {"a.csv": "a;b\n1,5;2\n3;4\n"},
        {"a.csv": "1.5,2,\n3,4,\n"},
        {"a.csv": "# x y\n1.500000e+00 2.000000e+00\n3.000000e+00 4.000000e+00\n"},
        {"a.csv": 'x,label\n"[1.5, 2]",cat\n"[3, 4]",dog\n'},
        {"a.jsonl": "[1.5, 2]\n[3, 4]\n"},
        {"a.json": "[[1.5, 2], [3, 4]]"},
        {"a.parquet": parquet(x=[[1.5, 2], [3, 4]], label=["cat", "dog"])},
        {"a.npy": npy([[1.5, 2], [3, 4]])},
    ],
)
def test_numbers(tmp_path, contents):
    (name,) = contents
    assert read(tmp_path, contents, NUMBERS) == [(f"{name}:1", [1.5, 2]), (f"{name}:2", [3, 4])]


def test_numbers_between_spaces_past_the_first_lines(tmp_path):
    reader, counts = open_rows(tmp_path, {"a.csv": "1.000000e+00 2.000000e+00\n" * 11_000}, NUMBERS)
    assert list(map(show, reader.read(counts, 10_999))) == [("a.csv:11000", [1, 2])]


def test_a_header_may_have_numbers_among_its_names(tmp_path):
    assert read(tmp_path, {"a.csv": "id,2019,2020\n7,1,2\n"}, NUMBERS) == [("7", [1, 2])]
    assert read(tmp_path, {"a.csv": "0,1,2,label\n5,6,7,1\n"}, NUMBERS, typed=["1,2"]) == [("a.csv:1", [6, 7])]


@pytest.mark.parametrize("first", ["1,,", "1,2,", "0,1,NA"])
def test_a_first_row_with_missing_numbers_is_a_bad_row(tmp_path, first):
    bad, *others = read(tmp_path, {"a.csv": f"{first}\n3,4,5\n6,7,8\n"}, "x:float32:-1,3")
    assert "not a number" in bad[1]
    assert others == [("a.csv:2", [3, 4, 5]), ("a.csv:3", [6, 7, 8])]


def test_nan_is_neither_a_text_nor_an_id(tmp_path):
    rows = read(tmp_path, {"a.jsonl": '{"id": 1, "text": NaN}\n{"id": NaN, "text": "a"}'}, TEXT)
    assert rows == [("1", 'input "text": it has no value'), ("a.jsonl:2", b"a")]


def test_one_column_is_read_if_its_header_is_known(tmp_path):
    assert read(tmp_path, {"a.csv": "review\na\n"}, TEXT, typed=["review"]) == [("a.csv:1", b"a")]
    assert read(tmp_path, {"a.csv": ",review\n0,a\n"}, TEXT) == [("a.csv:1", b"a")]


def test_a_bad_row_keeps_its_place(tmp_path):
    table = b'id,text\n1,"a"b\n2,x,y\n3\n4,caf\xe9\n,fine\n'
    rows = read(tmp_path, {"a.csv": table, "b.jsonl": '{"id": 6, "te\n{"id": 7, "text": "ok"}'}, TEXT, encoding="utf-8")
    assert [row_id for row_id, _ in rows] == ["a.csv:1", "2", "3", "4", "a.csv:5", "b.jsonl:1", "7"]
    reasons = ["quote", "more values", "no value", "not text", b"fine", "not valid JSON", b"ok"]
    assert all(reason in value for reason, (_, value) in zip(reasons, rows, strict=True))


def test_numbers_that_would_change_are_bad(tmp_path):
    rows = read(tmp_path, {"a.csv": 'a,b\n1,2\n1.5,2\n"1,234",2\n,2\n'}, "x:int64:-1,2")
    assert rows[0][1] == [1, 2]
    assert all(
        reason in value for reason, (_, value) in zip(["no int64", "thousands", "not a number"], rows[1:], strict=True)
    )


def test_pictures_as_files_bytes_and_paths(tmp_path):
    folder = {
        "b/2.JPG": "",
        "a/1.png": "",
        "a/.hidden.png": "",
        "list.csv": "file\nb/2.JPG\n../manifest\n",
        "n.wav": "",
    }
    files = tmp_path / "files"
    assert read(tmp_path, folder, IMAGE) == [("a/1.png", files / "a/1.png"), ("b/2.JPG", files / "b/2.JPG")]
    assert [row_id for row_id, _ in read(tmp_path, folder, IMAGE, inner="b")] == ["b/2.JPG"]
    listed = read(tmp_path, folder, IMAGE, typed=["file"], typed_id="file")
    assert listed == [
        ("b/2.JPG", files / "b/2.JPG"),
        ("../manifest", 'input "image": the dataset has no file "../manifest"'),
    ]
    pictures = [{"bytes": b"\xff\x00", "path": "1.jpg"}, None, {"bytes": b"\x00", "path": None}]
    rows = read(tmp_path, {"a.parquet": parquet(id=[1, 2, 3], image=pictures)}, IMAGE)
    assert rows == [("1", b"\xff\x00"), ("2", 'input "image": it has no value'), ("3", b"\x00")]


def test_columns_can_be_named(tmp_path):
    table = {"a.csv": "Key,a,b,title\n01,1,2,T\n"}
    assert read(tmp_path, table, NUMBERS, typed=["b,a"], typed_id="key") == [("01", [2, 1])]
    assert read(tmp_path, table, NUMBERS, TEXT, typed=["x=a,b", "text=Title"]) == [("a.csv:1", b"T")]


@pytest.mark.parametrize(
    ("contents", "tensor", "message"),
    [
        ({"a.csv": "title,body\na,b\n"}, TEXT, "not clear which column.*\n.*title, body"),
        ({"a.csv": "a,b,label\n1,2,0\n"}, NUMBERS, "not clear which column"),
        ({"a.csv": "text\na\n", "b.csv": "body\na\n"}, TEXT, 'b.csv has no column "text"'),
        ({"a.csv": "text,Text\na,b\n"}, TEXT, "two columns"),
        ({"a.jsonl": '{"text": "a", "Text": "b"}'}, TEXT, 'two columns called "text"'),
        ({"a.parquet": parquet(id=[1], ID=[2], text=["a"])}, TEXT, 'two columns called "id"'),
        ({"a.csv": "what a great film\nawful\n"}, TEXT, "may be a header or a row"),
        ({"a.json": '{"id":{"0":1,"1":2},"text":{"0":"a","1":"b"}}'}, TEXT, 'orient="records"'),
        ({"a.csv": b"text\ncaf\xe9\n"}, TEXT, "--encoding"),
        ({"a.csv": 'id,text\n1,"open\n2,b\n3,c\n'}, TEXT, "line 2: a quote is not closed"),
        ({"a.csv": "id,text\n"}, TEXT, "has no rows"),
        ({"a.csv.gz": gzip.compress(b"text\n" + b"a\n" * 1000)[:-12]}, TEXT, "cut short"),
        ({"a.json": '{\n"rows": [\n"a"\n]\n}'}, TEXT, "one JSON value"),
        ({"a.parquet": b"PAR1"}, TEXT, "cannot be read"),
        ({"a.jpg": ""}, "x:float32:-1,3,8,8", "--loader that decodes"),
    ],
)
def test_refusals(tmp_path, contents, tensor, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, contents, tensor)


def test_a_table_that_has_changed_is_refused(tmp_path):
    reader, counts = open_rows(tmp_path, {"a.csv": "text\na\n"}, TEXT)
    (tmp_path / "files/a.csv").write_text("text\nnew\na\n")
    with pytest.raises(InputError, match="has changed"):
        list(reader.read(counts, 0))


def test_a_large_table_is_not_held_in_memory(tmp_path):
    cell = "x" * 10_000 + "\n"
    reader, counts = open_rows(tmp_path, {"a.csv": "id,text\n" + f'1,"{cell}"\n' * 2000}, TEXT)
    tracemalloc.start()
    try:
        assert sum(row.given["text"][0] == cell.encode() for row in reader.read(counts, 0)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
