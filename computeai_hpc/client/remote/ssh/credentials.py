"""Log in with paramiko: by agent, key, password or the server's own questions, in as many steps as the server wants."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm

from computeai_hpc.client.remote.ssh.prompts import LoginError, Prompter
from computeai_hpc.client.remote.ssh.transports import SshSettings, list_identity_files
from computeai_hpc.common import log

_KEYRING_SERVICE = "computeai"
_TRIES = 3
_PASSWORD_PROMPT = re.compile(r"(?i)(\S+'s )?password( for \S+)?:?")
_UNREADABLE_KEY = (
    paramiko.SSHException,
    paramiko.UnknownKeyType,
    ValueError,
    TypeError,
    OSError,
    KeyError,  # This is raised for a security key.
    UnsupportedAlgorithm,  # This is raised for a cipher that only OpenSSH knows.
)
# These are kept for as long as this process lives, so that it can reconnect by itself.
_passwords: dict[str, str] = {}
_unlocked_keys: dict[Path, paramiko.PKey] = {}


def name_account(settings: SshSettings) -> str:
    """Return USER@HOST:PORT, under which a password is kept."""
    return f"{settings['user'][0]}@{settings['hostname'][0]}:{settings['port'][0]}"


def forget_password(account: str) -> None:
    """Delete the account's password from this process and from the system's keyring."""
    import keyring

    _passwords.pop(account, None)
    with log.on_error("no password was deleted from the keyring", keyring.errors.KeyringError):
        keyring.delete_password(_KEYRING_SERVICE, account)


def _recall_password(account: str) -> str | None:
    import keyring

    if _passwords.get(account):
        return _passwords[account]
    with log.on_error("the keyring cannot be read", keyring.errors.KeyringError):
        return keyring.get_password(_KEYRING_SERVICE, account)
    return _passwords.get(account)


def load_key(path: Path, passphrase: str | None) -> paramiko.PKey | None:
    """Return the private key in a file, or None if the passphrase is wrong or paramiko cannot read the file."""
    if path not in _unlocked_keys:
        try:
            _unlocked_keys[path] = paramiko.PKey.from_path(path, passphrase.encode() if passphrase else None)
        except _UNREADABLE_KEY as error:
            log.debug("%s cannot be loaded: %s", path, type(error).__name__)
    return _unlocked_keys.get(path)


def _list_agent_keys() -> list[paramiko.PKey]:
    if "SSH_AUTH_SOCK" in os.environ:
        with log.on_error("ssh-agent does not answer", paramiko.SSHException, OSError):
            return list(paramiko.Agent().get_keys())
    return []


def _read_public_keys(paths: list[Path]) -> str:
    public_files = [path.with_suffix(path.suffix + ".pub") for path in paths]
    return "".join(path.read_text(errors="replace") for path in public_files if path.is_file())


class Login:
    """One login to a host whose key has been checked."""

    def __init__(
        self, transport: paramiko.Transport, settings: SshSettings, prompter: Prompter, offers_keyring: bool
    ) -> None:
        self._transport = transport
        self._settings = settings
        self._prompter = prompter
        self._offers_keyring = offers_keyring
        self._user = settings["user"][0]
        self._account = name_account(settings)
        self._accepted_methods: list[str] = []
        self._last_password: str | None = None
        self._password_was_typed = False
        self._prompt_error: LoginError | None = None

    def run(self) -> None:
        """Log in, or raise LoginError."""
        untried = {
            "publickey": self._try_keys,
            "keyboard-interactive": self._try_questions,
            "password": self._try_password,
        }
        self._attempt(partial(self._transport.auth_none, self._user))  # The refusal lists the server's methods.
        while not self._transport.is_authenticated():
            method = next((name for name in untried if name in self._accepted_methods), None)
            if method is None:
                raise LoginError(
                    f"{self._account} refuses the login",
                    f"It accepts: {', '.join(self._accepted_methods)}.",
                    "`clusters add` with --ssh system, if plain ssh gets in",
                )
            if untried[method]():
                continue
            del untried[method]
            if method != "publickey" and self._last_password is not None:  # The other would ask for the same password.
                untried.pop("password", None)
                untried.pop("keyboard-interactive", None)
        if self._last_password is not None:
            _passwords[self._account] = self._last_password
            self._offer_to_keep(self._last_password)

    def _attempt(self, authenticate: Callable[[], list[str]]) -> bool:
        """Return whether the server accepts this step, and note the methods that may follow."""
        try:
            self._accepted_methods = authenticate()
        except paramiko.BadAuthenticationType as refusal:
            self._accepted_methods = list(refusal.allowed_types)
            return False
        except (paramiko.SSHException, EOFError):
            if self._prompt_error:
                raise self._prompt_error from None
            if not self._transport.is_active():
                fix = "IdentitiesOnly in ~/.ssh/config, if you have many keys"
                raise LoginError(f"{self._account} hung up during the login", fix=fix) from None
            return False
        return True

    def _offer_keys(self) -> Iterator[paramiko.PKey]:
        """Yield the agent's keys, then the files' that need no passphrase, and only then ask for passphrases."""
        paths = [path for path in list_identity_files(self._settings) if path.is_file()]
        yield from self._choose_agent_keys(paths)
        for path in sorted(paths, key=lambda path: load_key(path, None) is None):
            key = load_key(path, None) or self._unlock(path)
            if key:
                yield key

    def _choose_agent_keys(self, identity_files: list[Path]) -> list[paramiko.PKey]:
        """Return the agent's keys, with those first that the settings name."""
        public_keys = _read_public_keys(identity_files)
        held = _list_agent_keys()
        named = [key for key in held if key.get_base64() in public_keys]
        if self._settings.get("identitiesonly") == ["yes"]:
            return named
        return named + [key for key in held if key not in named]

    def _unlock(self, path: Path) -> paramiko.PKey | None:
        if not self._prompter.can_ask or b"PRIVATE KEY" not in path.read_bytes():
            return None
        for _ in range(_TRIES):
            passphrase = self._prompter.ask_secret(f"Passphrase of {path} (empty skips it):")
            if not passphrase:
                return None
            if key := load_key(path, passphrase):
                return key
        return None

    def _try_keys(self) -> bool:
        authenticate = partial(self._transport.auth_publickey, self._user)
        return any(self._attempt(partial(authenticate, key)) for key in self._offer_keys())

    def _next_password(self, question: str) -> str:
        """Return the kept password for the first try, and ask the user after that."""
        known = _recall_password(self._account)
        if known is not None and self._last_password is None:
            self._password_was_typed = False
            self._last_password = known
            return known
        if known is not None and known == self._last_password:
            # A stale password, sent by every command, would lock the account.
            forget_password(self._account)
        self._password_was_typed = True
        self._last_password = self._prompter.ask_secret(question)
        return self._last_password

    def _try_password(self) -> bool:
        def authenticate() -> list[str]:
            password = self._next_password(f"Password of {self._account}:")
            return list(self._transport.auth_password(self._user, password, fallback=False))

        return any(self._attempt(authenticate) for _ in range(_TRIES))

    def _answer_questions(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        """Answer the server's questions. This runs in paramiko's own thread, so an error is kept for `_attempt`."""
        heading = "".join(f"{text}\n" for text in (title, instructions) if text)
        try:
            return [self._answer(heading, prompt, is_echoed) for prompt, is_echoed in prompts]
        except LoginError as error:
            self._prompt_error = error
            raise EOFError from None

    def _answer(self, heading: str, prompt: str, is_echoed: bool) -> str:
        question = f"{heading}({self._account}) {prompt}"
        if _PASSWORD_PROMPT.fullmatch(prompt.strip()):
            return self._next_password(question)
        if is_echoed:
            return self._prompter.ask_text(question)
        return self._prompter.ask_secret(question)

    def _try_questions(self) -> bool:
        authenticate = partial(self._transport.auth_interactive, self._user, self._answer_questions)
        return any(self._attempt(authenticate) for _ in range(_TRIES))

    def _offer_to_keep(self, password: str) -> None:
        import keyring

        can_keep = self._offers_keyring and self._password_was_typed and keyring.get_keyring().priority > 0
        if can_keep and self._prompter.confirm("Keep this password in the system's keyring?"):
            with log.on_error("the keyring has not taken the password", keyring.errors.KeyringError):
                keyring.set_password(_KEYRING_SERVICE, self._account, password)
