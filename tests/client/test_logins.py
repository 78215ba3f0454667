import json
import re

import pytest

from tests.client.world import CODES, PASSWORD
from tests.support import until

ADD = ("clusters", "add", "lab")


def test_from_nothing_through_a_jump_host_into_tcsh(world):
    laptop = world.newcomer("/bin/tcsh", is_installed=False)
    laptop.write("../.ssh/config", "Include more\n")
    laptop.write("../.ssh/more", "Host big\n HostName inner\n ProxyJump gate\nHost *\n User alice\n")
    said = laptop.converse([*ADD, "big"], (world.fingerprint("jump"), "yes"), (world.fingerprint(), "y"))
    assert "Added lab: Slurm" in said and str(laptop.far.scratch) in said
    assert laptop.json("run", "--wait", "--name", "job", "train.py")["state"] == "COMPLETED"
    assert laptop.far.status()["state"] == "COMPLETED"
    assert laptop.shell("ls", laptop.far.home, status=2) and laptop.far.shell("ls", laptop.home, status=2)
    until(
        lambda: (
            "--agent" not in world.admin("ps", "-ww", "-o", "args=", "-p", ",".join(map(str, world.processes("login"))))
        )
    )


def test_host_keys(newcomer, world):
    assert world.fingerprint() in newcomer(*ADD, "cluster", status=3).stderr  # with nobody to ask
    assert "not accepted" in newcomer.converse([*ADD, "cluster"], ("[y/N]", ""), status=3)
    newcomer.add()
    newcomer.shell("ssh-keygen", "-H")
    newcomer.shell("ssh", "-oBatchMode=yes", "cluster", "true")
    assert newcomer.json("jobs") == []
    newcomer.write("../.ssh/known_hosts", "cluster " + (world.root / "jump.key.pub").read_text())
    before = world.logins()
    assert "has changed" in newcomer.converse(["jobs"], status=3) and world.logins() == before


def test_a_name_for_several_hosts(newcomer, world):
    """Whichever comes first, the one whose key is known is used; and both may be known."""
    newcomer.add(host="pool")
    lines = ["pool " + (world.root / f"{host}.key.pub").read_text() for host in ("login", "jump", "authority")]
    for known, status in ((lines[:1], 0), (lines[1:2], 0), (lines[::-1], 0), (lines[2:], 3)):
        newcomer.write("../.ssh/known_hosts", "".join(known))
        newcomer("data", "list", status=status)


@pytest.mark.parametrize("host", ["cluster", "cluster:2223"], ids=["questions", "password"])
def test_a_password_is_kept_only_in_the_keyring_and_only_if_wanted(newcomer, world, host):
    (newcomer.far.home / ".ssh/authorized_keys").unlink()
    env = {"PYTHON_KEYRING_BACKEND": "keyrings.alt.file.PlaintextKeyring"}
    add = [*ADD, host, "--host-key", world.fingerprint()]
    newcomer.converse(add, ("Password", "wrong"), ("Password", PASSWORD), ("keyring?", "n"), env=env)
    assert "no terminal" in newcomer("jobs", env=env, status=3).stderr
    newcomer.converse(["jobs"], ("Password", PASSWORD), env=env)
    newcomer.converse(add, ("Password", PASSWORD), ("keyring?", "y"), env=env)
    assert newcomer.json("jobs", env=env) == []
    assert not any(PASSWORD.encode() in path.read_bytes() for path in newcomer.home.rglob("*") if path.is_file())
    newcomer("clusters", "rm", "lab", env=env)
    assert "alice" not in next(newcomer.home.rglob("keyring_pass.cfg")).read_text()


def test_a_passphrase_and_an_agent(newcomer, world):
    key = newcomer.home / ".ssh/id_ed25519"
    newcomer.shell(
        "ssh-agent",
        "sh",
        "-c",
        f"ssh-add && mv {key} {key}.away && computeai clusters add lab cluster --host-key {world.fingerprint()}",
    )
    newcomer.shell("sh", "-c", f"mv {key}.away {key} && ssh-keygen -p -N 'long phrase' -f {key}")
    assert "No jobs" in newcomer.converse(["jobs"], ("Passphrase", "wrong"), ("Passphrase", "long phrase"))


