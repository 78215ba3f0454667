"""Tiny packages in indexes on disk, for the real pip and uv to install."""

import zipfile

from tests.support import CHECKOUT


def publish(index, name, version, requires=(), cuda=None):
    """Add a wheel whose module `name` knows its version."""
    about = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    members = {
        f"{name}/__init__.py": "from .version import __version__\n",
        f"{name}/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{about}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{about}/RECORD"])
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in members.items():
            wheel.writestr(member, text)
    _list(index / name)


def publish_uv(index):
    (index / "uv").mkdir(parents=True)
    for wheel in (CHECKOUT / ".venv/wheels").glob("uv-*.whl"):
        (index / "uv" / wheel.name).symlink_to(wheel)
    _list(index / "uv")


def _list(project):
    links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in project.glob("*.whl"))
    (project / "index.html").write_text("\n".join(links))
