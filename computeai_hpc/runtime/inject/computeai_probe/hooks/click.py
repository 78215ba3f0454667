"""click: record the script's options, and fill in its resume option."""

from __future__ import annotations

from .. import options, parsed_options
from ..hooking import HookedLibrary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("click")


def hook_command(module: Any) -> None:
    LIBRARY.wrap(module.Command, "parse_args", _parse)


def _takes(option: Any) -> str | None:
    """Return "nothing" for a switch, "path" for an option that could take one, and None for any other."""
    if getattr(option, "is_bool_flag", False):
        return "nothing"
    is_text = option.type.name in ("text", "path", "file", "directory")
    return "path" if is_text and option.nargs == 1 and not option.multiple else None


def _parse(call: HookedCall) -> Steps:
    yield
    if call.failed:
        return
    command = call.args[0]
    context = call.argument(1, "ctx")
    parsed_options.record(context.params)
    for option in command.params:
        flag = next(filter(options.means_resume, option.opts), None)
        if flag is None:
            continue
        value = options.offer(flag, _takes(option), context.params.get(option.name))
        if value:
            context.params[option.name] = option.process_value(context, value)
            options.report_filled(flag, value)
