"""Outside channels, with their secrets and costs."""

import re
from typing import get_args
from urllib.parse import urlsplit

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.gateway.language import routing
from computeai_hpc.gateway.language.routing import Protocol, Provider, Route
from computeai_hpc.serving import router_files
from computeai_hpc.sites.site import Site
from computeai_hpc.store.records import Price, Repricing
from computeai_hpc.workspace import files

_HOMES = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "zhipu": "https://open.bigmodel.cn/api/paas/v4",
}


class ProviderStatus(msgspec.Struct, frozen=True, kw_only=True):
    """All but the secret."""

    name: str
    protocol: str
    url: str
    has_secret: bool
    costs: dict[str, Price]


def _status(one: Provider) -> ProviderStatus:
    return ProviderStatus(
        name=one.name, protocol=one.protocol, url=one.url, has_secret=bool(one.secret), costs=one.costs
    )


def _url(typed: str) -> str:
    url = re.sub(r"(/chat/completions|/messages)?/*$", "", typed.strip())
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or not re.fullmatch(r"[!-~]+", url) or re.search(r"[@?#]", url):
        detail = "It starts with https:// or http://, and has no login or query, since it is shown."
        raise InputError("--url cannot be used", detail, f"--url {_HOMES['openai']}")
    return url


class Providers:
    def __init__(self, site: Site) -> None:
        self._site = site

    def all(self) -> list[ProviderStatus]:
        return list(map(_status, routing.read_all(self._site.workspace, Provider).values()))

    def _keep(self, provider: Provider) -> ProviderStatus:
        files.replace(
            path := router_files.path_of(self._site, Provider, provider.name), provider
        )  # in a private folder
        path.chmod(0o600)
        return _status(provider)

    def set(
        self, name: str, protocol: Protocol | None, url: str | None, secret: str, cost: Repricing
    ) -> ProviderStatus:
        """What is not said stays as it was."""
        before = routing.read_all(self._site.workspace, Provider).get(name)
        named = next((one for one in get_args(Protocol) if one == name.lower()), None)
        if not (protocol := protocol or (before and before.protocol) or named or ("openai" if url else None)):
            raise InputError(f"{name} needs an address or a protocol", fix="--url URL, or --protocol anthropic")
        if not re.fullmatch(r"[!-~]{0,4096}", secret := secret.strip().removeprefix("\ufeff").removeprefix("Bearer ")):
            raise InputError("the secret has a space, a line break or another odd character", fix="paste only the key")
        address = _url(url) if url else before.url if before and before.protocol == protocol else _HOMES[protocol]
        secret = secret or (before.secret if before and before.url == address else "")
        costs = before.costs if before else {}
        costs |= {"*": cost.over(costs.get("*"))} if cost != Repricing() else {}
        return self._keep(Provider(name=name, protocol=protocol, url=address, secret=secret, costs=costs))

    def set_cost(self, name: str, model: str, cost: Repricing) -> ProviderStatus:
        provider = router_files.named(self._site, Provider, name)
        return self._keep(
            msgspec.structs.replace(provider, costs=provider.costs | {model: cost.over(provider.cost_of(model))})
        )

    def remove(self, name: str) -> ProviderStatus:
        provider, routes = router_files.named(self._site, Provider, name), routing.read_all(self._site.workspace, Route)
        if used := [r.name for r in routes.values() if any(t.is_provider and t.name == name for t in r.targets)]:
            raise InputError(f"{name} is in use by the route {used[0]}", fix=f"computeai routes rm {used[0]}")
        router_files.path_of(self._site, Provider, name).unlink(missing_ok=True)
        return _status(provider)
