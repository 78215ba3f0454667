"""The terminal UI in a real terminal, on the real cluster, by keyboard."""

import json
import os
import re
import signal

from tests.cluster.terminal import Terminal
from tests.support import causes, until


def test_a_sweep_is_submitted_preempted_compared_and_cancelled(own_cluster):
    alice = own_cluster()  # where she has no earlier jobs
    lab = alice.lab
    with Terminal(alice) as terminal:
        terminal.sees("Welcome")
        terminal.press("n")
        terminal.sees("Give a script")
        terminal.press("train.py", "Tab", "--epochs 999 --seconds 0.5", "Tab", "job", "Tab", "Enter")
        terminal.sees("cancel-grace (up to 1d)")
        terminal.press("Escape")
        until(lambda: "cancel-grace" not in terminal.text)
        terminal.press("Tab", "Enter")
        terminal.sees("a100", "v100")
        terminal.press("Down", "Enter")
        terminal.sees("a100:1")
        terminal.press("Tab", "4", "Tab", "Tab", "Tab", "lr=1,2,3", "Tab", "2")
        terminal.sees("✓ 3 tasks", "--gres=gpu:a100:4", "--array=0-2%2")
        terminal.press("C-r")
        terminal.sees("2 running", "0/3")
        terminal.press("Enter")
        terminal.sees("0 lr=1", "2 lr=3", "○ pending")
        alice.until_logged("Epoch 3/", name="job/0")
        # Else the third task would take the place of the one that is preempted.
        lab.admin("scontrol", "hold", alice.status("job/2")["slurm_ids"][0])
        lab.preempt(alice.status("job/0")["attempts"][0]["nodes"])
        terminal.sees("job/0 was preempted")
        until(lambda: re.search(r"0 lr=1 +▶ running .* 4 +2 ", terminal.text))
        terminal.press("c")
        terminal.sees("loss by epoch", "━ a", "━ b", "job/0", "job/1")
        terminal.press("1")
        terminal.sees("2 lr=3")
        terminal.press("x")
        terminal.sees("Cancel job?", "3 unfinished tasks")
        terminal.press("y")
        terminal.sees("- cancelled", "3/3")
        terminal.press("q")
        terminal.sees("exit status 0")
    assert causes(alice.status("job/0")) == ["preempted", "cancelled"]
    until(lambda: alice.shell("squeue", "-h", "--me").stdout == "")


def test_other_jobs_and_the_cluster(alice, bob):
    bob.shell("sbatch", "--hold", "--array=1-7", "--partition=spot", "--wrap=true")
    flags = [
        "--job-name=[b]x\x1b[2J",
        "--gres=gpu:v100:3",
        "--output=%u-%j.log",
        "--wrap=echo from my own job; sleep 999",
    ]
    slurm_id = alice.shell("sbatch", "--parsable", *flags).stdout.strip()
    until((alice.project / f"alice-{slurm_id}.log").exists)
    with Terminal(alice, NO_COLOR="1") as terminal:
        terminal.sees(r"[b]x\x1b[2J", "▶ running", "other job", "1 running")
        terminal.press("/", "q", "x")  # typed at once, these are a filter and no commands
        terminal.sees("Nothing matches")
        terminal.press("Escape")
        terminal.sees("other job")
        terminal.press("Enter")
        terminal.sees("from my own job")
        terminal.press("4")
        until(lambda: re.search(r"gpu\* +a100 +8 of 8.*\n +v100 +5 of 8", terminal.text))
        assert re.search(r"spot +a100 .* 7 +1d", terminal.text) and "on its file system" in terminal.text
        terminal.press("1")
        terminal.sees("from my own job")
        terminal.press("x")
        terminal.sees("Cancel [b]x")
        terminal.press("y")
        until(lambda: alice.shell("squeue", "-h", "--me").stdout == "")


def test_windows_share_one_query_and_outlast_a_silent_controller(own_cluster):
    alice = own_cluster(accounting=False, extra="MessageTimeout=3")
    lab = alice.lab
    alice.write(alice.home / ".config/computeai/config.toml", "query_interval = 300")
    alice.run("train.py", "--epochs", 9999, "--seconds", 0.2)
    with Terminal(alice) as first:
        first.sees("▶ running")
        with Terminal(alice) as second:
            second.sees("▶ running")
            second.press("Enter")
            second.sees("Epoch 60/")
        assert lab.queries() == 1
        os.kill(lab.pid_of("slurmctld"), signal.SIGSTOP)
        (cache,) = alice.scratch.rglob("queue.json")
        aged = json.loads(cache.read_text())
        cache.write_text(json.dumps(aged | {name: aged[name] - 1200 for name in ("time", "answered")}))
        first.sees("! Slurm is silent, data 20m", "▶ running")
        first.press("4")
        first.sees("Asking Slurm")
        first.press("q")
        first.sees("exit status 0")
