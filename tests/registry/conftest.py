import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from computeai_hpc.client import Client


@pytest.fixture
def client(user):
    return Client(user.environ)


def tree(folder):
    """Each file's bytes, and each link's target."""
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or path.is_file())
    return {str(p.relative_to(folder)): str(p.readlink()) if p.is_symlink() else p.read_bytes() for p in paths}


def tar_of(members, mode="w", **options):
    """A member is bytes, or a type and a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode, **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = content
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return packed.getvalue()


def zip_of(members, system=3):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.create_system = system
            if not isinstance(content, bytes):
                info.external_attr, content = 0o120777 << 16, content[1]
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def purge(*paths):
    """Delete files as a site's purge does, which a folder's mode does not stop."""
    for path in map(Path, paths):
        path.parent.chmod(0o755)
        path.unlink()
