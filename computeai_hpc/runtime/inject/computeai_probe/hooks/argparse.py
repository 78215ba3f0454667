"""argparse, and the parsers that are built on it: record the script's options, and fill in its resume option."""

from __future__ import annotations

from .. import options, parsed_options
from ..hooking import HookedLibrary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("argparse")


def hook_parser(module: Any) -> None:
    LIBRARY.wrap(module.ArgumentParser, "parse_known_args", _parse)


def _takes(action: Any) -> str | None:
    """Return "nothing" for a switch, "path" for an option that could take one, and None for any other."""
    if action.nargs == 0:
        is_switch = action.const is True or type(action).__name__ == "BooleanOptionalAction"
        return "nothing" if is_switch else None
    return "path" if _could_take_path(action) else None


def _could_take_path(action: Any) -> bool:
    converter = getattr(action.type, "__name__", "str").lower()
    is_text = converter == "str" or any(word in converter for word in ("path", "file", "dir"))
    takes_true_or_false = action.nargs is None and isinstance(action.default, (bool, int))
    return is_text and action.nargs in (None, "?") and not action.choices and not takes_true_or_false


def _parse(call: HookedCall) -> Steps:
    # The value is set after parsing, because a word that is added to the arguments may be taken by a positional one.
    yield
    if call.failed:
        return
    parser = call.args[0]
    namespace = call.result[0]
    parsed_options.record(getattr(namespace, "__dict__", {}))
    for action in parser._actions:
        flag = next(filter(options.means_resume, action.option_strings), None)
        if flag is None:
            continue
        value = options.offer(flag, _takes(action), getattr(namespace, action.dest, None))
        if value:
            parsed = [] if value is True else parser._get_values(action, [value])
            action(parser, namespace, parsed, flag)
            options.report_filled(flag, value)
