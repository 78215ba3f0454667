"""Talk to a served model.

computeai chat helper --with base "What is a shard?"
"""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_json, print_status, read_stdin
from computeai_hpc.client.connect.chat import Conversation, Sampling, Turn
from computeai_hpc.errors import ComputeAIError, InputError, printable


@click.command(no_args_is_help=True)
@click.argument("name", metavar="DEPLOYMENT|ROUTE")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@click.option("--with", "other", metavar="NAME", help="A second model, which gets the same prompts.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=float, metavar="0..2", help="The sampling temperature. Default: the model's.")
@click.option(
    "--top-p", type=float, metavar="0..1", help="Sample among this share of the likeliest tokens. Default: the model's."
)
@click.option("--max-tokens", type=int, metavar="N", help="The most tokens of an answer. Default: the model's.")
@json_option
def chat(
    name: str,
    words: tuple[str, ...],
    other: str | None,
    system: str | None,
    temperature: float | None,
    top_p: float | None,
    max_tokens: int | None,
    as_json: bool,
) -> None:
    """Talk to a language model. With a prompt, or with text on stdin, the command prints one answer and ends.

    While a router runs, a route comes before a deployment of the same name. ROUTER/MODEL picks among routers.
    """
    client = get_client()
    sampling = Sampling(system=system, temperature=temperature, top_p=top_p, max_tokens=max_tokens)
    conversations = [Conversation(client, model) for model in (name, other) if model]
    if not words and sys.stdin.isatty():
        _converse(conversations, sampling)
        return
    prompt = " ".join(words) or read_stdin()
    if not prompt.strip():
        raise InputError("there is nothing to ask", fix=f'computeai chat {name} "Hello"')
    _ask_once(conversations, prompt, sampling, as_json)


def _ask_once(conversations: list[Conversation], prompt: str, sampling: Sampling, as_json: bool) -> None:
    if as_json:
        print_json([_ask_quietly(conversation, prompt, sampling) for conversation in conversations])
        return
    for conversation in conversations:
        _ask_and_print(conversation, prompt, sampling, with_name=len(conversations) > 1)


def _converse(conversations: list[Conversation], sampling: Sampling) -> None:
    for line in _read_prompts():
        for conversation in conversations:
            if line == "/new":
                conversation.messages.clear()
                continue
            try:
                _ask_and_print(conversation, line, sampling, with_name=len(conversations) > 1)
            except KeyboardInterrupt:
                print_status("\n(stopped)")
            except ComputeAIError as error:
                print_status(f"\nerror: {error}")


def _read_prompts() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing this gives `input` its line editing and history.

    print_status("/new forgets the conversation. Ctrl-C stops an answer, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> ").strip()
            if line:
                yield line


def _ask_quietly(conversation: Conversation, prompt: str, sampling: Sampling) -> Turn:
    return asyncio.run(conversation.send(prompt, sampling, lambda _: None))


def _ask_and_print(conversation: Conversation, prompt: str, sampling: Sampling, with_name: bool) -> None:
    if with_name:
        click.secho(f"{printable(conversation.name)}:", bold=True)
    turn = asyncio.run(conversation.send(prompt, sampling, _print_piece))
    click.echo()
    print_status(f"({turn})")


def _print_piece(piece: str) -> None:
    click.echo(printable(piece.replace("\r", "")), nl=False)
