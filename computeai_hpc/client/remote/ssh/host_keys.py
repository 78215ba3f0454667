"""Read known_hosts as OpenSSH does: a name may have several keys of one type, one for each of its hosts."""

from fnmatch import fnmatchcase
from pathlib import Path

import paramiko

from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import SshSettings, list_known_hosts_files


class WrongHostKeyError(LoginError):
    """The host's key is revoked, or is not the expected one."""


def _matches_pattern(pattern: str, name: str) -> bool:
    if pattern.startswith("|1|"):  # The name is stored as a hash.
        return bool(paramiko.HostKeys.hash_host(name, pattern) == pattern)
    return fnmatchcase(name, pattern.lower().replace("[", "[[]"))


def _matches(patterns: list[str], name: str) -> bool:
    if not any(_matches_pattern(pattern, name) for pattern in patterns):
        return False
    return not any(_matches_pattern(pattern[1:], name) for pattern in patterns if pattern.startswith("!"))


def _describe(key: paramiko.PKey) -> str:
    return f"{key.get_name()} {key.fingerprint}"


class KnownHosts:
    """The keys that this machine knows for one host name."""

    def __init__(self, settings: SshSettings) -> None:
        host = settings["hostname"][0].lower()
        port = settings["port"][0]
        usual_name = host if port == "22" else f"[{host}]:{port}"
        self._name = settings.get("hostkeyalias", [usual_name])[0]
        self._policy = settings.get("stricthostkeychecking", ["ask"])[0]
        own_files = list_known_hosts_files(settings)
        self._file = own_files[0]
        self._keys: list[tuple[str, str]] = []
        self._revoked: list[str] = []
        for path in own_files + list_known_hosts_files(settings, "globalknownhostsfile"):
            if path.is_file():
                self._read(path)

    def _read(self, path: Path) -> None:
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            words = line.split()
            if len(words) > 3 and words[0] == "@revoked":
                self._revoked.append(words[3])
            elif len(words) > 2 and words[0][0] not in "#@" and _matches(words[0].split(","), self._name):
                self._keys.append((words[1], words[2]))

    def has_type(self, algorithm: str) -> bool:
        """Return whether a key is known that the host can prove with this algorithm."""
        wanted = "ssh-rsa" if algorithm.startswith("rsa-") else algorithm
        return any(kind == wanted for kind, _ in self._keys)

    def check(self, key: paramiko.PKey, prompter: Prompter, expected: list[str]) -> None:
        """Accept the host's key and remember it, or raise LoginError. `expected` are fingerprints from the site."""
        if key.get_base64() in self._revoked:
            title = f"the host key of {self._name} is revoked"
            raise WrongHostKeyError(title, f"It is {_describe(key)}.", "ask the site")
        if (key.get_name(), key.get_base64()) in self._keys:
            return
        if key.fingerprint not in expected:
            if self._keys or expected:
                raise self._refuse_other_key(key)
            self._confirm_first_key(key, prompter)
        self._remember(key)

    def _refuse_other_key(self, key: paramiko.PKey) -> WrongHostKeyError:
        problem = "has changed" if self._keys else "is not the one given"
        return WrongHostKeyError(
            f"the host key of {self._name} {problem}",
            f"It is now {_describe(key)}. Somebody may be listening in; nothing was sent.",
            "if the site publishes that key, `clusters add` again with --host-key and its fingerprint",
        )

    def _confirm_first_key(self, key: paramiko.PKey, prompter: Prompter) -> None:
        if self._policy in ("accept-new", "false", "no"):
            return
        question = f"{self._name} is not known yet. Its host key is {_describe(key)}.\nIs that what the site publishes?"
        if self._policy in ("true", "yes") or not prompter.confirm(question):
            raise LoginError(
                f"the host key of {self._name} was not accepted",
                f"It is {_describe(key)}.",
                f"--host-key {key.fingerprint}, if that is right",
            )

    def _remember(self, key: paramiko.PKey) -> None:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        line = f"{self._name} {key.get_name()} {key.get_base64()}\n"
        if self._file.is_file() and self._file.read_bytes()[-1:] not in (b"", b"\n"):
            line = f"\n{line}"
        with self._file.open("a", encoding="utf-8") as file:
            file.write(line)
