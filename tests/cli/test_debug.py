"""--debug, and what a user is told after a bug or without an extra."""

import json
import re
import sys
from pathlib import Path

import pexpect

SLURM_COMMAND = r"DEBUG \S*{} .*: status 0 after \d+\.\d+ s"


def run_patched(user, patch, *words, status):
    """Run computeai after some lines of Python."""
    script = f"{patch}\nfrom computeai_hpc.cli.main import main\nmain()"
    return user.shell(sys.executable, "-c", script, *words, status=status)


def test_debug_shows_slurms_commands_and_leaves_stdout_alone(alice):
    submit = alice.shell("computeai", "--debug", "run", "--json", "--name", "job", "true")
    assert json.loads(submit.stdout)["name"] == "job"
    assert re.search(SLURM_COMMAND.format("sbatch"), submit.stderr)
    assert "DEBUG" not in alice("doctor", env={"COMPUTEAI_DEBUG": "0"}).stderr
    alice.wait()


def test_the_variable_turns_debug_on_for_computeai_sbatch(alice):
    words = ["--wait", "--parsable", "--export=ALL,TOKEN=hidden", "--wrap", "true"]
    result = alice.shell("computeai-sbatch", *words, env={"COMPUTEAI_DEBUG": "1"})
    assert result.stdout.strip().isdecimal()
    assert re.search(SLURM_COMMAND.format("sbatch"), result.stderr)
    assert "hidden" not in result.stderr


def test_the_terminal_ui_logs_to_a_file_and_not_over_its_screen(alice):
    argv = alice.command("computeai", "--debug", "tui")
    environ = alice.environ | {"TERM": "xterm", "TMPDIR": str(alice.scratch), "XDG_RUNTIME_DIR": str(alice.scratch)}
    with pexpect.spawn(argv[0], argv[1:], env=environ, cwd=alice.project, encoding="utf-8", timeout=90) as screen:
        screen.expect(r"debug log to (\S+\.log)")
        log = Path(screen.match[1])
        screen.expect(r"Welcome|\d+ job")  # Other tests may have left jobs in the queue.
        drawn = screen.before
        screen.send("4")
        screen.expect("jobs wait")
        drawn += screen.before
        screen.send("q")
        screen.expect(pexpect.EOF)
    assert "DEBUG" not in drawn
    assert re.search(SLURM_COMMAND.format("s[a-z]+"), log.read_text())
    assert log.stat().st_mode & 0o077 == 0


def test_a_bug_shows_its_traceback_and_how_to_get_more(user):
    patch = "from computeai_hpc.client.cluster import ClusterApi\nClusterApi.bad_nodes = lambda self: 1 / 0"
    stderr = run_patched(user, patch, "nodes", status=1).stderr
    assert "ZeroDivisionError" in stderr and "COMPUTEAI_DEBUG=1" in stderr


def test_web_names_its_extra(user):
    patch = "import sys\nsys.modules['textual_serve'] = None"
    assert "pip install 'computeai-hpc[web]'" in run_patched(user, patch, "web", status=2).stderr


def test_a_bug_in_the_terminal_ui_says_how_to_get_more(user):
    user.environ["TEXTUAL_DRIVER"] = "textual.drivers.headless_driver:HeadlessDriver"
    patch = "from computeai_hpc.tui.store import JobStore\nJobStore.refresh = lambda self: 1 / 0"
    stderr = run_patched(user, patch, "tui", status=1).stderr
    assert "ZeroDivisionError" in stderr and "computeai --debug tui" in stderr
