"""Models that a project, or the site, offers: each a version with the alias "listed", a description and a price."""

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import InputError
from computeai_hpc.registry.models import Models
from computeai_hpc.storage.versions import model_files
from computeai_hpc.storage.versions.records import Price, Repricing, Version
from computeai_hpc.storage.versions.version_store import VersionStore

_ALIAS = "listed"


class Listed(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    project: str
    reference: str
    format: str
    is_language_model: bool
    size: int
    author: str
    description: str
    price: Price
    currency: str

    @property
    def charges(self) -> str:
        return self.price.shown(self.currency)


class Catalogue:
    def __init__(self, site: Site) -> None:
        self._site = site

    def _listed(self, shelf: VersionStore, version: Version) -> Listed:
        return Listed(
            name=version.name,
            project=version.project,
            reference=str(version),
            format=model_files.format_of(shelf.path(version)) or "",
            is_language_model=model_files.is_language_model(shelf.path(version)),
            size=version.size,
            author=version.author,
            description=version.description,
            price=version.price,
            currency=self._site.profile.currency,
        )

    @remote()
    def all(self) -> list[Listed]:
        return [
            self._listed(shelf, shelf.find(f"{name}@{_ALIAS}"))
            for shelf in StoreResolver(self._site, "models").shared
            for name in shelf.names()
            if _ALIAS in shelf.aliases(name)
        ]

    @remote(once=True)
    def enter(
        self,
        model: str,
        project: str | None,
        description: str | None,
        price: Repricing,
        watcher: Watcher | None = None,
    ) -> Listed:
        """It is published there first, if need be. A listing moves to another version only by its number."""
        price.over()
        shelves, models = StoreResolver(self._site, "models"), Models(self._site)
        item = models.item(model)
        if not (project := project or item.project):
            raise InputError(f"{item.reference} is yours alone", fix="--project NAME, or --site")
        shelf = shelves.of(project, to_write=True)
        if "@" not in model and _ALIAS in shelf.aliases(item.name):
            item = models.item(f"{shelf.project}:{item.name}@{_ALIAS}")
        elif item.project != shelf.project:
            item = models.publish(item.reference, project, watcher=watcher)
        version = shelves.find(item.reference)
        before = shelf.find(f"{item.name}@{_ALIAS}") if _ALIAS in shelf.aliases(item.name) else version
        about = version.description or before.description if description is None else description
        version = shelf.amend(version, description=about, price=price.over(before.price))
        shelf.set_alias(version.name, _ALIAS, version.number)
        return self._listed(shelf, version)

    @remote(once=True)
    def withdraw(self, model: str) -> Listed:
        """The model stays, and so does whatever serves it."""
        typed = model.strip().partition("@")[0]
        found = [one for one in self.all() if typed in (one.name, f"{one.project}:{one.name}")]
        if len(found) != 1:
            fix = " or ".join(f"{one.project}:{one.name}" for one in found) or "computeai catalogue"
            raise InputError(f'"{typed}" is listed {"more than once" if found else "nowhere"}', fix=fix)
        StoreResolver(self._site, "models").of(found[0].project, to_write=True).set_alias(found[0].name, _ALIAS, None)
        return found[0]
