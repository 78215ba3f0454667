"""Container images: pulled once, on the login node, and kept under their digest."""

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import within_reach
from computeai_hpc.common import files
from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import cluster_only, remote
from computeai_hpc.errors import ComputeAIError, InputError, nearest, printable
from computeai_hpc.spec.job import slug
from computeai_hpc.spec.plan import Container

Credentials = tuple[str, str]
_REFERENCE = re.compile(r"((docker|oras|library)://)?\w[\w.:/-]*(@sha256:[0-9a-f]{64})?")
_SHARED = re.compile(r"project://([^/]+)/(\w[\w.+-]{0,63})")
_FILES = (".sif", ".sqsh", ".simg")


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """images/refs/HASH.json"""

    format: int = 1
    reference: str
    digest: str  # of the file
    path: str
    size: int
    pulled: float
    stamp: str = ""  # of the file that it is a copy of


def is_path(typed: str) -> bool:
    return "://" not in typed and (typed.startswith(("/", ".", "~")) or typed.endswith(_FILES))


def _registry(reference: str) -> str:
    first, slash, _ = re.sub(r"^\w+://", "", reference).partition("/")
    host = first if (slash or "://" in reference) and re.search(r"[.:]|^localhost$", first) else "docker.io"
    return "docker.io" if f".{host}".endswith(".docker.io") else host


def for_enroot(reference: str) -> str:
    """Return a Docker reference in the one form that enroot 3 and 4 read alike."""
    name, _, digest = reference.removeprefix("docker://").partition("@")
    # Under the name docker.io, enroot would ask a host that is no registry.
    is_on_hub = _registry(name) == "docker.io"
    name = re.sub(r"^([\w-]+\.)?docker\.io/", "", name) if is_on_hub else name.replace("/", "#", 1)
    if digest:  # It stands where the tag would.
        name = re.sub(r":[^/#]*$", "", name) + f":{digest}"
    return f"docker://{name}"


def credentials_in(path: Path, reference: str) -> Credentials | None:
    """Docker's config.json; or OpenPAI's three lines of registry, user and password. Messages never quote it."""
    try:
        text = text_of(path.read_bytes(), str(path), fix=SAVE_AS_UTF8)
        if not text.lstrip().startswith("{"):
            registry, user, password = text.strip().splitlines()
            known = {registry.strip(): (user.strip(), password)}
        else:
            pairs = {key: one.get("auth") for key, one in json.loads(text)["auths"].items()}
            known = {key: base64.b64decode(auth).decode().partition(":")[::2] for key, auth in pairs.items() if auth}
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    except (ValueError, KeyError, AttributeError, TypeError):
        raise InputError(
            f"{path} holds no registry's login", "It is Docker's config.json, or three lines: registry, user, password."
        ) from None
    return next((pair for key, pair in known.items() if _registry(f"{key}/") == _registry(reference)), None)


