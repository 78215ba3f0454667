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

_DEFAULT_URLS: dict[Protocol, str] = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "zhipu": "https://open.bigmodel.cn/api/paas/v4",
}


class ProviderStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A provider as it may be shown, which is without its secret."""

    name: str
    protocol: str
    url: str
    has_secret: bool
    costs: dict[str, Price]


def _report(provider: Provider) -> ProviderStatus:
    return ProviderStatus(
        name=provider.name,
        protocol=provider.protocol,
        url=provider.url,
        has_secret=bool(provider.secret),
        costs=provider.costs,
    )


def _parse_url(typed: str) -> str:
    """Return a provider's base URL, given that or the URL of one of its routes."""
    url = re.sub(r"(/chat/completions|/messages)?/*$", "", typed.strip())
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or not re.fullmatch(r"[!-~]+", url) or re.search(r"[@?#]", url):
        detail = "It starts with https:// or http://, and has no login or query, since it is shown."
        raise InputError("--url cannot be used", detail, f"--url {_DEFAULT_URLS['openai']}")
    return url


def _find_protocol_named(name: str) -> Protocol | None:
    return next((protocol for protocol in _DEFAULT_URLS if protocol == name.lower()), None)


def _choose_url(name: str, protocol: Protocol, url: str | None, before: Provider | None) -> str:
    """Return a provider's URL. Many providers speak each protocol, so only its maker's name implies a URL."""
    if url:
        return _parse_url(url)
    if before and before.protocol == protocol:
        return before.url
    if _find_protocol_named(name) == protocol:
        return _DEFAULT_URLS[protocol]
    raise InputError(
        f"{name} needs an address",
        f"Its secret would go there, and only a provider named {protocol} is taken to be at {_DEFAULT_URLS[protocol]}.",
        f"computeai providers add {name} --protocol {protocol} --url URL",
    )


def _clean_secret(pasted: str) -> str:
    secret = pasted.strip().removeprefix("\ufeff").removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]{0,4096}", secret):
        raise InputError("the secret has a space, a line break or another odd character", fix="paste only the key")
    return secret


class Providers:
    """Adds, prices and removes the outside services to which a router may send requests."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def all(self) -> list[ProviderStatus]:
        return list(map(_report, routing.read_all(self._site.workspace, Provider).values()))

    def _store(self, provider: Provider) -> ProviderStatus:
        path = router_files.prepare_path(self._site, Provider, provider.name)
        files.replace(path, provider)  # The folder is private, so nobody can read it before the chmod.
        path.chmod(0o600)
        return _report(provider)

    @remote()
    def set(
        self, name: str, protocol: Protocol | None, url: str | None, secret: str, cost: Repricing
    ) -> ProviderStatus:
        """Add or change a provider. What is not given stays as it was, and a damaged file is replaced."""
        before = router_files.read_if_whole(self._site, Provider, name)
        if not protocol:
            protocol = before.protocol if before else _find_protocol_named(name) or "openai"
        secret = _clean_secret(secret)
        address = _choose_url(name, protocol, url, before)
        if not secret and before and before.url == address:
            secret = before.secret
        costs = before.costs if before else {}
        if cost != Repricing():
            costs["*"] = cost.over(costs.get("*"))
        return self._store(Provider(name=name, protocol=protocol, url=address, secret=secret, costs=costs))

    @remote()
    def set_cost(self, name: str, model: str, cost: Repricing) -> ProviderStatus:
        """Set what a provider charges for the models that match a pattern."""
        provider = router_files.find(self._site, Provider, name)
        costs = provider.costs | {model: cost.over(provider.find_cost(model))}
        return self._store(msgspec.structs.replace(provider, costs=costs))

    @remote(once=True)
    def remove(self, name: str) -> ProviderStatus | None:
        """Remove a provider that no route uses. Return the provider, or None if its file was damaged."""
        for route in routing.read_all(self._site.workspace, Route).values():
            if any(target.is_provider and target.name == name for target in route.targets):
                raise InputError(f"{name} is in use by the route {route.name}", fix=f"computeai routes rm {route.name}")
        provider = router_files.remove(self._site, Provider, name)
        return _report(provider) if provider else None
