"""Declare how a method of the client is called from a laptop. client/remote/rpc/ carries out the calls."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

Method = TypeVar("Method", bound=Callable[..., object])


class Declaration(NamedTuple):
    once: bool
    uploads: str | None
    downloads: str | None
    returns_secret: bool


def remote(
    *,
    once: bool = False,
    uploads: str | None = None,
    downloads: str | None = None,
    returns_secret: bool = False,
) -> Callable[[Method], Method]:
    """Declare that a laptop may call this method over SSH.

    once: A second run would not leave things as the first did, so a repeated call gets the first call's answer.
    uploads: This parameter names files on the laptop, which are sent first.
    downloads: This parameter names the laptop's folder that receives files.
    returns_secret: The answer may not be stored on the cluster, so the call is never repeated.
    """

    def declare(method: Method) -> Method:
        vars(method)["declaration"] = Declaration(once, uploads, downloads, returns_secret)
        return method

    return declare


def find_declaration(method: object) -> Declaration | None:
    """Return what `remote` has declared about a method, or None if a laptop may not call the method."""
    return getattr(method, "declaration", None)
