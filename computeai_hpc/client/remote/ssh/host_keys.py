"""known_hosts, as OpenSSH reads it: a name may have several keys of one type, one for each of its hosts."""

from fnmatch import fnmatchcase
from pathlib import Path

import paramiko

from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import Settings


class ChangedError(LoginError):
    pass


def _matches(patterns: list[str], name: str) -> bool:
    def fits(pattern: str) -> bool:
        if pattern.startswith("|1|"):
            return bool(paramiko.HostKeys.hash_host(name, pattern) == pattern)
        return fnmatchcase(name, pattern.lower().replace("[", "[[]"))

    return any(map(fits, patterns)) and not any(fits(pattern[1:]) for pattern in patterns if pattern.startswith("!"))


class KnownHosts:
    def __init__(self, settings: Settings) -> None:
        host, port = settings["hostname"][0].lower(), settings["port"][0]
        self._name = settings.get("hostkeyalias", [host if port == "22" else f"[{host}]:{port}"])[0]
        own, shared = (" ".join(settings.get(f"{whose}knownhostsfile", [])).split() for whose in ("user", "global"))
        self._file, self._policy = Path(own[0]).expanduser(), settings.get("stricthostkeychecking", ["ask"])[0]
        self._keys: list[tuple[str, str]] = []
        self._revoked: list[str] = []
        for path in (path for path in (Path(text).expanduser() for text in own + shared) if path.is_file()):
            for words in map(str.split, path.read_text(encoding="utf-8-sig", errors="replace").splitlines()):
                if len(words) > 3 and words[0] == "@revoked":
                    self._revoked.append(words[3])
                elif len(words) > 2 and words[0][0] not in "#@" and _matches(words[0].split(","), self._name):
                    self._keys.append((words[1], words[2]))

    def has_type(self, algorithm: str) -> bool:
        return any(kind == ("ssh-rsa" if algorithm.startswith("rsa-") else algorithm) for kind, _ in self._keys)

    def check(self, key: paramiko.PKey, asker: Prompter, expected: list[str]) -> None:
        """`expected` are fingerprints that the user has from the site."""
        shown = f"{key.get_name()} {key.fingerprint}"
        if key.get_base64() in self._revoked:
            raise ChangedError(f"the host key of {self._name} is revoked", f"It is {shown}.", "ask the site")
        if (key.get_name(), key.get_base64()) in self._keys:
            return
        if key.fingerprint not in expected:
            if self._keys or expected:
                detail = f"It is now {shown}. Somebody may be listening in; nothing was sent."
                fix = "if the site publishes that key, `clusters add` again with --host-key and its fingerprint"
                raise ChangedError(
                    f"the host key of {self._name} {'has changed' if self._keys else 'is not the one given'}",
                    detail,
                    fix,
                )
            question = f"{self._name} is not known yet. Its host key is {shown}.\nIs that what the site publishes?"
            if self._policy in ("true", "yes") or not (
                self._policy in ("accept-new", "false", "no") or asker.agrees(question)
            ):
                raise LoginError(
                    f"the host key of {self._name} was not accepted",
                    f"It is {shown}.",
                    f"--host-key {key.fingerprint}, if that is right",
                )
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_open = self._file.is_file() and self._file.read_bytes()[-1:] not in (b"", b"\n")
        with self._file.open("a", encoding="utf-8") as file:
            file.write("\n" * is_open + f"{self._name} {key.get_name()} {key.get_base64()}\n")
