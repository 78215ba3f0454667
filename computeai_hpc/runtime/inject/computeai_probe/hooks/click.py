"""click: fill in the script's resume option."""

from __future__ import annotations

from .. import options
from ..hooking import Library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..hooking import Call, Steps

LIBRARY = Library("click")


def hook_command(module: Any) -> None:
    LIBRARY.wrap(module.Command, "parse_args", _parse)


def _takes(option: Any) -> str | None:
    if getattr(option, "is_bool_flag", False):
        return "nothing"
    is_text = option.type.name in ("text", "path", "file", "directory")
    return "path" if is_text and option.nargs == 1 and not option.multiple else None


def _parse(call: Call) -> Steps:
    yield
    if call.failed:
        return
    command, context = call.args[0], call.argument(1, "ctx")
    for option in command.params:
        flag = next(filter(options.means_resume, option.opts), None)
        value = flag and options.offer(flag, _takes(option), context.params.get(option.name))
        if flag and value:
            context.params[option.name] = option.process_value(context, value)
            options.report_filled(flag, value)
