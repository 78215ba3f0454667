"""Keep a --loader's code with its model, so that it serves from any folder and after the project has moved on."""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from computeai_hpc.errors import InputError

_MOST_BYTES = 5 * 2**20


def _find_module_files(module: str, folder: Path) -> Iterator[Path]:
    """Yield the files in the folder that importing a module runs, from its top package down."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        stem = folder.joinpath(*parts[:depth])
        yield from (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file())


def _list_imports(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    """Yield the full name of everything that a module of this package imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            if node.module:
                base = (*base, node.module)
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _convert_path_to_module(typed: str, folder: Path) -> tuple[str, Path]:
    """Return the module of a .py file, and the folder from which that module is imported."""
    path = folder / typed
    if not path.is_file():
        raise InputError(f"there is no {path}", fix="--loader module:function")
    if path.resolve().is_relative_to(folder.resolve()) and ".." not in typed and not typed.startswith("/"):
        return ".".join(Path(typed).with_suffix("").parts), folder
    return path.stem, path.parent


def _read_with_imports(start: list[Path], folder: Path) -> dict[str, bytes]:
    """Return the content of some files and of all in the folder that they import, by their paths in the folder."""
    sources: dict[str, bytes] = {}
    pending = list(start)
    for path in pending:  # The list grows as imports are found.
        inside = path.relative_to(folder)
        if inside.as_posix() in sources:
            continue
        source = path.read_bytes()
        sources[inside.as_posix()] = source
        if sum(map(len, sources.values())) > _MOST_BYTES:
            fix = "computeai code add, for that code"
            raise InputError("the loader imports over 5 MB of code from its folder", fix=fix)
        try:
            for name in _list_imports(source, inside.parts[:-1]):
                pending += _find_module_files(name, folder)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not valid Python", f"{error}.", "correct that file") from None
    return sources


def add_imports_from(folder: Path, loader: str, sources: dict[str, bytes], but: Collection[str]) -> dict[str, bytes]:
    """Return a loader's files, with those that it imports from another folder, apart from the modules in `but`."""
    names = [loader.partition(":")[0]]
    for path, source in sources.items():
        names += _list_imports(source, Path(path).parts[:-1])
    left_out = {*but, *(Path(path).parts[0].removesuffix(".py") for path in sources)}
    wanted = [name for name in names if name.partition(".")[0] not in left_out]
    return _read_with_imports([path for name in wanted for path in _find_module_files(name, folder)], folder) | sources


def collect(typed: str, folder: Path) -> tuple[str, dict[str, bytes]]:
    """Return a loader as MODULE:FUNCTION, and the files in `folder` that it imports.

    If there are no such files, the module is in shared code or is installed.
    """
    module, _, function = typed.rpartition(":")
    if module.endswith(".py"):
        module, folder = _convert_path_to_module(module, folder)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", f"{module}:{function}"):
        raise InputError(f'--loader "{typed}" is not MODULE:FUNCTION', fix="--loader model:load")
    own_files = list(_find_module_files(module, folder))
    sources = _read_with_imports(own_files, folder)
    name = function.partition(".")[0].encode()
    if own_files and not re.search(rb"\b%s\b|import \*" % name, own_files[-1].read_bytes()):
        raise InputError(f'{own_files[-1]} has no "{function}"', fix=f"--loader {module}:FUNCTION")
    return f"{module}:{function}", sources
