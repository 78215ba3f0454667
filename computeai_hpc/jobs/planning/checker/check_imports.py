"""Run by the job's Python on the login node, to find an error that a script is certain to meet before it does anything.

The script is read, and never run. This file uses only the standard library, and works on Python 3.8.

    python check_imports.py script|module|syntax TARGET PROJECT [FOLDER ...]

The folders are those that a job adds to the path. If there is an error, the last line of the output has it as JSON.
"""

from __future__ import annotations

import _ast as ast  # The module ast takes a third of this program's time to import, and a submit waits for it.
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Scripts make these calls between their imports, and none of them changes what can be imported.
_HARMLESS_CALLS = (
    "print(", "warnings.", "logging.", "os.environ.", "os.getenv(", "os.path.", "matplotlib.use(", "mpl.use(",
)  # fmt: skip
_IMPORT_MACHINERY = ("path", "modules", "meta_path", "path_hooks")
_PATH_CHANGES = (
    b"sys.path.insert", b"sys.path.append", b"sys.path.extend", b"sys.path =", b"sys.path +=", b"sys.path[",
    b"meta_path", b"addsitedir",
)  # fmt: skip
# These packages add a finder, but only for their own submodules.
_HARMLESS_PACKAGES = ("transformers", "six")


class CertainError(Exception):
    """The script cannot get past this line."""

    def __init__(self, file: str, line: int, message: str = "", module: str = "") -> None:
        self.fields = {"file": file, "line": line, "message": message, "module": module}


class UncertainError(Exception):
    """The script now runs code that may install a package or change the path, so nothing later is certain."""


class ImportFollower:
    """Follows a script's imports in the order in which Python would, and into the project's own modules."""

    def __init__(self, own_folders: list[str]) -> None:
        self._own_folders = tuple(os.path.join(folder, "") for folder in own_folders)
        self._followed: set[str] = set()
        self._installed: list[ModuleSpec] = []

    def follow_file(self, file: str, package: str = "", is_required: bool = True) -> None:
        """Check one file. It is not required if it is imported under `try` or `if`."""
        if file in self._followed:
            return
        self._followed.add(file)
        try:
            tree = parse(file)
        except CertainError:
            if is_required:
                raise
            raise UncertainError from None
        for statement in tree.body:
            for node in _walk_what_runs(statement):
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    self._follow_import(node, file, package, is_required and node is statement)
                elif _may_change_imports(node):
                    raise UncertainError

    def follow_module(self, name: str, file: str, line: int, is_required: bool = True) -> ModuleSpec | None:
        """Check a module and its parents. Return the module if it is the project's own."""
        top, *parts = name.split(".")
        if top in sys.modules:
            return None
        spec = _find_top_level(top)
        if spec is None:
            if not is_required:
                return None
            if self._may_appear(top):
                raise UncertainError
            raise CertainError(file, line, module=top)
        if not self._is_own(spec):
            # A package may make its submodules as it runs, so only its own name can be checked.
            if top not in _HARMLESS_PACKAGES:
                self._installed += _find_along(spec, parts)
            return None
        self._follow_own(spec, is_required)
        for part in parts:
            spec = _find_submodule(spec, part)
            if spec is None:
                raise UncertainError
            self._follow_own(spec, is_required)
        return spec

    def _follow_import(self, node: ast.Import | ast.ImportFrom, file: str, package: str, is_required: bool) -> None:
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.Import):
            for name in names:
                self.follow_module(name, file, node.lineno, is_required)
            return
        if node.module == "sys" and set(names) & set(_IMPORT_MACHINERY):
            raise UncertainError
        spec = self.follow_module(_make_absolute(node, package), file, node.lineno, is_required)
        if spec is None:
            return
        for name in names:
            submodule = _find_submodule(spec, name)
            if submodule:
                # The package may define the same name itself, and then this file is never read.
                self._follow_own(submodule, is_required=False)

    def _follow_own(self, spec: ModuleSpec, is_required: bool) -> None:
        if spec.origin is None:
            return
        if not spec.origin.endswith(".py"):
            raise UncertainError
        self.follow_file(spec.origin, spec.parent or "", is_required)

    def _is_own(self, spec: ModuleSpec) -> bool:
        place = spec.origin or next(iter(spec.submodule_search_locations or []), "")
        if not os.path.isabs(place):
            return False
        place = os.path.realpath(place)
        # An environment may be inside the project.
        return place.startswith(self._own_folders) and not _is_in_environment(place)

    def _may_appear(self, name: str) -> bool:
        """Return whether a package that was imported earlier may have made this name importable."""
        files = {file for spec in self._installed for file in _list_files(spec) if not _is_standard(file)}
        if files and PathFinder.find_spec(name, list(self._own_folders)):
            return True  # Packages such as autoroot put the project's top on the path.
        aliases = [f"modules[{quote}{name}{quote}]".encode() for quote in "'\""]
        sources = (_read(file) for file in files if file.endswith(".py"))
        return any(change in source for source in sources for change in (*_PATH_CHANGES, *aliases))