class Images:
    def __init__(self, site: Site) -> None:
        self._site, self._folder = site, site.workspace.root / "images"
        self._runtime = site.profile.container_runtime

    def _reference(self, typed: str, folder: Path) -> str:
        if is_path(typed) or ("://" not in typed and (folder / typed / "bin").is_dir()):
            if not (path := Path(os.path.abspath(folder / os.path.expanduser(typed)))).exists():
                raise InputError(f"there is no image {path}", fix="a Docker reference, a SIF file or a folder")
            return str(path)
        if _SHARED.fullmatch(typed):
            return typed
        if not _REFERENCE.fullmatch(typed := typed.strip()):
            raise InputError(
                f'"{typed}" is not an image', fix="a Docker reference such as python:3.12, a SIF file or a folder"
            )
        tag = "" if re.search(r"[:@]", typed.rpartition("/")[2]) else ":latest"
        return ("" if "://" in typed else "docker://") + typed + tag

    def _record(self, reference: str) -> Path:
        if shared := _SHARED.fullmatch(reference):
            return projects.folder(self._site, projects.checked_name(shared[1])) / "images/refs" / f"{shared[2]}.json"
        return (
            self._folder
            / "refs"
            / f"{hashlib.sha256(os.fsencode(f'{self._runtime} {reference}')).hexdigest()[:16]}.json"
        )

    @staticmethod
    def _stamp(reference: str) -> str:
        return f"{(found := os.stat(reference)).st_size} {found.st_mtime_ns}" if reference.startswith("/") else ""

    def _cached(self, reference: str) -> Image | None:
        image = files.read_if_whole(self._record(reference), Image)
        if _SHARED.fullmatch(reference) and not (image and os.path.exists(image.path)):
            raise InputError(f'there is no image "{reference}"', fix="computeai images")
        return (
            image
            if image and files.size(Path(image.path)) == image.size and image.stamp == self._stamp(reference)
            else None
        )

    @remote()
    def program(self) -> str | None:
        names = ("enroot",) if self._runtime == "pyxis" else ("apptainer", "singularity")
        return next(filter(None, (shutil.which(name, path=self._site.environ.get("PATH")) for name in names)), None)

    def _fetch(self, reference: str, target: Path, credentials: Credentials | None) -> None:
        if (program := self.program()) is None:
            raise InputError(
                f"{'enroot' if self._runtime == 'pyxis' else 'apptainer'} is not on PATH to pull {reference}",
                fix="load its module",
            )
        # Layers would fill a home, and unpacking them /tmp.
        environ = {
            f"{tool}_{what}": str(target.parent)
            for tool in ("APPTAINER", "SINGULARITY")
            for what in ("CACHEDIR", "TMPDIR")
        }
        environ |= self._site.environ
        command = [program, "pull", str(target), reference]
        if self._runtime == "pyxis":
            if credentials:
                raise InputError(
                    "enroot takes a login only from its own file", fix="put it in ~/.config/enroot/.credentials"
                )
            command = [program, "import", "--output", str(target), for_enroot(reference)]
        for tool in ("APPTAINER", "SINGULARITY") if credentials else ():
            environ |= dict(zip((f"{tool}_DOCKER_USERNAME", f"{tool}_DOCKER_PASSWORD"), credentials or (), strict=True))
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            said = printable("\n".join(done.stderr.strip().splitlines()[-3:]))
            is_wrong = re.search(
                r"(?i)unauthorized|authentication|denied|manifest.unknown|name.unknown|not found", said
            )
            fix = (
                "check its name; a private one needs --registry-auth"
                if is_wrong
                else "again, from a host that reaches the registry"
            )
            raise (InputError if is_wrong else ComputeAIError)(f"the image {reference} could not be pulled", said, fix)

    @remote()
    def pull(
        self, typed: str, credentials: Credentials | None = None, again: bool = False, watcher: Watcher | None = None
    ) -> Image:
        """A file is copied, so that building it anew changes no job."""
        if os.path.isdir(reference := self._reference(typed, Path())):
            raise InputError(
                f"{reference} is a folder, which is used where it lies", fix=f"computeai run --image {reference}"
            )
        if (not again or _SHARED.fullmatch(reference)) and (image := self._cached(reference)):
            return image
        ProgressMeter(watcher).announce(f"pulling {reference}")
        self._site.create_workspace()
        (draft := self._folder / f".tmp-{os.urandom(6).hex()}").mkdir(parents=True)
        try:
            stamp, suffix = self._stamp(reference), ".sqsh" if self._runtime == "pyxis" else ".sif"
            made = draft / f"image{suffix}"
            shutil.copyfile(reference, made) if stamp else self._fetch(reference, made, credentials)
            path = made.replace(self._folder / f"{(digest := files.digest_of(made))}{suffix}")
        finally:
            files.delete_tree(draft)
        image = Image(
            reference=reference,
            digest=f"sha256:{digest}",
            path=str(path),
            size=path.stat().st_size,
            pulled=time.time(),
            stamp=stamp,
        )
        self._record(reference).parent.mkdir(exist_ok=True)
        files.replace(self._record(reference), image)
        return image

    @remote(once=True)
    def publish(self, typed: str, project: str, name: str | None = None, watcher: Watcher | None = None) -> Image:
        """It is pulled first, if need be."""
        top = projects.folder(self._site, project := projects.checked_name(project), to_write=True)
        name = name or slug(Path(typed).name.removesuffix(":latest").removesuffix(".sif"), keep=".")
        if not _SHARED.fullmatch(reference := f"project://{project}/{name}"):
            raise InputError(f"{name!r} cannot be an image's name", fix=f"--name {slug(name)}")
        if self._record(reference).exists() and self._record(reference).stat().st_uid != os.getuid():
            raise InputError(f"{reference} was published by another member", fix="another --name")
        own = self.pull(typed, watcher=watcher)
        files.make_shared(top / "images/refs", top)
        if not (path := top / "images" / os.path.basename(own.path)).exists():
            with files.draft(path) as draft:
                shutil.copyfile(own.path, draft).chmod(0o444)
                draft.replace(path)
        image = msgspec.structs.replace(own, reference=reference, path=str(path), stamp="")
        files.replace(self._record(reference), image, shared=True)
        return image

    @cluster_only
    def for_job(
        self, typed: str, folder: Path, auth: str | None, mounts: list[str], dry_run: bool
    ) -> tuple[Container, list[str]]:
        """And notes."""
        reference, notes = self._reference(typed, folder), []
        if os.path.isdir(reference):
            path, notes = reference, [f"The image {reference} is a folder, so it is not pinned."]
        elif image := self._cached(reference):
            path = image.path
        elif dry_run:
            path, notes = reference, [f"{reference} would be pulled first."]
        else:
            path = self.pull(
                reference, credentials_in(folder / os.path.expanduser(auth), reference) if auth else None
            ).path
        return self.container(reference, path, mounts), notes

    @cluster_only
    def container(self, reference: str, path: str, mounts: list[str]) -> Container:
        return Container(
            runtime=self._runtime,
            program=self.program() or "apptainer",
            reference=reference,
            path=path,
            mounts=mounts,
            srun_flags=self._site.profile.srun_flags,
        )

    @remote()
    def all(self) -> list[Image]:
        tops = [self._site.workspace.root, *(projects.folder(self._site, name) for name in within_reach(self._site))]
        found = (files.read_if_whole(path, Image) for top in tops for path in top.glob("images/refs/[!.]*.json"))
        return sorted(
            (image for image in found if image and os.path.exists(image.path)), key=lambda image: image.reference
        )

    @cluster_only
    def unnamed(self) -> Iterator[Path]:
        """Those that a later pull has replaced."""
        named = {image.path for image in self.all()}
        shared = (projects.folder(self._site, name) / "images" for name in within_reach(self._site))
        return (
            path
            for folder in (self._folder, *shared)
            for path in folder.glob("*.s*")
            if re.fullmatch(r"[0-9a-f]{64}", path.stem) and str(path) not in named and path.stat().st_uid == os.getuid()
        )

    @cluster_only
    def users(self) -> dict[str, str]:
        """An unfinished job's name, by the path of its image."""
        from computeai_hpc.jobs.status import job_state

        return {one.path: task.job.name for task in job_state.live_tasks(self._site) for one in task.plan.containers}

    @remote(once=True)
    def remove(self, typed: str) -> Image:
        every, reference = self.all(), typed if is_path(typed) else self._reference(typed, Path())
        if (image := next((one for one in every if typed == one.digest or reference == one.reference), None)) is None:
            raise InputError(
                f'there is no image "{typed}"',
                fix=nearest(reference, (one.reference for one in every)) or "computeai images",
            )
        if os.stat(image.path).st_uid != os.getuid():
            raise InputError(f"{image.reference} can be removed only by the member who published it")
        if user := self.users().get(image.path):
            raise InputError(
                f"{image.reference} is in use by {user}", "Nothing was removed.", "again once it has ended"
            )
        self._record(image.reference).unlink(missing_ok=True)
        if sum(one.path == image.path for one in every) == 1:
            os.unlink(image.path)
        return image
