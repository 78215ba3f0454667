"""One real server, and everything that callers may send it."""

import asyncio
import gzip
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import numpy
import pytest
import tritonclient.grpc
from msgspec.structs import replace
from tritonclient.utils import InferenceServerException

from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.triton import grpc_proxy
from computeai_hpc.storage.deployments.records import SILENT_AFTER, Deployment, Directory, Server
from tests.models import WEIGHTS
from tests.serving.support import (
    X,
    add_linear,
    body_of,
    call,
    connected,
    infer,
    new_key,
    refusal,
    serve,
    show,
    stock,
    with_triton,
)
from tests.support import User, all_bytes, until


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    user = with_triton(User(tmp_path_factory.mktemp("served")))
    add_linear(user)
    url = serve(user, "net", "--max-request-size", "1M", "--queue-delay", "20ms")["url"]
    key = new_key(user)
    with connected(user) as local:
        until(lambda: call(url, key)[0] == call(local, key)[0] == 200)
        yield SimpleNamespace(user=user, url=url, local=local, key=key)
    user("deployments", "stop", "vision")


@pytest.fixture(params=["url", "local"])
def url(request, served):
    return getattr(served, request.param)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_stock_clients_get_the_models_numbers(served, url, protocol):
    client, headers = stock(url, protocol), {"authorization": f"Bearer {served.key}"}
    assert (infer(client, served.key) == X @ WEIGHTS).all()
    assert client.is_model_ready("vision", headers=headers) and "FP32" in str(
        client.get_model_metadata("vision", headers=headers)
    )
    for key, x, said in (
        (None, X, "API key is needed"),
        ("cai_0", X, "not one of"),
        (served.key, X.T.copy(), r"\[-1, 4\], got \[4, 2\]"),
    ):
        with pytest.raises(InferenceServerException, match=said):
            infer(client, key, x)
    with pytest.raises(InferenceServerException, match=r"limit|larger than max"):
        infer(client, served.key, numpy.zeros((100_000, 4), "float32"))
    with pytest.raises(InferenceServerException, match="are open"):
        client.unload_model("vision", headers=headers)


def test_json_plain_and_packed(served, url):
    packed = gzip.compress(json.dumps(body_of()).encode())
    for status, answer, _ in (
        call(url, served.key),
        call(url, served.key, packed, headers={"Content-Encoding": "gzip"}),
    ):
        assert (status, answer["outputs"][0]["data"]) == (200, (X @ WEIGHTS).ravel().tolist())
    assert call(url, served.key, gzip.compress(bytes(2**24)), headers={"Content-Encoding": "gzip"})[0] == 413


def test_a_grpc_stream(served, url):
    answers = Queue()
    with stock(url, "grpc") as client:
        client.start_stream(
            lambda result, error: answers.put(error or result), headers={"authorization": f"Bearer {served.key}"}
        )
        for x in (X, 2 * X):
            client.async_stream_infer(
                "vision", [tritonclient.grpc.InferInput("x", [2, 4], "FP32").set_data_from_numpy(x)]
            )
            assert (answers.get(timeout=30).as_numpy("y") == x @ WEIGHTS).all()


def test_a_grpc_stream_ends_with_its_key(served, url):
    made = served.user.json("keys", "create", "vision")
    until(lambda: call(url, made["key"])[0] == 200)
    answers = Queue()
    with stock(url, "grpc") as client:
        headers = {"authorization": f"Bearer {made['key']}"}
        client.start_stream(lambda result, error: answers.put(error or result), headers=headers)
        client.async_stream_infer("vision", [tritonclient.grpc.InferInput("x", [2, 4], "FP32").set_data_from_numpy(X)])
        assert (answers.get(timeout=30).as_numpy("y") == X @ WEIGHTS).all()
        served.user("keys", "revoke", "vision", made["name"])
        assert "revoked" in str(answers.get(timeout=10))


def test_statistics_are_open_and_numbers_are_never_converted_unchecked(served, url):
    assert call(url, served.key, route="/v2/models/stats", method="GET")[1]["model_stats"][0]["name"] == "vision"
    assert call(url, served.key, {"x": [1, 2, 3, 4]}, "/v2/models/vision/generate")[0] == 400


