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
    LITERAL_DOCUMENT = auto()  # No variable is expanded in this kind of here-document.


class _Span(NamedTuple):
    """The text from the end of the span before, up to `end`."""

    end: int
    context: _Context
    command: int  # The command that the span belongs to begins here.


class _ShellScanner:
    """Cuts shell code into spans, each of which is code, a comment, or some kind of quoted text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans: list[_Span] = []
        self._position = 0
        self._command = 0  # The present command begins here.
        self._closers: list[str] = []  # These marks end what is open, with the innermost last.
        self._due_documents: list[re.Match[str]] = []  # These here-documents begin on the next line.

    def scan(self) -> list[_Span]:
        """Return the spans of the whole text."""
        while token := _TOKEN.search(self._text, self._position):
            in_quotes = self._closers[-1:] == ['"']
            self._add(token.start(), _Context.DOUBLE_QUOTES if in_quotes else _Context.CODE)
            self._position = token.end()
            is_bracket = self._open_or_close(token[0], in_quotes)
            if not is_bracket and not in_quotes:
                self._read_mark(token)
        self._add(len(self._text), _Context.CODE)
        return self._spans

    def _add(self, end: int, context: _Context) -> None:
        self._spans.append(_Span(end, context, self._command))

    def _skip_to(self, end: int, context: _Context) -> None:
        self._position = end
        self._add(end, context)

    def _open_or_close(self, mark: str, in_quotes: bool) -> bool:
        """Follow double quotes, backticks and parentheses. Return whether the mark opened or closed one."""
        if self._closers[-1:] == [mark]:
            self._closers.pop()
        elif mark in ('"', "`"):
            self._closers.append(mark)
        elif mark == "$(" or (mark == "(" and not in_quotes):
            self._closers.append(")")
        else:
            return False
        return True

    def _read_mark(self, token: re.Match[str]) -> None:
        """Act on a mark that has a meaning only outside double quotes."""
        mark = token[0]
        starts_a_word = token.start() == 0 or self._text[token.start() - 1] in " \t\n;"
        if mark == "'":
            self._skip_to(self._find_next("'") + 1, _Context.SINGLE_QUOTES)
        elif mark == "#" and starts_a_word:
            self._skip_to(self._find_next("\n"), _Context.COMMENT)
        elif token["end"]:
            self._due_documents.append(token)
        elif mark in ("\n", ";", "&&", "||"):
            self._end_command(mark)

    def _end_command(self, mark: str) -> None:
        while mark == "\n" and self._due_documents:
            self._skip_document(self._due_documents.pop(0))
        if not self._closers:
            self._command = self._position

    def _find_next(self, mark: str) -> int:
        found = self._text.find(mark, self._position)
        return len(self._text) if found < 0 else found

    def _skip_document(self, opener: re.Match[str]) -> None:
        indent = r"\t*" if opener["tabs"] else ""
        pattern = re.compile(rf"^{indent}{re.escape(opener['end'])}$\n?", re.MULTILINE)
        last_line = pattern.search(self._text, self._position)
        end = last_line.end() if last_line else len(self._text)
        self._skip_to(end, _Context.LITERAL_DOCUMENT if opener["quote"] else _Context.DOCUMENT)


class ShellCode:
    """Knows enough of the shell's quoting to spell a variable. A mistake here gives wrong text, and runs nothing."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans = _ShellScanner(text).scan()

    def _span_at(self, position: int) -> _Span:
        return self._spans[bisect_right(self._spans, position, key=lambda span: span.end)]

    def _command_at(self, position: int) -> str:
        start = self._span_at(position).command
        end = max(span.end for span in self._spans if span.command == start)
        return self._text[start:end]

    def is_text(self, position: int) -> bool:
        """Return whether a position is in quotes or in a here-document."""
        return self._span_at(position).context not in (_Context.CODE, _Context.COMMENT)

    def find_calls(self, program: str) -> Iterator[str]:
        """Yield the commands that run a program, and not those that only mention it."""
        for word in re.finditer(rf"(?<![\w.-]){program}\s", self._text):
            if self._is_call(word.start()):
                yield self._command_at(word.start())

    def _is_call(self, position: int) -> bool:
        span = self._span_at(position)
        before = self._text[span.command : position]
        if span.context is _Context.CODE:
            return not _IN_A_MESSAGE.search(before)
        is_quoted = span.context in (_Context.SINGLE_QUOTES, _Context.DOUBLE_QUOTES)
        return is_quoted and _READS_TEXT_AS_CODE.search(before) is not None

    def takes_any_text(self, position: int) -> bool:
        """Return whether a variable at this position is expanded, and is not then read as code once more."""
        span = self._span_at(position)
        before = self._text[span.command : position]
        if span.context is _Context.LITERAL_DOCUMENT or _IN_ARITHMETIC.search(before):
            return False
        if span.context is _Context.DOCUMENT and _IN_QUOTES_OF_A_SUBSHELL.search(before):
            return False
        if _READS_TEXT_AS_CODE.search(self._command_at(position)):
            return False
        return not self._is_run_later(position)

    def _is_run_later(self, position: int) -> bool:
        """Return whether the command here fills a variable or a file that a later command runs as code."""
        command = self._command_at(position)
        written = _WRITES_A_FILE.match(command)
        if written:
            return self._runs_file(written[1], after=position)
        assigned = _SETS_A_VARIABLE.match(command)
        return assigned is not None and self._runs_variable(assigned[1], after=position)

    def _runs_file(self, path: str, after: int) -> bool:
        runs = rf"(?:{_SHELL}\s+|\b(?:source|sbatch)\s+|{_COMMAND_START}(?:\.\s+)?)"
        return re.search(rf"""{runs}['"]?(?:\./)?{re.escape(path)}(?![\w.])""", self._text[after:]) is not None

    def _runs_variable(self, name: str, after: int) -> bool:
        for use in re.finditer(rf"(?<![\w-]){name}\b", self._text[after:]):
            position = after + use.start()
            if _READS_TEXT_AS_CODE.search(self._command_at(position)) or _IN_ARITHMETIC.search(self._text, 0, position):
                return True
        return False

    def reference(self, variable: str, position: int) -> str:
        """Return the text that expands to a variable's value at this position."""
        if self._span_at(position).context is _Context.SINGLE_QUOTES:
            return f"""'"${variable}"'"""
        # This form is one word outside quotes, and adds no quotes inside them or in a here-document.
        return f'${{{variable}+"${variable}"}}'
