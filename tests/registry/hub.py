"""A server on loopback that gives out models as Hugging Face and ModelScope do, to their real clients."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy
import safetensors.numpy


def language_model(seed=0, **config):
    described = {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 12, "num_key_value_heads": 4}
    return {
        "config.json": json.dumps(described | config).encode(),
        "model.safetensors": safetensors.numpy.save({"w": numpy.full(4, seed, "float32")}),
    }


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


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
            self.wfile.write(body)

    def send_file(self, files, name):
        if self.command == "GET":
            self.server.sent.append(name)
        self.answer(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=commit_of(files))

    def do_GET(self):
        url = urlsplit(self.path)
        commit = re.search("[0-9a-f]{40}", url.path)
        revisions = self.server.revisions
        files = next((one for one in revisions if commit and commit_of(one) == commit[0]), revisions[-1])
        sizes = {name: self.server.claimed_size or len(content) for name, content in files.items()}
        if url.path.endswith("/repo/files"):
            listed = [{"Path": name, "Type": "blob", "Size": size} for name, size in sizes.items()]
            self.answer({"Code": 200, "Data": {"Files": listed}})
        elif url.path.endswith("/repo"):
            self.send_file(files, parse_qs(url.query)["FilePath"][0])
        elif "/resolve/" in url.path:
            self.send_file(files, unquote(url.path.partition(f"{commit[0]}/")[2]))
        elif "/tree/" in url.path:
            self.answer([{"type": "file", "path": name, "size": size, "oid": "0"} for name, size in sizes.items()])
        else:
            siblings = [{"rfilename": name} for name in files]
            self.answer({"id": "org/net", "sha": commit_of(files), "siblings": siblings})

    do_HEAD = do_GET


@contextmanager
def serving(user, files):
    """The last of the server's `revisions` is its main branch, and `sent` names each file that it gave out."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions = [files]
        server.sent = []
        server.claimed_size = None
        url = f"http://127.0.0.1:{server.server_port}"
        user.environ |= {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
