"""chat."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from computeai_hpc.cli.common import connect, json_option, piped_text, print_status, say_json
from computeai_hpc.client.connect.chat import Conversation, Sampling, Turn
from computeai_hpc.errors import ComputeAIError, InputError, printable


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401

    print_status("/new forgets the conversation. Ctrl-C stops an answer, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> ").strip():
                yield line


def _write(piece: str) -> None:
    click.echo(printable(piece.replace("\r", "")), nl=False)


def _turn(conversation: Conversation, text: str, sampling: Sampling, is_one_of_two: bool, as_json: bool) -> Turn:
    if is_one_of_two and not as_json:
        click.secho(f"{printable(conversation.name)}:", bold=True)
    turn = asyncio.run(conversation.say(text, sampling, (lambda _: None) if as_json else _write))
    if not as_json:
        click.echo()
        print_status(f"({turn})")
    return turn


@click.command(no_args_is_help=True)
@click.argument("name", metavar="DEPLOYMENT|ROUTE")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@click.option("--with", "other", metavar="NAME", help="A second model, which is asked the same.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=float, metavar="0..2", help="Default: the model's, as for the next two.")
@click.option("--top-p", type=float, metavar="0..1", help="Sample among this share of the likeliest tokens.")
@click.option("--max-tokens", type=int, metavar="N", help="Of an answer.")
@json_option
def chat(name: str, words: tuple[str, ...], other: str | None, as_json: bool, **values: Any) -> None:
    """Talk to a language model. With a prompt, or with text on stdin, there is one answer.

    While a router runs, a route comes before a deployment of the same name. ROUTER/MODEL picks among routers.
    """
    client, sampling = connect(), Sampling(**values)
    conversations = [Conversation(client, one) for one in filter(None, (name, other))]
    if words or not sys.stdin.isatty():
        if not (text := " ".join(words) or piped_text()).strip():
            raise InputError("there is nothing to ask", fix=f'computeai chat {name} "Hello"')
        turns = [_turn(one, text, sampling, bool(other), as_json) for one in conversations]
        return say_json(turns) if as_json else None
    for line in _typed():
        for conversation in conversations:
            try:
                if line == "/new":
                    conversation.messages.clear()
                else:
                    _turn(conversation, line, sampling, bool(other), False)
            except KeyboardInterrupt:
                print_status("\n(stopped)")
            except ComputeAIError as error:
                print_status(f"\nerror: {error}")
    return None
