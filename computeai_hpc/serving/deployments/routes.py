"""Which upstreams answer for which models and paths."""

import math
import re
from collections.abc import Mapping
from itertools import count

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.serving.deployments import folders, router_files
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.routing import Provider, Route, Target
from computeai_hpc.storage.versions.records import Repricing


def _free_name(model: str, path: str, taken: set[str]) -> str:
    stem = slug(f"{model}{path}".replace("*", "").lstrip("_.-") or "all", keep=".")[:44]
    if stem not in taken:
        return stem
    return next(name for number in count(2) if (name := f"{stem}-{number}") not in taken)


def _no_speaker(typed: str, kinds: Mapping[str, str], routes: dict[str, Route]) -> InputError:
    choices = [name for name, kind in kinds.items() if kind == "language"]
    choices += [route.model for route in routes.values()]
    return InputError(
        f'"{typed}" is neither a language model\'s deployment nor a route',
        f"There are: {', '.join(choices)}." if choices else "",
        nearest(typed, choices) or "computeai serve MODEL",
    )


class Routes:
    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def all(self) -> list[Route]:
        return list(routing.read_all(self._site.workspace, Route).values())

    def _target(self, typed: str) -> Target:
        where, _, weight = typed.strip().rpartition("=") if "=" in typed else (typed.strip(), "", "1")
        name, _, model = where.partition("/")
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", weight) or not math.isfinite(float(weight)):
            raise InputError(f'the weight in "{typed}" is not a number', fix=f"--to {where}=2")
        workspace = self._site.workspace
        providers = routing.read_all(workspace, Provider)
        folder = folders.named(workspace, name)
        if folder and not model:
            if folder.read().kind != "language":
                raise InputError(f"{name} does not serve a language model")
            return Target(name, False, None, float(weight))
        if name not in providers:
            fix = nearest(name, [*providers, *folders.names(workspace)]) or "computeai providers add"
            sought = "provider" if model else "provider or deployment"
            raise InputError(f'there is no {sought} "{name}"', fix=fix)
        return Target(name, True, model or None, float(weight))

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
        if not re.fullmatch(r"[!-~]{1,200}", model) or not re.fullmatch(r"[/*][!-~]{0,200}", path):
            raise InputError("the model or --path is not a pattern", fix="'gpt-*' --path '/v1/chat/*'")
        if not targets:
            raise InputError("a route needs an upstream", fix="--to DEPLOYMENT, or --to PROVIDER/MODEL")
        same = next((one.name for one in self.all() if (one.model, one.path) == (model, path)), None)
        if name and same not in (None, name):
            raise InputError(f"the route {same} has these patterns", fix=f"--name {same}")
        route = Route(
            name=name or same or _free_name(model, path, {one.name for one in self.all()}),
            model=model,
            path=path,
            targets=list(map(self._target, targets)),
            timeout=parse_duration(timeout or "120s", "--timeout"),
            price=price.over() if price and price != Repricing() else None,
            fills_price=True,
        )
        files.replace(router_files.path_of(self._site, Route, route.name), route)
        return route

    @remote(once=True)
    def remove(self, name: str) -> Route | None:
        """By its name, or by a model that only it has. Return None for one whose file was damaged."""
        found, unreadable = routing.read_each(self._site.workspace, Route)
        by_model = [one.name for one in found.values() if one.model == name]
        if name in found or name in unreadable or not by_model:
            return router_files.remove(self._site, Route, name)
        if len(by_model) > 1:
            raise InputError(
                f"{len(by_model)} routes are for {name}", fix=f"computeai routes rm {' or '.join(by_model)}"
            )
        return router_files.remove(self._site, Route, by_model[0])

    @remote()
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
            raise _no_speaker(typed, kinds, routes)
        if not ready:
            raise InputError(f"{typed} is a route, and no router is running", fix="computeai routes serve --wait")
        return ready[0], model