def test_connect_on_a_unix_socket(served, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with served.user.start("computeai", "connect", "vision", "--socket", path) as process:
        assert process.stdout.readline() == f"unix:{path}\n"
        assert path.stat().st_mode & 0o777 == 0o600
        assert "in use" in served.user("connect", "vision", "--socket", path, status=2).stderr
        assert (infer(tritonclient.grpc.InferenceServerClient(f"unix:{path}"), served.key) == X @ WEIGHTS).all()
        curl = ("curl", "-sf", "--unix-socket", path, "-H", f"Authorization: Bearer {served.key}")
        assert "FP32" in served.user.shell(*curl, "http://vision/v2/models/vision").stdout
        process.terminate()
    assert not path.exists()


def test_bad_requests_are_told_what_was_expected(served):
    for body, said in (
        (body_of(name="image"), 'expected the inputs "x", got "image"'),
        (body_of(datatype="INT64"), "expected datatype FP32, got INT64"),
        (body_of(shape=[2, 5]), "expected shape [-1, 4], got [2, 5]"),
        (body_of(data=[1, 2]), "expected 8 values for shape [2, 4], got 2"),
        (body_of(data=["a"] * 8), "expected numbers of FP32"),
        (body_of(shape=[33, 4], data=[0] * 132), "from 1 to 32, got 33"),
        (body_of(parameters={"shared_memory_region": "a"}), "shared memory is closed"),
        (body_of() | {"outputs": [{"name": "z"}]}, 'among "y", got "z"'),
        (b"{", "expected JSON"),
        (b"[" * 100_000, "expected JSON"),
    ):
        status, answer, _ = call(served.url, served.key, body)
        assert status == 400 and said in answer["error"]
    assert call(served.url, served.key, bytes(2**21))[0] == 413
    assert call(served.url, served.key, route="/v2/models/other/infer")[0] == 404


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_other_routes_are_closed(served, method):
    for route in (
        "repository/index",
        "repository/models/vision/unload",
        "systemsharedmemory/status",
        "cudasharedmemory/region/a/register",
        "trace/setting",
        "models/vision/trace/setting",
        "models/vision/../../logging",
        "logging",
    ):
        assert call(served.url, served.key, route=f"/v2/{route}", method=method)[0] == 403, route
    assert call(served.url, None, route="/v2/models/vision/config", method=method)[0] == 401


def test_keys_take_effect_within_two_seconds(served, url):
    made = served.user.json("keys", "create", "vision", "--name", f"[{url}]")
    until(lambda: call(url, made["key"])[0] == 200, timeout=2)
    assert made["key"].encode() not in all_bytes(served.user.home.parent)
    until(lambda: next(k["last_used"] for k in served.user.json("keys", "list") if k["name"] == made["name"]))
    served.user("keys", "revoke", "vision", made["name"])
    until(lambda: refusal(url, made["key"]), timeout=2)


def test_rates_and_expiry(served):
    slow, brief = new_key(served.user, "--rate", "2/h"), new_key(served.user, "--expires", "1s")
    until(lambda: call(served.url, slow)[0] == 200)
    assert call(served.url, slow)[0] == 200
    status, _, headers = call(served.url, slow)
    assert status == 429 and 1700 < int(headers["Retry-After"]) <= 1800 and call(served.url, served.key)[0] == 200
    until(lambda: "expired" in refusal(served.url, brief))
    assert "--rate 100/min" in served.user("keys", "create", "vision", "--rate", "5", status=2).stderr
    free = new_key(served.user, "--rate", "any", "--expires", "never")
    until(lambda: call(served.url, free)[0] == 200)


def test_slow_and_broken_callers_disturb_nobody(served):
    address, head = ("127.0.0.1", int(served.url.rpartition(":")[2])), b"POST /v2/models/vision/infer HTTP/1.1\r\n"
    stalled = head + b"Authorization: Bearer %b\r\nContent-Length: 999\r\n\r\n{" % served.key.encode()
    sockets = []
    for data in [b"", head, stalled, b"\xff" * 99, b"PRI nonsense", head + b"a: " + b"b" * 99_999] * 30:
        sockets.append(socket.create_connection(address, timeout=30))
        sockets[-1].sendall(data)
    assert call(served.url, served.key)[0] == 200
    assert sockets[3].recv(12) == b"HTTP/1.1 400"
    began = time.monotonic()
    assert sockets[1].recv(1) == b"" and time.monotonic() - began < 20  # it never finished its head
    for one in sockets:
        one.close()


def test_requests_are_batched_and_counted(served):
    before = show(served.user)
    with ThreadPoolExecutor(16) as pool:
        answers = list(
            pool.map(lambda n: call(served.url, served.key, body_of(shape=[1, 4], data=[n, 0, 0, 0])), range(320))
        )
    assert [answer["outputs"][0]["data"][1] for _, answer, _ in answers] == list(range(320))
    now = until(lambda: (now := show(served.user))["requests"] >= before["requests"] + 320 and now)
    assert now["mean_batch_size"] > 2 and 0 < now["latency_ms"]["p50"] <= now["latency_ms"]["p99"]
    assert served.url in served.user("deployments").stdout


def test_predict_takes_each_kind_of_file(served):
    user, many = served.user, numpy.arange(400.0).reshape(100, 4)
    numpy.save(user.project / "a.npy", many)
    numpy.savez(user.project / "a.npz", x=many)
    user.write("a.json", json.dumps({"x": many.tolist()}))
    numpy.savetxt(user.project / "a.csv", many, delimiter=",", header="a,b,c,d", comments="")
    for name in ("a.npy", "a.npz", "a.json", "x=a.csv"):
        assert user.json("predict", "vision", "--input", name) == {"y": (many @ WEIGHTS).tolist()}
    user("predict", "vision", "-i", "a.npy", "-o", "y.npy")
    assert (numpy.load(user.project / "y.npy") == many @ WEIGHTS).all()
    assert (
        "Expected shape [-1, 4], got [3]"
        in user("predict", "vision", "-i", user.write("b.json", "[1,2,3]"), status=2).stderr
    )


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_python_call(served, protocol, monkeypatch):
    from computeai_hpc import triton_client

    for name, value in served.user.environ.items():
        monkeypatch.setenv(name, value)
    assert (infer(triton_client("vision", protocol=protocol)) == X @ WEIGHTS).all()
    with pytest.raises(InferenceServerException, match="not one of"):
        infer(triton_client("vision", "cai_0", protocol=protocol))


def test_a_call_whose_channel_is_closed_under_it_gets_an_answer(tmp_path_factory):
    async def call_and_close():
        accepted = asyncio.Queue()
        await asyncio.start_unix_server(
            lambda *ends: accepted.put_nowait(ends), path := f"{tmp_path_factory.mktemp('s')}/s"
        )
        pending = asyncio.ensure_future((channel := grpc_proxy.GrpcChannel(path)).call(grpc_proxy.INFER, b""))
        held = await accepted.get()
        await channel.close()
        with pytest.raises(HttpError, match="went during the request"):
            await pending
        held[1].close()

    asyncio.run(call_and_close())


def test_only_what_has_failed_counts_as_an_error(served):
    def errors_after(requests):
        until(lambda: [one for one in served.user.json("keys") if (one["name"], one["requests"]) == ("new", requests)])
        return show(served.user)["errors"]

    key = new_key(served.user, "--name", "new")
    assert call(served.url, key)[0] == 200
    before = errors_after(1)
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))) as under_way:
        head = b"POST /v2/models/vision/infer HTTP/1.1\r\nAuthorization: Bearer %b\r\nContent-Length: 9\r\n\r\n{"
        under_way.sendall(head % key.encode())
        assert [call(served.url, key, body)[0] for body in (b"{", bytes(2**21))] == [400, 413]
        with pytest.raises(InferenceServerException):
            infer(stock(served.url, "grpc"), key, X.T.copy())
        assert call(served.url, key)[0] == 200
        assert errors_after(6) == before + 3


def test_a_server_that_leaves_is_not_cut_off_for_the_age_of_its_first_record():
    deployment = Deployment(name="a", id="a", time=0, secret="s", request_limit=1)
    first = Server(replica=0, attempt=1, host="localhost", port=1, state="ready", time=time.time() - 2 * SILENT_AFTER)
    looked = []

    def look():
        ready, leaving = ([], [replace(first, state="leaving", time=time.time())]) if looked else ([first], [])
        looked.append(ready)
        return Directory(deployment=deployment, servers=ready, leaving=leaving, keys={}, is_over=False)

    async def leave_during_a_call():
        balancer = Balancer(look, lambda *address: address)
        (link,) = balancer._links.values()
        link.calls, following = 1, asyncio.create_task(balancer.follow())
        await asyncio.to_thread(until, lambda: len(looked) > 2)
        assert balancer._leaving == [link]
        link.calls = 0
        await asyncio.to_thread(until, lambda: not balancer._leaving)
        following.cancel()

    asyncio.run(leave_during_a_call())
