"""Keep a --loader's code with its model, so that it serves from any folder and after the project has moved on."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from computeai_hpc.errors import InputError

_MOST_BYTES = 5 * 2**20


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        stem = folder.joinpath(*parts[:depth])
        yield from (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file())


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def collect(typed: str, folder: Path) -> tuple[str, dict[str, bytes]]:
    """MODULE:FUNCTION, and the files in `folder` that it imports. With none, it is in shared code or installed."""
    module, _, function = typed.rpartition(":")
    if module.endswith(".py"):
        if not (path := folder / module).is_file():
            raise InputError(f"there is no {path}", fix="--loader module:function")
        inside = path.resolve().is_relative_to(folder.resolve()) and ".." not in module and not module.startswith("/")
        folder, module = (folder, ".".join(Path(module).with_suffix("").parts)) if inside else (path.parent, path.stem)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", f"{module}:{function}"):
        raise InputError(f'--loader "{typed}" is not MODULE:FUNCTION', fix="--loader model:load")
    found, pending = dict[str, bytes](), list(_files_of(module, folder))
    own = pending[-1] if pending else None
    for path in pending:
        if (inner := path.relative_to(folder)).as_posix() not in found:
            source = found[inner.as_posix()] = path.read_bytes()
            if sum(map(len, found.values())) > _MOST_BYTES:
                raise InputError(
                    "the loader imports over 5 MB of code from its folder", fix="computeai code add, for that code"
                )
            try:
                pending += [file for name in _imports(source, inner.parts[:-1]) for file in _files_of(name, folder)]
            except (SyntaxError, ValueError) as error:
                raise InputError(f"{path} is not valid Python", f"{error}.", "correct it") from None
    first = function.partition(".")[0].encode()
    if own and not re.search(rb"\b%s\b|import \*" % first, own.read_bytes()):
        raise InputError(f'{own} has no "{function}"', fix=f"--loader {module}:FUNCTION")
    return f"{module}:{function}", found
