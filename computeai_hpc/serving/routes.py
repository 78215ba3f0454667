"""Providers and routes. A router sees a change within a second."""

import math
import re
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import msgspec

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.gateway.language import routing
from computeai_hpc.gateway.language.routing import Protocol, Provider, Route, Target
from computeai_hpc.gateway.records import Record
from computeai_hpc.serving import folders
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import slug
from computeai_hpc.spec.units import parse_duration
from computeai_hpc.store.records import Price, Repricing
from computeai_hpc.workspace import files

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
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


def _file(site: Site, kind: type[Record], name: str) -> Path:
    if not _NAME.fullmatch(name):
        detail = "A name has up to 48 letters, digits and . _ -, and starts with a letter or digit."
        raise InputError(f"{name!r} cannot be a {kind.__name__.lower()}'s name", detail, slug(name))
    (folder := routing.folder_of(site.settle(), kind)).mkdir(mode=0o700, exist_ok=True)
    return folder / f"{name}.json"


def _one(site: Site, kind: type[routing.R], name: str) -> routing.R:
    if name not in (every := routing.read_all(site.workspace, kind)):
        noun = kind.__name__.lower()
        raise InputError(f'there is no {noun} "{name}"', fix=nearest(name, every) or f"computeai {noun}s")
    return every[name]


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
        files.replace(path := _file(self._site, Provider, provider.name), provider)  # in a private folder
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
        provider = _one(self._site, Provider, name)
        return self._keep(
            msgspec.structs.replace(provider, costs=provider.costs | {model: cost.over(provider.cost_of(model))})
        )

    def remove(self, name: str) -> ProviderStatus:
        provider, routes = _one(self._site, Provider, name), routing.read_all(self._site.workspace, Route)
        if used := [r.name for r in routes.values() if any(t.is_provider and t.name == name for t in r.targets)]:
            raise InputError(f"{name} is in use by the route {used[0]}", fix=f"computeai routes rm {used[0]}")
        _file(self._site, Provider, name).unlink(missing_ok=True)
        return _status(provider)


class Routes:
    def __init__(self, site: Site) -> None:
        self._site = site

    def all(self) -> list[Route]:
        return list(routing.read_all(self._site.workspace, Route).values())

    def _target(self, typed: str) -> Target:
        where, _, weight = typed.strip().rpartition("=") if "=" in typed else (typed.strip(), "", "1")
        name, _, model = where.partition("/")
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", weight) or not math.isfinite(float(weight)):
            raise InputError(f'the weight in "{typed}" is not a number', fix=f"--to {where}=2")
        workspace = self._site.workspace
        providers, folder = routing.read_all(workspace, Provider), folders.named(workspace, name)
        if folder and not model:
            if folder.read().kind != "language":
                raise InputError(f"{name} does not serve a language model")
            return Target(name, False, None, float(weight))
        if name not in providers:
            fix = nearest(name, [*providers, *folders.names(workspace)]) or "computeai providers add"
            raise InputError(f'there is no provider{" or deployment" * (not model)} "{name}"', fix=fix)
        return Target(name, True, model or None, float(weight))

    def set(
        self,
        model: str,
        targets: list[str],
        path: str = "*",
        name: str | None = None,
        timeout: str | None = None,
        price: Repricing | None = None,
    ) -> Route:
        if not re.fullmatch(r"[!-~]{1,200}", model) or not re.fullmatch(r"[/*][!-~]{0,200}", path):
            raise InputError("the model or --path is not a pattern", fix="'gpt-*' --path '/v1/chat/*'")
        if not targets:
            raise InputError("a route needs an upstream", fix="--to DEPLOYMENT, or --to PROVIDER/MODEL")
        same = next((one.name for one in self.all() if (one.model, one.path) == (model, path)), None)
        if name and same not in (None, name):
            raise InputError(f"the route {same} has these patterns", fix=f"--name {same}")
        made_up, taken = (
            slug(f"{model}{path}".replace("*", "").lstrip("_.-") or "all", keep="."),
            {one.name for one in self.all()},
        )
        route = Route(
            name=name
            or same
            or next(n for n in (made_up[:44] + f"-{i}" * (i > 1) for i in range(1, 10**6)) if n not in taken),
            model=model,
            path=path,
            targets=list(map(self._target, targets)),
            timeout=parse_duration(timeout or "120s", "--timeout"),
            price=price.over() if price and price != Repricing() else None,
        )
        files.replace(_file(self._site, Route, route.name), route)
        return route

    def remove(self, name: str) -> Route:
        """By its name, or by a model that only it has."""
        by_model = [one.name for one in self.all() if one.model == name]
        is_name = any(one.name == name for one in self.all())
        if len(by_model) > 1 and not is_name:
            raise InputError(
                f"{len(by_model)} routes are for {name}", fix=f"computeai routes rm {' or '.join(by_model)}"
            )
        route = _one(self._site, Route, name if is_name or not by_model else by_model[0])
        _file(self._site, Route, route.name).unlink(missing_ok=True)
        return route

    def speaker(self, typed: str) -> tuple[str, str]:
        """The deployment and the model for DEPLOYMENT, a routed MODEL, or ROUTER/MODEL."""
        workspace = self._site.workspace
        kinds = {
            name: folder.read().kind for name in folders.names(workspace) if (folder := folders.named(workspace, name))
        }
        first, _, rest = typed.partition("/")
        routes = routing.read_all(workspace, Route)
        routers = [name for name, kind in kinds.items() if kind == "router"]
        ready = [name for name in routers if folders.find(workspace, name).directory().servers]
        if ready and any(route.model == typed for route in routes.values()):  # it has the deployment's fallbacks
            return ready[0], typed
        if kinds.get(typed) == "language" or (rest and kinds.get(first) == "router"):
            return first, rest or first
        model = routes[typed].model if typed in routes else typed
        if typed in kinds or not routing.route_for(routes, model, "/v1/chat/completions"):
            choices = [
                *(name for name, kind in kinds.items() if kind == "language"),
                *(r.model for r in routes.values()),
            ]
            detail = f"There are: {', '.join(choices)}." if choices else ""
            raise InputError(
                f'"{typed}" is neither a language model\'s deployment nor a route',
                detail,
                nearest(typed, choices) or "computeai serve MODEL",
            )
        if not ready:
            raise InputError(f"{typed} is a route, and no router is running", fix="computeai routes serve --wait")
        return ready[0], model
