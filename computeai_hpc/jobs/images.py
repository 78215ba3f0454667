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
from computeai_hpc.cluster.store_resolver import list_readable_projects
from computeai_hpc.common import files
from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import cluster_only, remote
from computeai_hpc.errors import ComputeAIError, InputError, nearest, printable
from computeai_hpc.spec.job import slug
from computeai_hpc.spec.plan import Container

Credentials = tuple[str, str]  # These are a user and a password.
_REFERENCE = re.compile(r"((docker|oras|library)://)?\w[\w.:/-]*(@sha256:[0-9a-f]{64})?")
_SHARED = re.compile(r"project://([^/]+)/(\w[\w.+-]{0,63})")
_FILE_SUFFIXES = (".sif", ".sqsh", ".simg")
_WRONG_NAME_OR_LOGIN = r"(?i)unauthorized|authentication|denied|manifest.unknown|name.unknown|not found"


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """The record of a pulled image, in images/refs/HASH.json."""

    format: int = 1
    reference: str
    digest: str  # This is the digest of the image's file.
    path: str
    size: int
    pulled: float
    stamp: str = ""  # The copy of a file has the size and the time of its original here.


def is_path(typed: str) -> bool:
    """Return whether an --image looks like a file or a folder, rather than a reference."""
    if "://" in typed:
        return False
    return typed.startswith(("/", ".", "~")) or typed.endswith(_FILE_SUFFIXES)


def _find_registry(reference: str) -> str:
    """Return the host of a reference's registry, which is docker.io for all names of Docker Hub."""
    first, slash, _ = re.sub(r"^\w+://", "", reference).partition("/")
    may_be_host = slash or "://" in reference
    is_host = may_be_host and re.search(r"[.:]|^localhost$", first)
    if not is_host or first.endswith(".docker.io"):
        return "docker.io"
    return first


def for_enroot(reference: str) -> str:
    """Return a Docker reference in the one form that enroot 3 and 4 read alike."""
    name, _, digest = reference.removeprefix("docker://").partition("@")
    if _find_registry(name) == "docker.io":
        # Under the name docker.io, enroot would ask a host that is no registry.
        name = re.sub(r"^([\w-]+\.)?docker\.io/", "", name)
    else:
        name = name.replace("/", "#", 1)
    if digest:  # The digest stands where the tag would.
        name = re.sub(r":[^/#]*$", "", name) + f":{digest}"
    return f"docker://{name}"


def credentials_in(path: Path, reference: str) -> Credentials | None:
    """Return the login for an image's registry from a --registry-auth file. No message quotes that file."""
    try:
        logins = _parse_logins(decode(path.read_bytes(), str(path), fix=SAVE_AS_UTF8))
    except OSError as error:
        raise InputError(f"cannot read {path}", f"{error.strerror}.") from None
    except (ValueError, KeyError, AttributeError, TypeError):
        detail = "The file must be Docker's config.json, or three lines: registry, user, password."
        raise InputError(f"{path} holds no registry's login", detail) from None
    for registry, login in logins.items():
        if _find_registry(f"{registry}/") == _find_registry(reference):
            return login
    return None


def _parse_logins(text: str) -> dict[str, Credentials]:
    """Read Docker's config.json, or OpenPAI's three lines, into the login for each registry."""
    if not text.lstrip().startswith("{"):
        registry, user, password = text.strip().splitlines()
        return {registry.strip(): (user.strip(), password)}
    logins = {}
    for registry, entry in json.loads(text)["auths"].items():
        if entry.get("auth"):
            user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
            logins[registry] = (user, password)
    return logins


def _complete_reference(typed: str, folder: Path) -> str:
    """Return the one spelling of an image: a full path, or a reference with its scheme and its tag."""
    is_unpacked = "://" not in typed and (folder / typed / "bin").is_dir()
    if is_path(typed) or is_unpacked:
        path = Path(os.path.abspath(folder / os.path.expanduser(typed)))
        if not path.exists():
            raise InputError(f"there is no image {path}", fix="a Docker reference, a SIF file or a folder")
        return str(path)
    if _SHARED.fullmatch(typed):
        return typed
    reference = typed.strip()
    if not _REFERENCE.fullmatch(reference):
        fix = "a Docker reference such as python:3.12, a SIF file or a folder"
        raise InputError(f'"{reference}" is not an image', fix=fix)
    if not re.search(r"[:@]", reference.rpartition("/")[2]):
        reference += ":latest"
    if "://" not in reference:
        reference = f"docker://{reference}"
    return reference


def _read_stamp(reference: str) -> str:
    """Return a text that changes when an image's file does. An image from a registry has none."""
    if not reference.startswith("/"):
        return ""
    status = os.stat(reference)
    return f"{status.st_size} {status.st_mtime_ns}"


def _is_mine(path: str | Path) -> bool:
    return os.stat(path).st_uid == os.getuid()


