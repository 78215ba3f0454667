"""Give commands to vLLM's or SGLang's own argument parser, in its own Python. It prints what each came to.

Standard input has a list of commands. vLLM also reads each of the answers in the first argument, with the parsers
that the command names.
"""

import json
import sys


def by_vllm(words):
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    # The parser's defaults need a platform, and the machine may have no GPU.
    platforms.current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    command = ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(words[1:])
    command.validate(options)
    return vars(options) | {"answers": read_answers(options)}


def read_answers(options):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager
    from vllm.tokenizers import get_tokenizer

    tokenizer = get_tokenizer(options.model_tag)
    parser = ParserManager.get_parser(
        options.tool_call_parser, options.reasoning_parser, options.enable_auto_tool_choice, tokenizer=tokenizer
    )
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], tools=[tool])
    found = []
    for answer in json.loads(sys.argv[1]) if parser else []:
        thought, text, calls = parser(tokenizer).parse(answer, request, enable_auto_tools=True)
        found.append({"thought": thought, "text": text, "calls": [call.name for call in calls or []]})
    return found


def by_sglang(words):
    import argparse

    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return vars(parser.parse_args(words[3:]))


results = [by_vllm(words) if words[0] == "vllm" else by_sglang(words) for words in json.load(sys.stdin)]
print("\n" + json.dumps(results, default=repr))
