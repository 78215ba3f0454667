"""Each screen at 80x24, as text: which is also all that NO_COLOR leaves. UPDATE_SNAPSHOTS=1 writes them anew."""

import os
import re
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support import User
from tests.tui.driver import opened, run_async

SCREENS = {
    "jobs": ("enter", "1 lr=2"),
    "compare": ("c", "━ b"),
    "submit": ("e", "✓ 2 tasks"),
    "keys": ("?", "Keys here"),
    "confirm": ("down D", "cannot be undone"),
    "logs": ("down enter", "done"),
    "curves": ("down enter tab", "interrupted"),
    "checkpoints": ("down enter tab tab", "resumes here"),
    "attempts": ("down enter tab tab tab", "epoch_2.pt"),
    "script": ("down enter shift+tab", "no sbatch file"),
    "why": ("down enter tab tab tab tab", "ValueError"),
}


@pytest.fixture(scope="module")
def history():
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as folder:  # of a fixed length, since it is shown
        user = User(Path(folder))
        user.write("job.sh", "python train.py --epochs 8 --at 3 --do crash 2>&1 | grep -v '^ '; exit $PIPESTATUS")
        user.run("--wait", "false", name="broken", status=1)
        user.run("--wait", "--retries", 1, "job.sh", name="retried")
        user.run("--wait", "--sweep", "lr=1,2", "train.py", "--epochs", 8, name="lr")
        yield user


def steady(text, user):
    """Without what differs from run to run."""
    text = text.replace(user.home.parent.name, "t" * 9)
    for pattern, mask in (
        (r" *\b(\d+m)?\d+[sm]\b", " T"),
        (r"\d\d:\d\d", "HH:MM"),
        (r"(?<=T )[·━]{24}", "TIMELINE"),
        (r"deletes \d+ files.*(\n.*){2}", "deletes FILES"),
        (r"(?m)(the start|epoch_2\.pt) +\S+$", r"\1 HOST"),
        (r"failed: rank 0 on (.|\n)*?status\s1", "failed: WHERE"),
    ):
        text = re.sub(pattern, mask, text)
    assert socket.gethostname() not in text.split()
    return text + "\n"


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("look", ["textual-dark", "textual-light", "NO_COLOR"])
@run_async
async def test_snapshot(history, monkeypatch, name, look):
    keys, ready = SCREENS[name]
    monkeypatch.setenv("NO_COLOR", "1") if look == "NO_COLOR" else monkeypatch.delenv("NO_COLOR", raising=False)
    path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    async with opened(history) as ui:
        ui.app.theme = look if look != "NO_COLOR" else ui.app.theme
        await ui.sees("3 jobs\n")
        await ui.press(*keys.split())
        await ui.sees(ready)
        if os.environ.get("UPDATE_SNAPSHOTS"):
            await ui.pilot.pause(1)
            path.write_text(steady(ui.text, history))
        await ui.until(lambda: steady(ui.text, history) == path.read_text(), timeout=30)
