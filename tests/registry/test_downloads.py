"""The hubs' real clients, against a local server that answers as their protocols do."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.registry.conftest import tar_of, tree

FILES = {"README.md": b"about", "data/train.csv": b"a,b\n1,2\n"}
COMMIT = "c0ffee" * 6 + "abcd"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: self.server.cuts.pop(0)] if self.server.cuts else body)

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        if url.path == "/set.tar":
            tag = f'"{hashlib.md5(server.body).hexdigest()}"'
            start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == tag else 0
            server.starts.append(start)
            return self.answer(server.body[start:], 206 if start else 200, ETag=tag)
        if url.path == "/api/datasets/org/set":
            return self.answer({"id": "org/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
        if server.is_failing:
            return self.answer(b"busy", 503)
        if url.path == f"/api/datasets/org/set/revision/{COMMIT}":
            return self.answer({"id": "org/set", "sha": COMMIT})
        if url.path.startswith("/api/datasets/org/set/tree/"):
            return self.answer(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in FILES.items()
                ]
            )
        if content := FILES.get(url.path.removeprefix(f"/datasets/org/set/resolve/{COMMIT}/")):
            return self.answer(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=COMMIT)
        if url.path == "/api/v1/datasets/org/set/repo/tree":
            listed = [
                {"Path": n, "Type": "blob", "Size": len(c), "Sha256": hashlib.sha256(c).hexdigest()}
                for n, c in FILES.items()
            ]
            return self.answer({"Code": 200, "Data": {"Files": listed}})
        if url.path == "/api/v1/datasets/org/set/repo":
            return self.answer(FILES[parse_qs(url.query)["FilePath"][0]])
        return self.answer({"Code": 404, "Message": "not found"}, 404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET


@pytest.fixture
def server(user):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.cuts, server.starts = f"http://127.0.0.1:{server.server_port}", [], []
        server.is_failing = False
        user.environ |= {"HF_ENDPOINT": server.url, "MODELSCOPE_ENDPOINT": server.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def add(user, *argv):
    return json.loads(user("data", "add", "--json", *argv).stdout)


def test_a_download_goes_on_where_it_was_cut(user, server):
    files = {"large": os.urandom(300_000)}
    server.body, server.cuts = tar_of(files), [100_000, 1, 1, 1]
    assert "goes on from here" in user("data", "add", f"{server.url}/set.tar?token=secret", status=1).stderr
    assert json.loads(user("data", "list", "--json").stdout) == []
    item = add(user, f"{server.url}/set.tar?token=secret")
    assert tree(item["path"]) == files and server.starts[-1] == 99_999
    assert (item["name"], item["source"]) == ("set", f"{server.url}/set.tar")


def test_two_halves_of_different_files_are_never_joined(user, server):
    server.body, server.cuts = os.urandom(5000), [2000, 1, 1, 1]
    user("data", "add", f"{server.url}/set.tar", "--no-extract", status=1)
    server.body = os.urandom(5000)
    assert tree(add(user, f"{server.url}/set.tar", "--no-extract")["path"]) == {"set.tar": server.body}
    assert "404" in user("data", "add", f"{server.url}/other.zip", status=2).stderr


@pytest.mark.parametrize(("hub", "revision"), [("hf", COMMIT), ("modelscope", "master")])
def test_hubs(user, server, hub, revision):
    item = add(user, f"{hub}://org/set")
    assert tree(item["path"]) == FILES and item["source"] == f"{hub}://org/set@{revision}"
    again = add(user, f"{hub}://datasets/org/set", "--only", "./data")
    assert (list(tree(again["path"])), again["new_files"]) == (["data/train.csv"], 0)
    assert "does not give out" in user("data", "add", f"{hub}://org/none", status=2).stderr


@pytest.mark.heavy
def test_a_hub_that_fails_in_the_middle_leaves_no_version(user, server):
    server.is_failing = True
    assert "goes on from here" in user("data", "add", "hf://org/set", status=1).stderr
    (partial,) = user.home.rglob("repository")
    (partial / "README.md").write_bytes(FILES["README.md"])
    assert "goes on from here" in user("data", "add", "hf://org/set", status=1).stderr
    server.is_failing = False
    assert tree(add(user, "hf://org/set")["path"]) == FILES
