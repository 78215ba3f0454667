"""List the models that a project or the site offers. Each is a version with the alias "listed", and has a price."""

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
    """A model in the catalogue."""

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
        return self.price.describe(self.currency)


class Catalogue:
    def __init__(self, site: Site) -> None:
        self._site = site

    def _describe(self, store: VersionStore, version: Version) -> Listed:
        return Listed(
            name=version.name,
            project=version.project,
            reference=str(version),
            format=model_files.detect_format(store.path(version)) or "",
            is_language_model=model_files.is_language_model(store.path(version)),
            size=version.size,
            author=version.author,
            description=version.description,
            price=version.price,
            currency=self._site.profile.currency,
        )

    @remote()
    def all(self) -> list[Listed]:
        return [
            self._describe(store, store.find(f"{name}@{_ALIAS}"))
            for store in StoreResolver(self._site, "models").shared
            for name in store.names()
            if _ALIAS in store.aliases(name)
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
        """List a model, and publish it to the project first if need be.

        A listing moves to another version only when `model` names that version.
        """
        price.over()  # This refuses a bad price before anything is copied.
        stores = StoreResolver(self._site, "models")
        models = Models(self._site)
        item = models.item(model)
        project = project or item.project
        if not project:
            raise InputError(f"{item.reference} is yours alone", fix="--project NAME, or --site")
        store = stores.for_project(project, to_write=True)
        if "@" not in model and _ALIAS in store.aliases(item.name):
            item = models.item(f"{store.project}:{item.name}@{_ALIAS}")
        elif item.project != store.project:
            item = models.publish(item.reference, project, watcher=watcher)
        version = stores.find(item.reference)
        before = store.find(f"{item.name}@{_ALIAS}") if _ALIAS in store.aliases(item.name) else version
        if description is None:
            description = version.description or before.description
        version = store.amend(version, description=description, price=price.over(before.price))
        store.set_alias(version.name, _ALIAS, version.number)
        return self._describe(store, version)

    @remote(once=True)
    def withdraw(self, model: str) -> Listed:
        """Take a model out of the catalogue. The model stays, and so does whatever serves it."""
        typed = model.strip().partition("@")[0]
        found = [entry for entry in self.all() if typed in (entry.name, f"{entry.project}:{entry.name}")]
        if not found:
            raise InputError(f'"{typed}" is listed nowhere', fix="computeai catalogue")
        if len(found) > 1:
            fix = " or ".join(f"{entry.project}:{entry.name}" for entry in found)
            raise InputError(f'"{typed}" is listed more than once', fix=fix)
        store = StoreResolver(self._site, "models").for_project(found[0].project, to_write=True)
        store.set_alias(found[0].name, _ALIAS, None)
        return found[0]
