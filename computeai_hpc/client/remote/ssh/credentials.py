"""Log in with paramiko: by agent, key, password or the server's own questions, in as many steps as it wants."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm

from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import Settings

_SERVICE = "computeai"
_TRIES = 3
# For as long as this process lives, so that it can reconnect by itself.
_passwords: dict[str, str] = {}
_unlocked: dict[Path, paramiko.PKey] = {}


def account_of(settings: Settings) -> str:
    return f"{settings['user'][0]}@{settings['hostname'][0]}:{settings['port'][0]}"


def forget_password(account: str) -> None:
    import keyring

    _passwords.pop(account, None)
    with suppress(keyring.errors.KeyringError):
        keyring.delete_password(_SERVICE, account)


class Login:
    def __init__(
        self, transport: paramiko.Transport, settings: Settings, asker: Prompter, offers_keyring: bool
    ) -> None:
        self._transport, self._settings, self._asker, self._offers_keyring = transport, settings, asker, offers_keyring
        self._user, self._account = settings["user"][0], account_of(settings)
        self._methods: list[str] = []
        self._password: str | None = None  # the one that was sent last
        self._is_typed = False
        self._unanswered: BaseException | None = None

    def run(self) -> None:
        ways = {"publickey": self._by_key, "keyboard-interactive": self._by_questions, "password": self._by_password}
        self._try(lambda: self._transport.auth_none(self._user))
        spent = set[str]()
        while not self._transport.is_authenticated():
            if (method := next((name for name in ways if name in self._methods and name not in spent), None)) is None:
                fix = "`clusters add` with --ssh system, if plain ssh gets in"
                raise LoginError(f"{self._account} refuses the login", f"It accepts: {', '.join(self._methods)}.", fix)
            if not ways[method]():
                spent |= (
                    {method}
                    if method == "publickey" or self._password is None
                    else {"password", "keyboard-interactive"}
                )
        if self._password is not None:
            _passwords[self._account] = self._password
            self._offer_to_keep(self._password)

    def _try(self, attempt: Callable[[], list[str]]) -> bool:
        try:
            self._methods = attempt()
        except paramiko.BadAuthenticationType as refusal:
            self._methods = list(refusal.allowed_types)
        except (paramiko.SSHException, EOFError):
            if self._unanswered:
                raise self._unanswered from None
            if not self._transport.is_active():
                raise LoginError(
                    f"{self._account} hung up during the login",
                    fix="IdentitiesOnly in ~/.ssh/config, if you have many keys",
                ) from None
        else:
            return True
        return False

    def _keys(self) -> Iterator[paramiko.PKey]:
        paths = [
            path
            for path in (Path(text).expanduser() for text in self._settings.get("identityfile", []))
            if path.is_file()
        ]
        public = "".join(
            pub.read_text(errors="replace")
            for path in paths
            if (pub := path.with_suffix(path.suffix + ".pub")).is_file()
        )
        held = []
        with suppress(paramiko.SSHException, OSError):
            held = list(paramiko.Agent().get_keys()) if "SSH_AUTH_SOCK" in os.environ else []
        is_choosy = self._settings.get("identitiesonly") == ["yes"]
        named = [key for key in held if key.get_base64() in public]
        yield from named + [key for key in held if key not in named and not is_choosy]
        for path in sorted(paths, key=lambda path: self._load(path, None) is None):  # those that need no question first
            key = self._load(path, None)
            for _ in range(
                _TRIES if key is None and self._asker.can_ask and b"PRIVATE KEY" in path.read_bytes() else 0
            ):
                if not (phrase := self._asker.secret(f"Passphrase of {path} (empty skips it):")) or (
                    key := self._load(path, phrase)
                ):
                    break
            yield from filter(None, [key])

    @staticmethod
    def _load(path: Path, phrase: str | None) -> paramiko.PKey | None:
        if path not in _unlocked:
            # The last two are for a security key, and for ciphers that only OpenSSH knows.
            with suppress(
                paramiko.SSHException,
                paramiko.UnknownKeyType,
                ValueError,
                TypeError,
                OSError,
                KeyError,
                UnsupportedAlgorithm,
            ):
                _unlocked[path] = paramiko.PKey.from_path(path, phrase.encode() if phrase else None)
        return _unlocked.get(path)

    def _by_key(self) -> bool:
        return any(self._try(lambda: self._transport.auth_publickey(self._user, key)) for key in self._keys())  # noqa: B023

    def _next_password(self, question: str) -> str:
        import keyring

        known = _passwords.get(self._account)
        with suppress(keyring.errors.KeyringError):
            known = known or keyring.get_password(_SERVICE, self._account)
        self._is_typed = known is None or self._password is not None
        if (
            self._is_typed and known == self._password is not None
        ):  # a stale one, sent by every command, would lock the account
            forget_password(self._account)
        self._password = self._asker.secret(question) if self._is_typed else str(known)
        return self._password

    def _by_password(self) -> bool:
        question = f"Password of {self._account}:"
        return any(
            self._try(lambda: self._transport.auth_password(self._user, self._next_password(question), fallback=False))
            for _ in range(_TRIES)
        )

    def _answer(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        """Called in paramiko's own thread."""
        answers, lead = [], "".join(f"{text}\n" for text in (title, instructions) if text)
        try:
            for prompt, echo in prompts:
                is_password = re.fullmatch(r"(?i)(\S+'s )?password( for \S+)?:?", prompt.strip())
                ask = self._next_password if is_password else self._asker.text if echo else self._asker.secret
                answers.append(ask(f"{lead}({self._account}) {prompt}"))
        except LoginError as error:
            self._unanswered = error
            raise EOFError from None
        return answers

    def _by_questions(self) -> bool:
        return any(self._try(lambda: self._transport.auth_interactive(self._user, self._answer)) for _ in range(_TRIES))

    def _offer_to_keep(self, password: str) -> None:
        import keyring

        has_keyring = self._offers_keyring and self._is_typed and keyring.get_keyring().priority > 0
        if has_keyring and self._asker.agrees("Keep this password in the system's keyring?"):
            with suppress(keyring.errors.KeyringError):
                keyring.set_password(_SERVICE, self._account, password)