def _find_along(spec: ModuleSpec | None, parts: list[str]) -> Iterator[ModuleSpec]:
    """Yield a package, and each part of a dotted name below it that is on disk."""
    if spec is None:
        return
    yield spec
    if parts:
        yield from _find_along(_find_submodule(spec, parts[0]), parts[1:])


def _list_files(spec: ModuleSpec) -> Iterator[str]:
    """Yield a module's file. Of an editable install yield all sources, since research code sets its path anywhere."""
    if spec.has_location and spec.origin:
        yield spec.origin
    for package in spec.submodule_search_locations or []:
        if not _is_in_environment(package):
            for folder, _, names in os.walk(package):
                yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


def _is_in_environment(path: str) -> bool:
    return "/lib/python3" in path or "/lib64/python3" in path


def _is_standard(file: str) -> bool:
    return file.startswith(os.path.dirname(os.__file__)) and "-packages/" not in file


def _read(file: str) -> bytes:
    with open(file, "rb") as stream:
        return stream.read()


def parse(file: str) -> ast.Module:
    """Return a file's syntax tree, if the file compiles."""
    try:
        tree = compile(_read(file), file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        # Some errors, such as `return` outside a function, show only now.
        compile(tree, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise CertainError(file, error.lineno or 0, message=error.msg) from None
    except ValueError as error:  # Older Pythons raise this for a NUL byte.
        raise CertainError(file, 0, message=str(error)) from None
    return tree


def _walk_what_runs(node: ast.AST) -> list[ast.AST]:
    """Return the nodes of a statement in order, without the bodies of its functions."""
    nodes = [node]
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        return nodes
    for field in node._fields:
        value = getattr(node, field, None)
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, ast.AST):
                nodes += _walk_what_runs(child)
    return nodes


def _may_change_imports(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return not f"{_spell(node.func)}(".startswith(_HARMLESS_CALLS)
    if isinstance(node, ast.Attribute):
        return node.attr in _IMPORT_MACHINERY and _spell(node) != "os.path"
    return isinstance(node, ast.Raise)


def _spell(node: ast.AST) -> str:
    """Return a dotted name as it is written, with a question mark for any other expression."""
    if isinstance(node, ast.Attribute):
        return f"{_spell(node.value)}.{node.attr}"
    if isinstance(node, ast.Name):
        return node.id
    return "?"


def _make_absolute(node: ast.ImportFrom, package: str) -> str:
    if not node.level:
        return node.module or ""
    parents = package.split(".")
    if not package or node.level > len(parents):
        raise UncertainError
    names = parents[: len(parents) - node.level + 1]
    if node.module:
        names.append(node.module)
    return ".".join(names)


def _find_top_level(name: str) -> ModuleSpec | None:
    """Ask each finder, as `import` does, so that editable installs count."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None)
        if spec:
            return spec
    return None


def _find_submodule(parent: ModuleSpec, name: str) -> ModuleSpec | None:
    """Look for a package's module on disk, since `importlib.util.find_spec` would run the package."""
    folders = list(parent.submodule_search_locations or [])
    spec = PathFinder.find_spec(name, folders)
    if spec:
        spec.name = f"{parent.name}.{name}"
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def check(kind: str, target: str, project: str, *added_folders: str) -> None:
    """Raise CertainError if the script or module cannot start."""
    if kind == "syntax":
        parse(target)
        return
    first_folder = os.getcwd()
    if kind == "script":
        first_folder = os.path.dirname(os.path.realpath(target))
    sys.path[:] = [first_folder, *sys.path, *added_folders]
    follower = ImportFollower([first_folder, project])
    if kind == "script":
        follower.follow_file(os.path.abspath(target))
        return
    spec = follower.follow_module(target, file="", line=0)
    if spec and spec.submodule_search_locations is not None:
        follower.follow_module(f"{target}.__main__", file="", line=0)


def main() -> None:
    """Check what the arguments name, and print the error if there is one."""
    own_path = list(sys.path)
    try:
        check(*sys.argv[1:])
    except UncertainError:
        return
    except CertainError as error:
        sys.path[:] = own_path  # The project may have a json.py, which must not run.
        import json

        found = dict(error.fields, python=sys.executable, version=sys.version.split()[0])
        print("\n" + json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # The submit waits for this process, and Python's own ending takes milliseconds.
