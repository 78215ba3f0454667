"""No process of one attempt is left to write beside the next."""

import pytest

# The lock is held for as long as any process that has inherited it lives.
LEAVES_A_PROCESS = """
import fcntl, os, subprocess, sys
lock = open(os.environ["JOB_OUTPUT_DIR"] + "/lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
if os.environ["COMPUTEAI_ATTEMPT"] == "1":
    subprocess.run(["sh", "-c", sys.argv[1]], pass_fds=[lock.fileno()], check=True)
    sys.exit(1)
"""


@pytest.mark.parametrize("line", ["sleep 99 &", "setsid -f sh -c 'sleep 99 & sleep 99'"])
def test_what_a_failed_rank_has_left_running_is_killed_before_the_retry(user, line):
    user.write("leaves.py", LEAVES_A_PROCESS)
    user.run("--retries", 1, "leaves.py", line)
    assert [attempt["cause"] for attempt in user.wait()["attempts"]] == ["crashed", "completed"]
