import numpy
import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.file_formats import arrays


def read(path, text, *tensors):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return {
        name: array.tolist() for name, array in arrays.read([(None, path)], parse_tensors(list(tensors), "")).items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,4",
        "a,b\r\n1.5,2\r\n3,4\r\n,\r\n",
        "\ufeffa;b\n1,5;2\n3;4\n",
        "a\tb\n1.5\t2\n3\t4\n".encode("utf-16"),
        ",0,1\n0,1.5,2\n1,3,4\n",
        ",a,b\n0,1.5,2\n1,3,4\n",
        "# a b\n1.5e+00 2.0e+00\n3.0e+00 4.0e+00\n",
        "0,1\n1.5,2.0\n3.0,4.0\n",
        "a,,b\n1.5,,2\n3,,4\n",
        "x,y\n1.5,2\n3,4\n",
        '"1.5", 2,\n3, 4,\n',
    ],
)
def test_csv_as_it_is_saved(tmp_path, text):
    assert read(tmp_path / "a.csv", text, "x:float32:-1,2") == {"x": [[1.5, 2], [3, 4]]}


def test_columns_by_name_and_rows_as_images(tmp_path):
    found = read(tmp_path / "a.csv", "id,text,n\n7,007,9007199254740993\n", "n:int64:-1,1", "text:string:-1")
    assert found == {"n": [[9007199254740993]], "text": ["007"]}
    assert read(tmp_path / "a.csv", "1,2,3,4\n", "x:uint8:-1,1,2,2") == {"x": [[[[1, 2], [3, 4]]]]}
    assert read(tmp_path / "a.json", "[1, 2]", "x:float16:-1,2") == {"x": [[1, 2]]}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "1,2\n3,\n", "column 2 of data row 2|Column 2 of data row 2"),
        ("a.csv", '1,"1,234"\n', "thousands separator"),
        ("a.csv", "", "no rows|not text"),
        ("a.json", "[[1, 300]]", "300 is no uint8"),
        ("a.json", "[[1, 1.5]]", "1.5 is no uint8"),
        ("a.json", "[[1, null]]", "null"),
        ("a.json", "[[1, 2], [3]]", "does not fit"),
        ("a.json", '{"a": [1], "b": [2]}', 'an input "a"'),
        ("a.npy", "no array", "cannot be read"),
        ("a.png", "", "known kind"),
    ],
)
def test_what_does_not_fit(tmp_path, name, text, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path / name, text, "x:uint8:-1,2")


def test_nothing_is_unpickled(tmp_path):
    numpy.savez(tmp_path / "a.npz", x=numpy.array([{}], object))
    with pytest.raises(InputError, match="cannot be read"):
        arrays.read([(None, tmp_path / "a.npz")], parse_tensors(["x:string:-1"], ""))


@pytest.mark.parametrize("data", ['["a", null]', '["a", 1]', '[{"a": 1}]'])
def test_only_strings_pass_for_strings(data):
    schema = Schema({"input": [{"name": "x", "data_type": "TYPE_STRING", "dims": [1]}]})
    body = '{"inputs": [{"name": "x", "shape": [1], "datatype": "BYTES", "data": %s}]}'
    schema.check_http([(body % r'[ ["null \\\" 1 \\"] ]').encode()], None)
    with pytest.raises(HttpError, match="expected strings"):
        schema.check_http([(body % data).encode()], None)


def test_a_text_ends_only_with_its_line(tmp_path):
    found = read(tmp_path / "a.txt", "well\x85 no\u2028a\x0cb\rc", "t:string:-1")
    assert found == {"t": ["well\x85 no\u2028a\x0cb", "c"]}
    with pytest.raises(InputError, match="is empty"):
        read(tmp_path / "a.txt", "", "t:string:-1")


def test_texts_and_records(tmp_path):
    for name, text in (
        ("a.txt", "a, b\r\n\r\nc\r\n"),
        ("a.csv", 't\na, b\n""\nc\n'),
        ("a.json", '[{"t": "a, b"}, {"t": ""}, {"t": "c"}]'),
    ):
        assert read(tmp_path / name, text, "t:string:-1") == {"t": ["a, b", "", "c"]}
    with pytest.raises(InputError, match="header or an example"):
        read(tmp_path / "a.csv", "review\ngood\n", "t:string:-1")


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("UINT8", "[256]"),
        ("UINT8", "[-1]"),
        ("INT32", "[1.5]"),
        ("INT32", "[[3000000000]]"),
        ("BOOL", "[1]"),
        ("FP32", "[true]"),
    ],
)
def test_values_that_their_type_cannot_hold(datatype, data):
    schema = Schema({"input": [{"name": "x", "data_type": f"TYPE_{datatype}", "dims": [1]}]})
    body = '{"inputs": [{"name": "x", "shape": [1], "datatype": "%s", "data": %s}]}'
    schema.check_http([(body % (datatype, "[true]" if datatype == "BOOL" else "[255]")).encode()], None)
    with pytest.raises(HttpError, match="expected"):
        schema.check_http([(body % (datatype, data)).encode()], None)
