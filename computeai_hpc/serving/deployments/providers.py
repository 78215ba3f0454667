"""Outside channels, with their secrets and costs."""

import re
from urllib.parse import urlsplit

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments import router_files
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.routing import Protocol, Provider, Route
from computeai_hpc.storage.versions.records import Price, Repricing

_HOMES: dict[Protocol, str] = {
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


def _named_protocol(name: str) -> Protocol | None:
    return next((protocol for protocol in _HOMES if protocol == name.lower()), None)


def _address(name: str, protocol: Protocol, url: str | None, before: Provider | None) -> str:
    """Many providers speak a protocol, so only the name of its maker implies an address."""
    if url:
        return _url(url)
    if before and before.protocol == protocol:
        return before.url
    if _named_protocol(name) == protocol:
        return _HOMES[protocol]
    raise InputError(
        f"{name} needs an address",
        f"Its secret would go there, and only a provider named {protocol} is taken to be at {_HOMES[protocol]}.",
        f"computeai providers add {name} --protocol {protocol} --url URL",
    )


class Providers:
    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def all(self) -> list[ProviderStatus]:
        return list(map(_status, routing.read_all(self._site.workspace, Provider).values()))

    def _keep(self, provider: Provider) -> ProviderStatus:
        path = router_files.path_of(self._site, Provider, provider.name)
        files.replace(path, provider)  # The folder is private, so nobody can read it before the chmod.
        path.chmod(0o600)
        return _status(provider)

    @remote()
    def set(
        self, name: str, protocol: Protocol | None, url: str | None, secret: str, cost: Repricing
    ) -> ProviderStatus:
        """What is not said stays as it was. A damaged file is replaced."""
        before = router_files.if_whole(self._site, Provider, name)
        protocol = protocol or (before.protocol if before else _named_protocol(name)) or "openai"
        secret = secret.strip().removeprefix("\ufeff").removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]{0,4096}", secret):
            raise InputError("the secret has a space, a line break or another odd character", fix="paste only the key")
        address = _address(name, protocol, url, before)
        if not secret and before and before.url == address:
            secret = before.secret
        costs = before.costs if before else {}
        if cost != Repricing():
            costs["*"] = cost.over(costs.get("*"))
        return self._keep(Provider(name=name, protocol=protocol, url=address, secret=secret, costs=costs))

    @remote()
    def set_cost(self, name: str, model: str, cost: Repricing) -> ProviderStatus:
        provider = router_files.named(self._site, Provider, name)
        return self._keep(
            msgspec.structs.replace(provider, costs=provider.costs | {model: cost.over(provider.cost_of(model))})
        )

    @remote(once=True)
    def remove(self, name: str) -> ProviderStatus | None:
        """Return None for one whose file was damaged."""
        routes = routing.read_all(self._site.workspace, Route)
        if used := [r.name for r in routes.values() if any(t.is_provider and t.name == name for t in r.targets)]:
            raise InputError(f"{name} is in use by the route {used[0]}", fix=f"computeai routes rm {used[0]}")
        provider = router_files.remove(self._site, Provider, name)
        return _status(provider) if provider else None
