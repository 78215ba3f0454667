"""Which upstreams answer for which models and paths."""

import math
import re
from collections.abc import Mapping
from itertools import chain, count

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.serving.deployments import folders, router_files
from computeai_hpc.serving.gateway.kinds import DeploymentKind, get_kind
from computeai_hpc.serving.gateway.llm.protocol import CHAT
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.routing import Provider, Route, Target
from computeai_hpc.storage.versions.records import Repricing
from computeai_hpc.storage.workspace.layout import Workspace


def _make_free_name(model: str, path: str, taken: set[str]) -> str:
    words = f"{model}{path}".replace("*", "").lstrip("_.-")
    stem = slug(words or "all", keep=".")[:44]
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _check_patterns(model: str, path: str) -> None:
    if not re.fullmatch(r"[!-~]{1,200}", model) or not re.fullmatch(r"[/*][!-~]{0,200}", path):
        raise InputError("the model or --path is not a pattern", fix="'gpt-*' --path '/v1/chat/*'")


def _split_weight(typed: str) -> tuple[str, float]:
    """Return the two parts of UPSTREAM=WEIGHT. Without the second, the weight is 1."""
    if "=" not in typed:
        return typed.strip(), 1.0
    upstream, _, weight = typed.strip().rpartition("=")
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", weight) or not math.isfinite(float(weight)):
        raise InputError(f'the weight in "{typed}" is not a number', fix=f"--to {upstream}=2")
    return upstream, float(weight)


def _read_kinds(workspace: Workspace) -> dict[str, DeploymentKind]:
    """Return the kind of each deployment, by the deployment's name."""
    found = {name: folders.named(workspace, name) for name in folders.names(workspace)}
    return {name: get_kind(folder.read().kind) for name, folder in found.items() if folder}


def _find_ready_router(workspace: Workspace, kinds: Mapping[str, DeploymentKind]) -> str | None:
    routers = (name for name, kind in kinds.items() if kind.follows_routes)
    return next((name for name in routers if folders.find(workspace, name).directory().servers), None)


def _parse_deployment(typed: str, kinds: Mapping[str, DeploymentKind]) -> tuple[str, str] | None:
    """Return the deployment and the model if the text is a language model's deployment, or is ROUTER/MODEL."""
    if typed in kinds and kinds[typed].can_chat:
        return typed, typed
    router, _, model = typed.partition("/")
    if model and router in kinds and kinds[router].follows_routes:
        return router, model
    return None


def _make_unknown_model_error(typed: str, kinds: Mapping[str, DeploymentKind], routes: dict[str, Route]) -> InputError:
    choices = [name for name, kind in kinds.items() if kind.can_chat]
    choices += [route.model for route in routes.values()]
    return InputError(
        f'"{typed}" is neither a language model\'s deployment nor a route',
        f"There are: {', '.join(choices)}." if choices else "",
        nearest(typed, choices) or "computeai serve MODEL",
    )


class Routes:
    """Adds and removes the routes that every router of the user's follows."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def all(self) -> list[Route]:
        return list(routing.read_all(self._site.workspace, Route).values())

    def _parse_target(self, typed: str) -> Target:
        """Return the target for DEPLOYMENT, PROVIDER or PROVIDER/MODEL, each with an optional =WEIGHT."""
        upstream, weight = _split_weight(typed)
        name, _, model = upstream.partition("/")
        workspace = self._site.workspace
        providers = routing.read_all(workspace, Provider)
        folder = folders.named(workspace, name)
        if folder and not model:
            if not get_kind(folder.read().kind).can_chat:
                raise InputError(f"{name} does not serve a language model")
            return Target(name, is_provider=False, weight=weight)
        if name not in providers:
            fix = nearest(name, [*providers, *folders.names(workspace)]) or "computeai providers add"
            sought = "provider" if model else "provider or deployment"
            raise InputError(f'there is no {sought} "{name}"', fix=fix)
        return Target(name, is_provider=True, model=model or None, weight=weight)

    def _choose_name(self, model: str, path: str, given: str | None) -> str:
        """Return a route's name. A route with the same patterns is replaced, so it keeps its name."""
        routes = self.all()
        for route in routes:
            if (route.model, route.path) != (model, path):
                continue
            if given and given != route.name:
                raise InputError(f"the route {route.name} has these patterns", fix=f"--name {route.name}")
            return route.name
        return given or _make_free_name(model, path, {route.name for route in routes})

    @remote()
    def set(
        self,
        model: str,
        targets: list[str],
        path: str = "*",
        name: str | None = None,
        timeout: str | None = None,
        price: Repricing | None = None,
    ) -> Route:
        """Add a route, or replace the route that has these patterns or this name."""
        _check_patterns(model, path)
        if not targets:
            raise InputError("a route needs an upstream", fix="--to DEPLOYMENT, or --to PROVIDER/MODEL")
        route = Route(
            name=self._choose_name(model, path, name),
            model=model,
            path=path,
            targets=[self._parse_target(typed) for typed in targets],
            timeout=parse_duration(timeout or "120s", "--timeout"),
            price=price.over() if price and price != Repricing() else None,
            fills_price=True,
        )
        files.replace(router_files.prepare_path(self._site, Route, route.name), route)
        return route

    @remote(once=True)
    def remove(self, name: str) -> Route | None:
        """Remove a route by its name, or by a model that only it has. Return it, or None if its file was damaged."""
        found, unreadable = routing.read_each(self._site.workspace, Route)
        by_model = [route.name for route in found.values() if route.model == name]
        if name in found or name in unreadable or not by_model:
            return router_files.remove(self._site, Route, name)
        if len(by_model) > 1:
            raise InputError(
                f"{len(by_model)} routes are for {name}", fix=f"computeai routes rm {' or '.join(by_model)}"
            )
        return router_files.remove(self._site, Route, by_model[0])

    @remote()
    def resolve_model(self, typed: str) -> tuple[str, str]:
        """Return the deployment to call and the model to ask for, given DEPLOYMENT, a routed MODEL, or ROUTER/MODEL."""
        workspace = self._site.workspace
        kinds = _read_kinds(workspace)
        routes = routing.read_all(workspace, Route)
        router = _find_ready_router(workspace, kinds)
        # A route goes before a deployment of the same name, since the route has that deployment's fallbacks.
        if router and any(route.model == typed for route in routes.values()):
            return router, typed
        if named := _parse_deployment(typed, kinds):
            return named
        model = routes[typed].model if typed in routes else typed
        if typed in kinds or not routing.find_route(routes, model, CHAT):
            raise _make_unknown_model_error(typed, kinds, routes)
        if not router:
            raise InputError(f"{typed} is a route, and no router is running", fix="computeai routes serve --wait")
        return router, model