def test_mfa_by_paramiko_and_once_by_the_systems_ssh(newcomer, world):
    said = newcomer.converse(
        [*ADD, "alice@cluster:2222", "--host-key", world.fingerprint()], ("One-time password", CODES[0])
    )
    assert "--ssh system" in said
    newcomer.converse([*ADD, "alice@cluster:2222", "--ssh", "system"], ("One-time password", CODES[1]))
    before = world.logins()
    assert newcomer.json("run", "--wait", "train.py")["state"] == "COMPLETED" and len(newcomer.json("jobs")) == 1
    assert world.logins() == before


def test_a_certificate_goes_by_the_systems_ssh(newcomer, world):
    (newcomer.far.home / ".ssh/authorized_keys").unlink()
    world.admin(
        "ssh-keygen",
        "-s",
        f"{world.root}/authority.key",
        "-I",
        "a",
        "-n",
        "alice",
        f"{newcomer.home}/.ssh/id_ed25519.pub",
    )
    newcomer.converse([*ADD, "cluster"], ("continue connecting", "yes"))
    assert newcomer.json("clusters")[0]["ssh"] == "system" and newcomer.json("jobs") == []


def test_python_through_a_module(newcomer, world):
    far = newcomer.far
    assert "no Python 3.11" in newcomer.add("--python", "/bin/true", status=1).stderr
    # Programs that are on PATH and fail, as on a cluster whose own Python is too old.
    for name in ("python", "python3", *(f"python3.{minor}" for minor in range(11, 15))):
        far.write(f"../old/{name}").unlink()
        (far.home / "old" / name).symlink_to("/bin/false")
    far.write("../.bashrc", "export PATH=$HOME/old:$PATH\n")
    profile = (far.home / ".bash_profile").read_text() + ". ~/.bashrc; export MODULEPATH=$HOME/modules\n"
    far.write("../.bash_profile", profile)
    assert "no Python 3.11" in newcomer.add(status=1).stderr
    far.write(
        "../modules/python/3.11",
        "#%Module\nprepend-path PATH /usr/bin\nprepend-path PATH /usr/lib/../bin\nsetenv LD_LIBRARY_PATH /opt/lib\n",
    )
    newcomer.add()
    assert "/opt/lib" in newcomer("run", "-f", "sh", "-c", "echo $LD_LIBRARY_PATH").stdout


def test_a_cluster_that_is_down_holds_up_no_other(laptop, world):
    laptop.run("--wait", "true")
    saved = json.loads((path := laptop.home / ".config/computeai/clusters.json").read_text())
    saved["clusters"] = {"down": saved["clusters"]["lab"] | {"name": "down", "port": 2224}} | saved["clusters"]
    path.write_text(json.dumps(saved))
    silent = "import socket, time; s = socket.create_server(('', 2224)); print(flush=True); time.sleep(60)"
    with laptop.far.start("python3", "-c", silent) as server:
        server.stdout.readline()
        with laptop.start("computeai", "jobs", "--all-clusters") as process:
            assert re.match(r"lab:\nNAME.*\njob +COMPLETED", "".join(process.stdout.readline() for _ in range(3)))
            assert process.poll() is None
            with laptop.terminal("computeai") as screen:
                screen.expect("COMPLETED|completed")
                screen.send("0")
                screen.expect("no job waits")
                server.kill()
                screen.expect("UNREACHABLE")
            assert process.wait() == 3 and "down" in process.stderr.read()
    assert [job["cluster"] for job in laptop.json("jobs", "--all-clusters", status=3)] == ["lab"]
    laptop("clusters", "use", "here")
    assert (
        "Try: lab" in laptop("--cluster", "lap", "jobs", status=2).stderr
        and len(json.loads(laptop("--cluster", "lab", "jobs", "--json").stdout)) == 1
    )