def _make_pull_error(reference: str, stderr: str) -> ComputeAIError:
    title = f"the image {reference} could not be pulled"
    detail = printable("\n".join(stderr.strip().splitlines()[-3:]))
    if re.search(_WRONG_NAME_OR_LOGIN, detail):
        return InputError(title, detail, "check the image's name; a private image needs --registry-auth")
    return ComputeAIError(title, detail, "again, from a host that reaches the registry")


class Images:
    """The images in the user's workspace, and those that the user's projects share."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._folder = site.workspace.root / "images"
        self._runtime = site.profile.container_runtime

    def _locate_record(self, reference: str) -> Path:
        shared = _SHARED.fullmatch(reference)
        if shared:
            project, name = shared.groups()
            return projects.folder(self._site, projects.checked_name(project)) / "images/refs" / f"{name}.json"
        key = hashlib.sha256(os.fsencode(f"{self._runtime} {reference}")).hexdigest()[:16]
        return self._folder / "refs" / f"{key}.json"

    def _find_pulled(self, reference: str) -> Image | None:
        """Return the image if its copy is whole and up to date. A shared image cannot be pulled, so it must exist."""
        image = files.read_if_whole(self._locate_record(reference), Image)
        if _SHARED.fullmatch(reference) and not (image and os.path.exists(image.path)):
            raise InputError(f'there is no image "{reference}"', fix="computeai images")
        if image and files.size(Path(image.path)) == image.size and image.stamp == _read_stamp(reference):
            return image
        return None

    def _list_program_names(self) -> list[str]:
        return ["enroot"] if self._runtime == "pyxis" else ["apptainer", "singularity"]

    @remote()
    def program(self) -> str | None:
        """Return the path of the program that pulls images at this site, or None if it is not on PATH."""
        for name in self._list_program_names():
            path = shutil.which(name, path=self._site.environ.get("PATH"))
            if path:
                return path
        return None

    def _make_pull_command(self, reference: str, target: Path, credentials: Credentials | None) -> list[str]:
        program = self.program()
        if program is None:
            name = self._list_program_names()[0]
            raise InputError(f"{name} is not on PATH to pull {reference}", fix=f"load the module that has {name}")
        if self._runtime != "pyxis":
            return [program, "pull", str(target), reference]
        if credentials:
            fix = "put the login in ~/.config/enroot/.credentials"
            raise InputError("enroot takes a login only from its own file", fix=fix)
        return [program, "import", "--output", str(target), for_enroot(reference)]

    def _download(self, reference: str, target: Path, credentials: Credentials | None) -> None:
        command = self._make_pull_command(reference, target, credentials)
        environ = dict(self._site.environ)
        for tool in ("APPTAINER", "SINGULARITY"):
            # The layers would fill the user's home, and unpacking them would fill /tmp.
            environ.setdefault(f"{tool}_CACHEDIR", str(target.parent))
            environ.setdefault(f"{tool}_TMPDIR", str(target.parent))
            if credentials:
                user, password = credentials
                environ[f"{tool}_DOCKER_USERNAME"] = user
                environ[f"{tool}_DOCKER_PASSWORD"] = password
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise _make_pull_error(reference, done.stderr)

    def _store(self, reference: str, credentials: Credentials | None) -> Image:
        """Copy or download an image into a draft folder, and then move it to the name of its digest."""
        suffix = ".sqsh" if self._runtime == "pyxis" else ".sif"
        draft_folder = files.name_draft(self._folder / "image")
        draft_folder.mkdir(parents=True)
        try:
            stamp = _read_stamp(reference)
            draft = draft_folder / f"image{suffix}"
            if stamp:
                shutil.copyfile(reference, draft)
            else:
                self._download(reference, draft, credentials)
            digest = files.hash_file(draft)
            path = draft.replace(self._folder / f"{digest}{suffix}")
        finally:
            files.delete_tree(draft_folder)
        size = path.stat().st_size
        return Image(
            reference=reference, digest=f"sha256:{digest}", path=str(path), size=size, pulled=time.time(), stamp=stamp
        )

    @remote()
    def pull(
        self, typed: str, credentials: Credentials | None = None, again: bool = False, watcher: Watcher | None = None
    ) -> Image:
        """Pull an image, unless it is there already and `again` is false.

        An image that is a file is copied, so that building it anew changes no job.
        """
        reference = _complete_reference(typed, Path())
        if os.path.isdir(reference):
            fix = f"computeai run --image {reference}"
            raise InputError(f"{reference} is a folder, which is used where it lies", fix=fix)
        if not again or _SHARED.fullmatch(reference):
            pulled = self._find_pulled(reference)
            if pulled:
                return pulled
        ProgressMeter(watcher).announce(f"pulling {reference}")
        self._site.create_workspace()
        image = self._store(reference, credentials)
        record = self._locate_record(reference)
        record.parent.mkdir(exist_ok=True)
        files.replace(record, image)
        return image

    @remote(once=True)
    def publish(self, typed: str, project: str, name: str | None = None, watcher: Watcher | None = None) -> Image:
        """Share an image with a project as project://PROJECT/NAME. The image is pulled first, if need be."""
        project = projects.checked_name(project)
        project_folder = projects.folder(self._site, project, to_write=True)
        if not name:
            name = slug(Path(typed).name.removesuffix(":latest").removesuffix(".sif"), keep=".")
        reference = f"project://{project}/{name}"
        if not _SHARED.fullmatch(reference):
            raise InputError(f"{name!r} cannot be an image's name", fix=f"--name {slug(name)}")
        record = self._locate_record(reference)
        if record.exists() and not _is_mine(record):
            raise InputError(f"{reference} was published by another member", fix="another --name")
        own = self.pull(typed, watcher=watcher)
        files.make_shared(project_folder / "images/refs", project_folder)
        path = project_folder / "images" / os.path.basename(own.path)
        if not path.exists():
            with files.draft(path) as draft:
                shutil.copyfile(own.path, draft).chmod(0o444)
                draft.replace(path)
        image = msgspec.structs.replace(own, reference=reference, path=str(path), stamp="")
        files.replace(record, image, shared=True)
        return image

    @cluster_only
    def for_job(
        self, typed: str, folder: Path, auth: str | None, mounts: list[str], dry_run: bool
    ) -> tuple[Container, list[str]]:
        """Return the container for a job's --image, and notes. `auth` is the path that --registry-auth gives."""
        reference = _complete_reference(typed, folder)
        if os.path.isdir(reference):
            note = f"The image {reference} is a folder, so it is not pinned."
            return self.container(reference, reference, mounts), [note]
        image = self._find_pulled(reference)
        if image is None and dry_run:
            return self.container(reference, reference, mounts), [f"{reference} would be pulled first."]
        if image is None:
            credentials = credentials_in(folder / os.path.expanduser(auth), reference) if auth else None
            image = self.pull(reference, credentials)
        return self.container(reference, image.path, mounts), []

    @cluster_only
    def container(self, reference: str, path: str, mounts: list[str]) -> Container:
        """Return the container that runs the image at `path` with this site's runtime."""
        return Container(
            runtime=self._runtime,
            program=self.program() or "apptainer",
            reference=reference,
            path=path,
            mounts=mounts,
            srun_flags=self._site.profile.srun_flags,
        )

    def _list_folders(self) -> list[Path]:
        shared = [projects.folder(self._site, project) / "images" for project in list_readable_projects(self._site)]
        return [self._folder, *shared]

    @remote()
    def all(self) -> list[Image]:
        """Return the user's images and those of the user's projects, sorted by reference."""
        images = []
        for folder in self._list_folders():
            for record in folder.glob("refs/[!.]*.json"):
                image = files.read_if_whole(record, Image)
                if image and os.path.exists(image.path):
                    images.append(image)
        return sorted(images, key=lambda image: image.reference)

    @cluster_only
    def unnamed(self) -> Iterator[Path]:
        """Yield the user's image files that no reference names any more, because a later pull has replaced them."""
        named = {image.path for image in self.all()}
        for folder in self._list_folders():
            for path in folder.glob("*.s*"):
                is_image = re.fullmatch(r"[0-9a-f]{64}", path.stem)
                if is_image and str(path) not in named and _is_mine(path):
                    yield path

    @cluster_only
    def users(self) -> dict[str, str]:
        """Return the name of an unfinished job for each image that is in use, by the image's path."""
        from computeai_hpc.jobs.status import job_state

        tasks = job_state.list_live_tasks(self._site)
        return {container.path: task.job.name for task in tasks for container in task.plan.containers}

    @remote(once=True)
    def remove(self, typed: str) -> Image:
        """Remove an image by its reference or its digest. Its file stays while another reference names that."""
        images = self.all()
        image = _find_image(typed, images)
        if not _is_mine(image.path):
            raise InputError(f"{image.reference} can be removed only by the member who published it")
        job_name = self.users().get(image.path)
        if job_name:
            title = f"{image.reference} is in use by {job_name}"
            raise InputError(title, "Nothing was removed.", "again once that job has ended")
        self._locate_record(image.reference).unlink(missing_ok=True)
        sharing_the_file = [other for other in images if other.path == image.path]
        if len(sharing_the_file) == 1:
            os.unlink(image.path)
        return image


def _find_image(typed: str, images: list[Image]) -> Image:
    # The original of a copied file may be gone, so a path is taken as it is.
    reference = typed if is_path(typed) else _complete_reference(typed, Path())
    for image in images:
        if typed == image.digest or reference == image.reference:
            return image
    meant = nearest(reference, (image.reference for image in images))
    raise InputError(f'there is no image "{typed}"', fix=meant or "computeai images")
