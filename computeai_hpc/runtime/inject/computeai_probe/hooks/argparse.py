"""argparse, and the parsers that are built on it: fill in the script's resume option."""

from __future__ import annotations

from .. import options
from ..hooking import Library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..hooking import Call, Steps

LIBRARY = Library("argparse")


def hook_parser(module: Any) -> None:
    LIBRARY.wrap(module.ArgumentParser, "parse_known_args", _parse)


def _takes(action: Any) -> str | None:
    if action.nargs == 0:
        return "nothing" if action.const is True or type(action).__name__ == "BooleanOptionalAction" else None
    converter = getattr(action.type, "__name__", "str").lower()
    is_text = converter == "str" or any(word in converter for word in ("path", "file", "dir"))
    is_switch = action.nargs is None and isinstance(action.default, (bool, int))
    return "path" if is_text and action.nargs in (None, "?") and not action.choices and not is_switch else None


def _parse(call: Call) -> Steps:
    # The value is set after parsing, because a word that is added to the arguments may be taken by a positional one.
    yield
    if call.failed:
        return
    parser, namespace = call.args[0], call.result[0]
    for action in parser._actions:
        flag = next(filter(options.means_resume, action.option_strings), None)
        value = flag and options.offer(flag, _takes(action), getattr(namespace, action.dest, None))
        if flag and value:
            action(parser, namespace, [] if value is True else parser._get_values(action, [value]), flag)
            options.report_filled(flag, value)
