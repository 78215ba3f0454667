"""Damaged archives, and damaged requests to real gateways."""

import json
import socket
import tempfile
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from computeai_hpc.client import Client
from computeai_hpc.errors import InputError
from tests.registry.conftest import tar_of, tree, zip_of
from tests.serving.llm.conftest import HI, outside, router  # noqa: F401
from tests.serving.support import X, body_of, call
from tests.serving.test_gateway import served  # noqa: F401

MEMBERS = {"a/b.txt": b"one", "a/" + "long" * 40: b"two" * 300, "é": b"", "link": (b"2", "a/b.txt")}
ARCHIVES = [zip_of(MEMBERS), tar_of(MEMBERS), tar_of(MEMBERS, format=1), tar_of(MEMBERS | {"hard": (b"1", "é")})]
PIECES = st.binary(max_size=3) | st.sampled_from(
    [b"..", b"../", b"/", b"\0", b"\xff" * 4, b"\r\n", b"-1", b"9" * 11, b"\x80"]
)
EDITS = st.lists(st.tuples(st.integers(0, 5000), PIECES, st.booleans()), min_size=1, max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "text", "name"]), inner),
    max_leaves=5,
)


def edited(data, edits):
    data = bytearray(data)
    for at, piece, is_inserted in edits:
        data[at % len(data) : at % len(data) + len(piece) * (not is_inserted)] = piece
    return data


def with_checksums_mended(tar):
    """Else nearly every damaged header would be stopped by its checksum."""
    for at in range(0, len(tar), 512):
        if tar[at + 257 : at + 262] == b"ustar":
            tar[at + 148 : at + 156] = b"%06o\0 " % (sum(tar[at : at + 148] + tar[at + 156 : at + 512]) + 256)
    return tar


def with_one_value_changed(value, data):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 4)) == 4:
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = with_one_value_changed(value[key], data)
    return changed


@given(st.sampled_from(ARCHIVES), EDITS)
def test_a_damaged_archive_is_refused_or_stays_in_its_folder(archive, edits):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data.tar")).write_bytes(
            with_checksums_mended(edited(archive, [(*e[:2], False) for e in edits]))
        )
        client = Client({"COMPUTEAI_SITE": "local", "HOME": folder, "COMPUTEAI_WORKSPACE": f"{folder}/workspace"})
        try:
            root = Path(client.datasets.add(str(path)).path).resolve()
        except InputError:
            assert client.datasets.all() == []
        else:
            assert all((root / name).resolve().is_relative_to(root) for name in tree(root))
            assert client.datasets.check("data", by_content=True).whole
        assert sorted(item.name for item in Path(folder).iterdir()) == ["data.tar", "workspace"]


@given(edits=EDITS)
def test_damaged_http(served, edits):  # noqa: F811
    head = json.dumps(
        {"inputs": [{"name": "x", "shape": [2, 4], "datatype": "FP32", "parameters": {"binary_data_size": 32}}]}
    )
    request = (
        f"POST /v2/models/vision/infer HTTP/1.1\r\nAuthorization: Bearer {served.key}\r\n"
        f"Content-Length: {len(head) + 32}\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n\r\n{head}"
    )
    for url in (served.url, served.local):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
            connection.sendall(edited(request.encode() + X.tobytes(), edits))
            connection.settimeout(0.05)  # what is cut short is rightly waited for
            try:
                assert not connection.recv(99).startswith(b"HTTP/1.1 5")
            except (TimeoutError, ConnectionResetError):
                continue
    assert call(served.url, served.key)[0] == 200


@given(data=st.data())
def test_any_json_for_a_model(served, data):  # noqa: F811
    body = body_of(parameters={"a": 1}) | {
        "id": "1",
        "parameters": {"priority": 0},
        "outputs": [{"name": "y", "parameters": {"classification": 1}}],
    }
    assert call(served.url, served.key, json.dumps(with_one_value_changed(body, data)).encode())[0] in (200, 400)


@given(edits=EDITS)
def test_damaged_grpc(served, edits):  # noqa: F811
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 4]}
    message = service_pb2.ModelInferRequest(model_name="vision", inputs=[tensor], raw_input_contents=[X.tobytes()])
    with grpc.insecure_channel(served.url.partition("://")[2], [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        try:
            infer(bytes(edited(message.SerializeToString(), edits)), 60, [("authorization", f"Bearer {served.key}")])
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error.details()
    assert call(served.url, served.key)[0] == 200


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
@given(protocol=st.sampled_from(["openai", "anthropic", "zhipu"]), data=st.data())
def test_any_json_for_a_router(router, route, protocol, data):  # noqa: F811
    tool = {"name": "f", "input_schema": {}} if route == "/v1/messages" else {"function": {"name": "f"}}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    body = {"model": f"{protocol}-x", "messages": HI + parts, "max_tokens": 5, "temperature": 1, "tools": [tool]}
    body |= {"system": "Be brief", "stop": ["x"], "tool_choice": {"type": "auto"}, "stream_options": {}}
    status, answer, _ = call(
        router.url, router.openai.api_key, json.dumps(with_one_value_changed(body, data)).encode(), route
    )
    # 502 is for a provider that fails on what it was sent.
    assert status == 200 or (status in (400, 404, 502) and answer["error"]["message"])


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/responses/input_tokens"])
@given(protocol=st.sampled_from(["openai", "anthropic", "zhipu"]), data=st.data())
def test_any_json_for_responses(router, route, protocol, data):  # noqa: F811
    called = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [*HI, called, {"type": "function_call_output", "call_id": "a", "output": "rain"}]
    body = {"model": f"{protocol}-x", "input": items, "tools": [{"type": "function", "name": "f"}]}
    body |= {"tool_choice": "auto", "text": {"format": {"type": "text"}}, "reasoning": {"effort": "low"}}
    status, answer, _ = call(
        router.url, router.openai.api_key, json.dumps(with_one_value_changed(body, data)).encode(), route
    )
    assert status == 200 or (status in (400, 404, 502) and answer["error"]["message"])
