"""The test cluster with real OpenSSH servers, a jump host, and a laptop that has no route to the nodes.

The laptop's user has another uid and a private home, so neither side can read the other's files.
"""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pexpect

from tests.cluster.lab import USERS, Lab
from tests.support import User, until

LAPTOP_UID = 61003
PASSWORD = "open sesame"
CODES = ("755224", "287082", "359152", "969429")  # RFC 4226's, for the secret below
_OTP_SECRET = b"12345678901234567890".hex()
_NAMES = {"10.215.0.1": "cluster pool", "10.216.0.1": "gate pool", "10.214.0.10": "inner"}
_PAM = "auth required {}\naccount required pam_permit.so\nsession required pam_permit.so\n"
_CHATTER = "echo 'Welcome. @@computeai is not a command'; printf 'quota: 91%%'; echo careful >&2\n"


class World(Lab):
    HOSTS = (*Lab.HOSTS, "jump", "laptop")

    def _make_network(self):
        super()._make_network()
        for near, far, name, addresses in (
            ("login", "laptop", "wan", ("10.215.0.1", "10.215.0.2")),
            ("jump", "laptop", "dmz", ("10.216.0.1", "10.216.0.2")),
            ("login", "jump", "lan", (None, "10.214.0.30")),
        ):
            self.ip(near, f"link add {name} type veth peer name {name} netns {self._namespace(far)}")
            for host, address in zip((near, far), addresses, strict=True):
                self.ip(host, f"addr add {address}/24 dev {name}" if address else f"link set {name} master eth0")
                self.ip(host, f"link set {name} up")
                self.ip(host, "link set lo up")

    def command(self, *argv, host="login"):
        without_slurm = ("sh", "-c", 'mount --bind /dev/null /usr/bin/sbatch && exec "$@"', "sh")
        return super().command(*without_slurm * (host == "laptop"), *argv, host=host)

    def start_node(self, node):
        # An sshd without root needs its terminals to be of the tty group already.
        script = "mount -t devpts -o gid=5,mode=620,ptmxmode=666 pts /dev/pts && mount --bind /dev/pts/ptmx /dev/ptmx"
        script += ' && exec "$@"'
        self.start_daemon("sh", "-c", script, "sh", "slurmd", "-N", node, host=f"node{node[1]}")

    def _start(self):
        super()._start()
        root = self.root
        with (root / "hosts").open("a") as hosts:
            hosts.writelines(f"{address} {names}\n" for address, names in _NAMES.items())
        self._accounts = re.sub(r"(?m)^(alice|carol):.*\n", "", (root / "passwd").read_text())
        self._hash = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
        (root / "banner").write_text("Authorised use only\n")
        (root / "installed").mkdir()
        os.chown(root / "installed", USERS["alice"], USERS["alice"])
        for name in ("login", "jump", "authority"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / f"{name}.key"], check=True)
        self._start_sshd("login", 22, "pam_unix.so")
        self._start_sshd("jump", 22, "pam_unix.so")
        self._start_sshd(
            "login",
            2222,
            f"pam_oath.so usersfile={root}/otp window=5",
            "AuthenticationMethods=publickey,keyboard-interactive",
        )
        self._start_sshd(
            "login", 2223, "pam_unix.so", "KbdInteractiveAuthentication=no", "AllowTcpForwarding=no", "MaxSessions=1"
        )

    def _start_sshd(self, host, port, module, *options):
        (pam := self.root / f"pam-{host}-{port}").mkdir()
        (pam / "sshd").write_text(_PAM.format(module))
        pid, log = self.root / f"sshd-{host}-{port}.pid", self.root / "log/sshd.log"
        usual = (
            f"HostKey={self.root}/{host}.key",
            f"PidFile={pid}",
            f"Banner={self.root}/banner",
            f"TrustedUserCAKeys={self.root}/authority.key.pub",
        )
        flags = [
            f"-o{option}"
            for option in (*options, *usual, "UsePAM=yes", "StrictModes=no", "Subsystem=sftp internal-sftp")
        ]
        script = f'mount -t tmpfs run /run && mkdir /run/sshd && mount --bind {pam} /etc/pam.d && exec "$@"'
        self.start_daemon(
            "sh", "-c", script, "sh", "/usr/sbin/sshd", "-D", "-f/dev/null", f"-p{port}", f"-E{log}", *flags, host=host
        )
        until(pid.exists)

    def fingerprint(self, host="login"):
        return subprocess.check_output(["ssh-keygen", "-lf", self.root / f"{host}.key.pub"], text=True).split()[1]

    def logins(self):
        return (self.root / "log/sshd.log").read_text().count("Accepted ")

    def cut(self):
        """Every connection of alice's ends at once, as when a login node's sshd is killed."""
        pids = ",".join(map(str, self.processes("login")))
        lines = subprocess.run(
            ["ps", "-o", "pid=,args=", "-p", pids], capture_output=True, text=True
        ).stdout.splitlines()
        self.kill(found := [int(line.split()[0]) for line in lines if "sshd: alice" in line])
        return found

    def newcomer(self, shell="/bin/bash", is_installed=True):
        """A laptop with a key, whose `far` is the same person's account on the cluster."""
        places = [Path(tempfile.mkdtemp(dir=self.root / "home")) for _ in range(2)]
        far, laptop = User(places[0], self, USERS["alice"]), Laptop(places[1], self, LAPTOP_UID, "laptop")
        accounts = (("alice", far, shell), ("carol", laptop, "/bin/sh"))
        lines = (f"{name}:{self._hash}:{user.uid}:{user.uid}::{user.home}:{own}\n" for name, user, own in accounts)
        (self.root / "passwd").write_text(self._accounts + "".join(lines))
        (self.root / "otp").write_text(f"HOTP alice - {_OTP_SECRET}\n")
        laptop.far = far
        wheels = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{self.checkout}/.venv/wheels"}
        laptop.environ = {
            "HOME": str(laptop.home),
            "LANG": "C.UTF-8",
            "PATH": laptop.environ["PATH"],
            "TERM": "xterm",
            **wheels,
        }
        laptop.write("../.ssh/config", "User alice\n")
        laptop.shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", laptop.home / ".ssh/id_ed25519")
        far.write("../.ssh/authorized_keys", (laptop.home / ".ssh/id_ed25519.pub").read_text())
        far.write(
            "../.bash_profile", f"export SLURM_CONF={self.environ['SLURM_CONF']} SCRATCH={far.scratch}\n{_CHATTER}"
        )
        far.write("../.bashrc", _CHATTER)
        far.write("../.cshrc", "echo Welcome\n")
        if is_installed:  # by an earlier test, which saves this one ten seconds
            (far.home / ".local/share/computeai").mkdir(parents=True)
            (far.home / ".local/share/computeai/remote").symlink_to(self.root / "installed")
            far.own()
        return laptop


class Laptop(User):
    def add(self, *argv, name="lab", host="cluster", **options):
        return self("clusters", "add", name, host, "--host-key", self.lab.fingerprint(), *argv, **options)

    @contextmanager
    def terminal(self, *argv, env=None):
        program, *words = self.command(*argv)
        child = pexpect.spawn(
            program, words, env=self.environ | (env or {}), cwd=self.project, encoding="utf-8", timeout=120
        )
        try:
            yield child
        finally:
            child.close(force=True)

    def converse(self, argv, *turns, status=0, env=None):
        """Each turn is a question that must come, and its answer. Gives what follows the last."""
        with self.terminal("computeai", *argv, env=env) as child:
            for question, answer in turns:
                child.expect_exact(question)
                child.sendline(answer)
            child.expect(pexpect.EOF)
            assert child.wait() == status, child.before
            return child.before
