"""A real terminal: tmux."""

import shlex
import subprocess
import tempfile

from tests.support import until


class Terminal:
    def __init__(self, user, size=(80, 24), **environ):
        self._socket = tempfile.TemporaryDirectory()
        environ = user.environ | {"TERM": "tmux-256color", "XDG_RUNTIME_DIR": str(user.scratch)} | environ
        command = ["env", "-i", *(f"{name}={value}" for name, value in environ.items()), *user.command("computeai")]
        script = f"{shlex.join(command)}; echo exit status $?; cat"
        self._tmux(
            "-u", "-f", "/dev/null", "new-session", "-d", "-x", size[0], "-y", size[1], "-c", user.project, script
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.text)
        self._tmux("kill-server")
        self._socket.cleanup()

    def _tmux(self, *words):
        command = ["tmux", "-S", f"{self._socket.name}/socket", *map(str, words)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    @property
    def text(self):
        return self._tmux("capture-pane", "-p")

    def press(self, *keys):
        self._tmux("send-keys", "--", *keys)

    def sees(self, *texts):
        until(lambda: all(text in self.text for text in texts))
