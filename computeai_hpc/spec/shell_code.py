"""Put a sweep's values into shell code. They go in as variables, so that the shell never reads them as code."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\\.|\$\(|[()`'"\n;#]|&&|\|\||(?<!<)<<(?P<tabs>-?)\s*(?P<quote>['"\\]?)(?P<end>[A-Za-z_][\w.-]*)['"]?""",
    re.DOTALL,
)
_IN_A_MESSAGE = re.compile(r"(?<![\w.-])(?:echo|printf)\s[^|(`]*\Z|\$\{\w+:?\?[^}]*\Z")
_SHELL = r"""(?:(?<![\w.-])(?:ba|z|da|k|t?c)?sh|\$\{?(?:SHELL|BASH)\}?"?)"""
_COMMAND_START = r"(?:\A|[;&|{`\n]|\$\(|\b(?:then|do|else|if|command|builtin|exec|time)\s)[\s(]*"
_READS_TEXT_AS_CODE = re.compile(
    rf"{_COMMAND_START}(?:eval|trap|let)\s|{_COMMAND_START}(?:(?:timeout|srun|sudo|env|nohup)\s[^;&|\n]*?)?"
    r"(?<![\w./-])(?:ssh|su|watch|parallel)\s|\[\[.*\s-(?:eq|ne|[lg][te])\s|\s--wrap[\s=]|\bflock\s.*\s-c\s"
    rf"|{_SHELL}\s+(?:[-+]\w*o\s+\w+\s+|-[\w-]+\s+)*(?:-\w*c|<<)|\|\s*(?:\S*/)?{_SHELL}(?!\S)",
    re.DOTALL,
)
_IN_ARITHMETIC = re.compile(r"(?:\(\((?!.*\)\)).*|\$\[[^]]*)\Z", re.DOTALL)
_IN_QUOTES_OF_A_SUBSHELL = re.compile(r"(?:\$\(|`)[^')`\n]*(?:'[^'\n]*'[^')`\n]*)*'[^'\n]*\Z")
_SETS_A_VARIABLE = re.compile(r"[\s(]*(?:(?:export|local|declare)\s+)?(\w+)\+?=")
_WRITES_A_FILE = re.compile(r"""\s*(?:cat|echo|printf)\s[^>]*>>?\s*['"]?([^\s'";&|<>]+)""")


class _Context(Enum):
    CODE = auto()
    COMMENT = auto()
    DOUBLE_QUOTES = auto()
    SINGLE_QUOTES = auto()
    DOCUMENT = auto()
    LITERAL_DOCUMENT = auto()  # A here-document in which no variable is expanded.


class _Span(NamedTuple):
    end: int
    context: _Context
    command: int  # The command that it belongs to begins here.


class ShellCode:
    """Knows enough of the shell's quoting to spell a variable. A mistake here gives wrong text, and runs nothing."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans = list(self._scan())

    def _scan(self) -> Iterator[_Span]:
        text = self._text
        opened: list[str] = []
        due: list[re.Match[str]] = []  # These here-documents begin on the next line.
        command = at = 0
        while token := _TOKEN.search(text, at):
            mark = token[0]
            in_quotes = opened[-1:] == ['"']
            yield _Span(token.start(), _Context.DOUBLE_QUOTES if in_quotes else _Context.CODE, command)
            at = token.end()
            if opened and opened[-1] == mark:
                opened.pop()
            elif mark in ('"', "`"):
                opened.append(mark)
            elif mark == "$(" or (mark == "(" and not in_quotes):
                opened.append(")")
            elif in_quotes:
                continue
            elif mark == "'":
                at = self._find("'", at) + 1
                yield _Span(at, _Context.SINGLE_QUOTES, command)
            elif mark == "#" and text[: token.start()][-1:] in " \t\n;":
                at = self._find("\n", at)
                yield _Span(at, _Context.COMMENT, command)
            elif token["end"]:
                due.append(token)
            elif mark in ("\n", ";", "&&", "||"):
                while due and mark == "\n":
                    span = self._document(due.pop(0), at, command)
                    at = span.end
                    yield span
                command = command if opened else at
        yield _Span(len(text), _Context.CODE, command)

    def _find(self, mark: str, start: int) -> int:
        found = self._text.find(mark, start)
        return len(self._text) if found < 0 else found

    def _document(self, opener: re.Match[str], start: int, command: int) -> _Span:
        indent = r"\t*" if opener["tabs"] else ""
        last_line = re.compile(rf"^{indent}{re.escape(opener['end'])}$\n?", re.MULTILINE).search(self._text, start)
        end = last_line.end() if last_line else len(self._text)
        return _Span(end, _Context.LITERAL_DOCUMENT if opener["quote"] else _Context.DOCUMENT, command)

    def _span_at(self, position: int) -> _Span:
        return self._spans[bisect_right(self._spans, position, key=lambda span: span.end)]

    def is_text(self, position: int) -> bool:
        """Say whether this is in quotes or in a here-document."""
        return self._span_at(position).context not in (_Context.CODE, _Context.COMMENT)

    def calls_of(self, program: str) -> Iterator[str]:
        """Yield the commands that run a program, and not those that only mention it."""
        for word in re.finditer(rf"(?<![\w.-]){program}\s", self._text):
            span = self._span_at(word.start())
            before = self._text[span.command : word.start()]
            if span.context is _Context.CODE:
                is_call = not _IN_A_MESSAGE.search(before)
            else:
                is_quoted = span.context in (_Context.SINGLE_QUOTES, _Context.DOUBLE_QUOTES)
                is_call = is_quoted and _READS_TEXT_AS_CODE.search(before) is not None
            if is_call:
                yield self.command_at(word.start())

    def command_at(self, position: int) -> str:
        start = self._span_at(position).command
        return self._text[start : max(span.end for span in self._spans if span.command == start)]

    def takes_any_text(self, position: int) -> bool:
        """Say whether a variable here is expanded, and is not then read as code once more."""
        span = self._span_at(position)
        before = self._text[span.command : position]
        if span.context is _Context.LITERAL_DOCUMENT or _IN_ARITHMETIC.search(before):
            return False
        if span.context is _Context.DOCUMENT and _IN_QUOTES_OF_A_SUBSHELL.search(before):
            return False
        return not (_READS_TEXT_AS_CODE.search(self.command_at(position)) or self._is_run_later(position))

    def _is_run_later(self, position: int) -> bool:
        """Say whether this command fills a variable or a file that a later one runs as code."""
        command, rest = self.command_at(position), self._text[position:]
        if written := _WRITES_A_FILE.match(command):
            runs = rf"(?:{_SHELL}\s+|\b(?:source|sbatch)\s+|{_COMMAND_START}(?:\.\s+)?)"
            return re.search(rf"""{runs}['"]?(?:\./)?{re.escape(written[1])}(?![\w.])""", rest) is not None
        variable = _SETS_A_VARIABLE.match(command)
        if variable is None:
            return False
        uses = (position + use.start() for use in re.finditer(rf"(?<![\w-]){variable[1]}\b", rest))
        return any(
            _READS_TEXT_AS_CODE.search(self.command_at(use)) or _IN_ARITHMETIC.search(self._text, 0, use)
            for use in uses
        )

    def reference(self, variable: str, position: int) -> str:
        if self._span_at(position).context is _Context.SINGLE_QUOTES:
            return f"""'"${variable}"'"""
        # This form is one word outside quotes, and adds no quotes inside them or in a here-document.
        return f'${{{variable}+"${variable}"}}'
