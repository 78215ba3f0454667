import json
from contextlib import contextmanager

import pexpect

from tests.support import CHECKOUT, all_bytes, until


@contextmanager
def notebook(user, *argv):
    with user.start("computeai", "notebook", "--json", *argv) as process:
        try:
            yield json.loads(process.stdout.readline() or process.stderr.read())
        finally:
            process.terminate()


def visit(world, kind, url):
    return world.admin(world.python, str(CHECKOUT / "tests/client/visit.py"), kind, url, host="laptop")


def check_secret(world, user, url):
    token, hosts = url.rpartition("=")[2], ("login", "laptop", "node1")
    pids = ",".join(str(pid) for host in hosts for pid in world.processes(host))
    assert token not in world.admin("ps", "-ww", "-o", "args=", "-p", pids)
    assert token.encode() not in all_bytes(user.far.scratch)


def test_jupyterlab_runs_a_cell_on_the_node(laptop, world):
    assert "has no JupyterLab" in laptop("notebook", status=2).stderr
    with notebook(laptop, "--gpus", 1, "--python", world.python, "--time", "1h") as first:
        assert visit(world, "jupyter", first["url"]).split() == [f"node{first['node'][1]}", first["slurm_ids"][0]]
        check_secret(world, laptop, first["url"])
        api = first["url"].partition("/lab")[0] + "/api/contents"
        assert laptop.shell("curl", "-s", "-w", "%{http_code}", api).stdout.endswith("403")
        host = f"node{first['node'][1]}"
        sockets = (line.split() for line in world.admin("ss", "-Hltnp", host=host).splitlines())
        # ipykernel has one port of its own, on loopback, for its children's output. Its five others are files here.
        port, own = sorted(words[3] for words in sockets if "python" in words[5])
        assert own.startswith("127.0.0.1:") and not list(laptop.far.home.glob("*ipc*"))
        assert (
            laptop.far.shell(
                "curl",
                "-s",
                f"http://{host}:{port.partition(':')[2]}/lab?{first['url'].partition('?')[2]}",
                status=None,
            ).stdout
            == ""
        )
        handshake = ("openssl", "s_client", "-brief", "-connect", f"{host}:{port.partition(':')[2]}")
        assert "TLSv1.3" in laptop.far.shell(*handshake, status=None).stderr
    with notebook(laptop) as again:
        assert (again["id"], again["url"]) == (first["id"], first["url"]) and 3000 < again["seconds_left"] < 3600
    with laptop.terminal("computeai") as screen:
        screen.expect("notebook")
        screen.send("9")
        screen.expect(first["url"].partition("?")[2])


def test_an_idle_notebook_stops_itself(laptop, world):
    said = laptop("notebook", "--python", world.python, "--idle-timeout", "5s")
    assert said.stdout.startswith("http://127.0.0.1:") and "idle for too long" in said.stderr
    assert laptop.status("notebook")["state"] == "COMPLETED"


def test_a_shell_in_a_new_allocation_ends_with_it(laptop, world):
    with laptop.terminal("computeai", "shell", "--gpus", 2) as child:
        child.expect(r"alice@node\d")
        child.setwinsize(31, 97)
        child.sendline(
            'until test "$(stty size)" = "31 97"; do sleep 0.1; done; echo "gpus=$CUDA_VISIBLE_DEVICES."; exit 7'
        )
        child.expect_exact("gpus=0,1.")
        child.expect(pexpect.EOF)
        assert child.wait() == 7
    until(lambda: not world.admin("squeue", "-h"))


def test_a_shell_and_ssh_inside_a_running_job(laptop, world):
    laptop.run("--nodes", 2, "--array", "0-1", "--setup", "export OWN=yes", "sh", "-c", "echo up; sleep 600")
    laptop.far.until_logged("up", rank=1, name="job/0")
    show = ["sh", "-c", "echo $OWN $RANK $WORLD_SIZE $CHECKPOINT_DIR; ls train.py; cat"]
    expected = f"yes 0 2 {laptop.folder('checkpoints', 'job/0')}\ntrain.py\ntyped"
    for user in (laptop, laptop.far):
        assert user("shell", "job/0", "--", *show, typed="typed").stdout == expected
    assert laptop("shell", "job/0", "--node", "n2", "--", "sh", "-c", "echo $RANK; exit 3", status=3).stdout == "1\n"
    laptop.write("../.ssh/config", laptop("shell", "job/0", "--ssh-config").stdout + "Host *\n User alice\n")
    assert laptop.shell("ssh", "lab-job-0", f"sh -c '{show[2]}'", typed="typed").stdout.endswith(expected)
    with laptop.terminal("ssh", "lab-job-0") as child:
        child.sendline("echo $OWN:$(tty)")
        child.expect("yes:/dev/pts/")
    laptop.far.write("../.bashrc")  # sftp cannot bear chatter, here as anywhere
    laptop.shell("scp", "train.py", "lab-job-0:copy.py")
    assert (laptop.folder("work", "job/0") / "copy.py").exists()
    other = ("-i", laptop.home / ".ssh/id_ed25519", "-oBatchMode=yes", "lab-job-0", "true")
    (laptop.home / ".config/computeai/ssh/id_ed25519").unlink()
    assert "Permission denied" in laptop.shell("ssh", *other, status=255).stderr


def test_on_the_login_node_the_url_outlasts_a_preemption(newcomer, world):
    user = newcomer.far
    with notebook(user, "--python", world.python) as session:

        def listing():
            return user.shell("curl", "-s", session["url"].replace("/lab", "/api/contents"), status=None).stdout

        assert "train.py" in listing()
        world.preempt(session["node"])
        until(lambda: len(user.status("notebook")["attempts"]) == 2 and "train.py" in listing())
