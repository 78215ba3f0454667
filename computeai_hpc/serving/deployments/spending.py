"""The check that a limit on spend can work: everything that its key can reach has a price."""

from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments import folders
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.llm import pricing
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.routing import Provider, Route, Target
from computeai_hpc.storage.versions.records import Price
from computeai_hpc.storage.workspace.layout import Workspace


def _read_price(folder: DeploymentFolder) -> Price:
    return folder.revision(folder.wanted_revision()).price


def _refuse_if_missing(what: str, options: list[str], command: str) -> None:
    if options:
        raise InputError(
            f"--spend cannot be kept, since {what} has no {' and no '.join(options)}",
            "The tokens without a price would count as free. If they are free, give 0.",
            " ".join([command, *(f"{option} AMOUNT" for option in options)]),
        )


def _check_target(workspace: Workspace, route: Route, target: Target, providers: dict[str, Provider]) -> None:
    """Refuse if a route's upstream lacks a price. An upstream that has been removed answers nothing, and needs none."""
    if target.is_provider and target.name in providers:
        model = target.model or route.model
        price = pricing.find_route_price(route, providers[target.name].find_cost(model))
        command = f"computeai providers price {target.name} '{model}'"
    elif not target.is_provider and (folder := folders.named(workspace, target.name)):
        price = pricing.find_route_price(route, _read_price(folder))
        command = f"computeai deployments update {target.name}"
    else:
        return
    options = pricing.missing_options(price, route.path, target.is_provider)
    _refuse_if_missing(f"{target.name}, on the route {route.name},", options, command)


def require_prices(folder: DeploymentFolder) -> None:
    """Raise InputError if a caller of this deployment could use tokens that have no price."""
    deployment = folder.read()
    if not get_kind(deployment.kind).follows_routes:
        options = pricing.missing_options(_read_price(folder), "*", is_provider=False)
        _refuse_if_missing(deployment.name, options, f"computeai deployments update {deployment.name}")
        return
    providers = routing.read_all(folder.workspace, Provider)
    for route in routing.read_all(folder.workspace, Route).values():
        for target in route.targets:
            _check_target(folder.workspace, route, target, providers)
