"""Run TensorBoard's web application in this process, behind a token.

TensorBoard's own launcher is not used. It starts a data server on a second port that anybody may query, and writes its
address to a file that all users can read.
"""

# mypy: disable-error-code="import-untyped"

import argparse
import io
import socket
import zipfile
from collections.abc import Iterable
from typing import IO, Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tensorboard import assets
from tensorboard.backend import application
from tensorboard.plugins.core import core_plugin
from tensorboard.plugins.hparams import hparams_plugin
from tensorboard.plugins.metrics import metrics_plugin
from tensorboard.plugins.scalar import scalars_plugin
from werkzeug import serving

from computeai_hpc.client.tensorboard.following import FollowedJobs
from computeai_hpc.client.tensorboard.provider import JobsProvider
from computeai_hpc.common import loopback

_HEADERS = [("X-Frame-Options", "SAMEORIGIN"), ("Referrer-Policy", "same-origin")]
# TensorBoard reloads its data only if this setting is on. A choice that the user has made in the page stays.
_FOLLOW_SCRIPT = """
const saved = JSON.parse(localStorage.getItem("_tb_global_settings") || "{}");
localStorage.setItem("_tb_global_settings", JSON.stringify({autoReload: true, ...saved}));
"""


class _QuietHandler(serving.WSGIRequestHandler):
    """Logs nothing, since every path holds the token."""

    timeout = 60  # A stranger's idle connection does not keep its thread.

    def log(self, *_: object) -> None:
        pass


def _open_assets() -> IO[bytes]:
    """Return TensorBoard's page and scripts, with the script that turns reloading on."""
    archive = io.BytesIO()
    original_file = assets.get_default_assets_zip_provider()()
    with original_file, zipfile.ZipFile(original_file) as original, zipfile.ZipFile(archive, "w") as changed:
        changed.writestr("follow.js", "{" + _FOLLOW_SCRIPT + "}")
        for name in original.namelist():
            content = original.read(name)
            if name == "index.html":
                content = content.replace(b"<script", b'<script src="follow.js"></script><script', 1)
                content = content.replace(b"url(/font-", b"url(font-")  # A path from the root would lack the token.
            changed.writestr(name, content)
    return archive


def _make_tensorboard(jobs: FollowedJobs, title: str, token: str) -> WSGIApplication:
    core = core_plugin.CorePluginLoader()
    parser = argparse.ArgumentParser()
    core.define_flags(parser)
    flags = parser.parse_args([f"--path_prefix=/{token}", f"--window_title={title}"])
    # Other plugins would have no data, and those that are installed apart may read files or start programs.
    plugins = [core, metrics_plugin.MetricsPlugin, scalars_plugin.ScalarsPlugin, hparams_plugin.HParamsPlugin]
    made: WSGIApplication = application.TensorBoardWSGIApp(flags, plugins, JobsProvider(jobs, title), _open_assets)
    return made


def _guard(tensorboard: WSGIApplication, token: str) -> WSGIApplication:
    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start_with_headers(status: str, headers: list[tuple[str, str]], error: Any = None) -> Any:
            return start_response(status, headers + _HEADERS, error)

        if loopback.is_allowed(token, environ["RAW_URI"], environ.get("HTTP_HOST", ""), environ.get("HTTP_ORIGIN")):
            return tensorboard(environ, start_with_headers)
        start_response("403 Forbidden", [("Content-Length", "0")])
        return []

    return guarded


def make_server(jobs: FollowedJobs, title: str, listener: socket.socket, token: str) -> serving.BaseWSGIServer:
    """Return a server for the listener. Its `serve_forever` returns on Ctrl-C."""
    guarded = _guard(_make_tensorboard(jobs, title, token), token)
    port = listener.getsockname()[1]
    return serving.make_server(
        loopback.ADDRESS, port, guarded, threaded=True, request_handler=_QuietHandler, fd=listener.fileno()
    )
