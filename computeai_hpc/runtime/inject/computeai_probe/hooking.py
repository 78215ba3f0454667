"""Wrap a library's functions, so that a fault of ours never becomes the script's."""

from __future__ import annotations

import functools
import importlib
import sys

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    Steps = Iterator[None]


class HookedCall:
    """One call of a wrapped function.

    A hook is a generator that is given the call. The function runs where the hook yields, or after it returns.
    """

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = list(args)
        self.kwargs = kwargs
        self.result: Any = None
        self.failed = False
        self.layout: str | None = None  # The hook of a save names the record of which model it holds.
        # A hook may set these two. Their errors reach the script, since they run the script's own code.
        self.instead: Callable[[], Any] = self.run
        self.afterwards: Callable[[], None] | None = None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str) -> Any:
        """Return an argument, whether it was passed by position or by name."""
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name)

    def replace(self, position: int, name: str, value: object) -> None:
        """Change an argument before the function runs."""
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value


class HookedLibrary:
    """The hooks of one library, which step aside together."""

    def __init__(self, name: str, package: str = "", oldest: tuple[int, ...] = (), newest_major: int = 0) -> None:
        self.name = name
        self.on_step_aside: Callable[[], None] | None = None
        self._package = package
        self._oldest = oldest
        self._newest_major = newest_major
        self._is_checked = not package
        self._is_aside = False

    def is_hooked(self) -> bool:
        """Return whether the hooks still run. The first call checks the library's version."""
        # The version is read at the first call, because a package that is still being imported may not have one yet.
        if not self._is_checked:
            self._is_checked = True
            found = version(self._package)
            if found < self._oldest or found[:1] > (self._newest_major,):
                self.step_aside(f"it does not know version {'.'.join(map(str, found))}")
        return not self._is_aside

    def step_aside(self, reason: object) -> None:
        """Turn this library's hooks off for good, with one line in the log."""
        if self._is_aside:
            return
        self._is_aside = True
        events.log(f"the probe leaves {self.name} alone: {reason}")
        events.write("aside", library=self.name)
        if self.on_step_aside:
            self.on_step_aside()

    def wrap(self, owner: Any, name: str, hook: Callable[[HookedCall], Steps]) -> None:
        """Replace a function of a module or class by one that runs the hook around it."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.is_hooked():
                return function(*args, **kwargs)
            call = HookedCall(function, args, kwargs)
            steps = hook(call)
            self._advance(steps)
            try:
                call.result = call.instead()
            except BaseException:
                call.failed = True
                self._advance(steps)
                raise
            self._advance(steps)
            if call.afterwards:
                call.afterwards()
            return call.result

        setattr(owner, name, wrapper)

    def _advance(self, steps: Steps) -> None:
        try:
            next(steps, None)
        except Exception as error:
            self.step_aside(repr(error))


def version(package: str) -> tuple[int, ...]:
    """Return the major and minor version of a package that has been imported."""
    words = str(getattr(sys.modules.get(package), "__version__", "0")).split(".")
    return tuple(int(word) for word in words[:2] if word.isdecimal())


def _hook(module: Any, target: str) -> None:
    file, _, function = target.partition(":")
    library = HookedLibrary(file)
    try:
        hooks = importlib.import_module(f"{__package__}.hooks.{file}")
        library = hooks.LIBRARY
        getattr(hooks, function)(module)
    except Exception as error:
        library.step_aside(repr(error))


class _AfterImport:
    """A finder that lets the other finders do the work, and hooks a module as soon as it has run."""

    def __init__(self, hooks: dict[str, str]) -> None:
        self._hooks = hooks
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Other import hooks ask every finder too, and so come back here.
        if name not in self._hooks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                if not hasattr(finder, "find_spec"):
                    continue
                spec = finder.find_spec(name, path, target)
                if spec:
                    self._follow(spec.loader, name)
                    return spec
        finally:
            self._searching.discard(name)
        return None

    def _follow(self, loader: Any, name: str) -> None:
        if not hasattr(loader, "exec_module") or not hasattr(loader, "__dict__"):
            return
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name:
                loader.exec_module = execute
                _hook(module, self._hooks[name])

        loader.exec_module = exec_module


def hook_after_import(hooks: dict[str, str]) -> None:
    """Patch each of these modules when the script imports it, or now if it has been imported."""
    sys.meta_path.insert(0, _AfterImport(hooks))
    for name, target in hooks.items():
        if name in sys.modules:
            _hook(sys.modules[name], target)
