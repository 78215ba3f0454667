"""finetune and eval."""

import os
import re
import sys
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from computeai_hpc.cli.common import (
    connect,
    current_folder,
    encoding_option,
    full_path,
    json_option,
    print_status,
    say_json,
    say_table,
)
from computeai_hpc.cli.follow import wait_for
from computeai_hpc.cli.models import model_source
from computeai_hpc.cli.progress import progress
from computeai_hpc.cli.submitted import report, ways_to_submit
from computeai_hpc.client import Client
from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.recipes.configuration import Method, Stage
from computeai_hpc.recipes.evaluation import Testing
from computeai_hpc.recipes.finetune import Tuning
from computeai_hpc.spec.command_line import InSections, job_options, spec_from

_ON_ONE_NODE = (
    "name", "project", "flavor", "gpus", "gres", "cpus_per_task", "mem", "time", "total_time", "partition", "account",
    "clusters", "qos", "constraint", "sbatch", "after", "python", "conda", "module", "setup", "env", "image",
)  # fmt: skip


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("model", metavar="MODEL|JOB|PATH|hf://ORG/NAME")
@click.option("--data", multiple=True, metavar="NAME[@VERSION][/PATH]", help="A dataset to learn from. Repeatable.")
@click.option("--method", type=click.Choice(get_args(Method), False), default="lora", help="Default: lora.")
@click.option("--stage", type=click.Choice(get_args(Stage), False), default="sft", help="Default: sft.")
@click.option("--merge", is_flag=True, help="Make a whole model of the adapter. With no --data, only that.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Any setting of LLaMA-Factory. Repeatable.")
@click.option("--skip-long-rows", is_flag=True, help="Train without the rows that are over the length limit.")
@encoding_option
@job_options(only=(*_ON_ONE_NODE, "nodes", "gpus_per_node", "ntasks", "ntasks_per_node", "retries", "save_time"))
@ways_to_submit
def finetune(model: str, dry_run: bool, wait: bool, follow: bool, as_json: bool, **values: Any) -> None:
    """Fine-tune a language model with LLaMA-Factory, by default on one GPU. Its result takes the job's name.

    With --gpus 0 it trains on CPUs.
    """
    own = {name: values.pop(name) for name in Tuning.__struct_fields__}
    client, tuning = connect(), msgspec.convert(own, Tuning)
    with progress() as watcher:
        tuned = client.recipes.finetune(
            model_source(client, model), tuning, spec_from(values), current_folder(), new_id(), dry_run, watcher
        )
    print_status(
        f"{plural(tuned.rows, 'row')} to learn from" + f", with this configuration:\n{tuned.configuration}" * dry_run
    )
    report(client, tuned.submitted, dry_run, wait, follow, as_json)


def _score(value: float | None) -> str | int | None:
    if value is None:
        return None
    return f"{value:.4g}" if value % 1 else int(value)


def _show(client: Client, model: str, as_json: bool) -> None:
    found = client.recipes.evaluations(model)
    if as_json:
        return say_json(found)
    if not found:
        return print_status(f"{model} has no evaluation yet. Try: computeai eval {model} --tasks hellaswag")
    rows: list[tuple[object, ...]] = []
    for one in found:
        names = list(one.scores) + [f"not complete: computeai status {one.job}"] * (not one.is_complete)
        for at, name in enumerate(names):
            values = (scores.get(name) for scores in (one.scores, one.base_scores)[: 1 + bool(one.base)])
            rows.append(("" if at else one.title, name, *map(_score, values)))
    say_table(("EVALUATION", "METRIC", found[0].model, *filter(None, [found[0].base])), rows)
    if found[-1].scores.get("cut answers") or found[-1].base_scores.get("cut answers"):
        print_status(
            "A cut answer reached --max-tokens or the end of the model's context, and is scored as far as it went."
        )
    return None


def _rubric(typed: str | None) -> str | None:
    if not typed or not (os.path.isfile(typed) or re.fullmatch(r"\S+\.(txt|md)", typed)):
        return typed
    try:
        return text_of(Path(typed).read_bytes(), typed, fix=SAVE_AS_UTF8)
    except OSError as error:
        raise InputError(f"cannot read {typed}", f"{error.strerror}.") from None


@click.command("eval", cls=InSections, no_args_is_help=True)
@click.argument("model", metavar="MODEL|JOB")
@click.option("--tasks", multiple=True, metavar="NAME,NAME", help="Tasks of lm-evaluation-harness.")
@click.option("--include-path", metavar="FOLDER", help="With the YAML files of your own tasks, on the cluster.")
@click.option("--fewshot", type=click.IntRange(0, 1000), metavar="N", help="Examples before each question of a task.")
@click.option("--data", metavar="NAME[@VERSION][/PATH]", help="Score its answers on a dataset.")
@click.option("--judge", metavar="ROUTE", help="A route or deployment that grades those answers from 1 to 5.")
@click.option("--rubric", metavar="TEXT|FILE", help="What the judge looks for.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N questions.")
@click.option("--max-tokens", type=click.IntRange(1), default=256, metavar="N", help="Of an answer. Default: 256.")
@click.option("--chat-template", is_flag=True, help="Put the questions of --tasks in the model's chat template.")
@click.option("--thinking", is_flag=True, help="Let the model think before each answer. The thought is not scored.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model or a task's data.")
@encoding_option
@job_options(only=_ON_ONE_NODE)
@click.option("--dry-run", is_flag=True, help="Print the sbatch file, and change nothing.")
@click.option("--wait", "-W", is_flag=True, help="Wait, and show the results. Ctrl-C detaches.")
@json_option
def eval(model: str, dry_run: bool, wait: bool, as_json: bool, **values: Any) -> None:
    """Evaluate a language model beside the one that it was trained from. Without --tasks or --data, show results."""
    own, client = {name: values.pop(name) for name in Testing.__struct_fields__}, connect()
    own["tasks"] = [name for text in own["tasks"] for name in text.replace(",", " ").split()]
    own |= {"rubric": _rubric(own["rubric"]), "include_path": own["include_path"] and full_path(own["include_path"])}
    if (testing := Testing(**own)) == Testing():
        return _show(
            client, os.path.basename(full_path(model)) if model.startswith(("/", ".", "~")) else model, as_json
        )
    with progress() as watcher:
        begun = client.recipes.evaluate(
            model_source(client, model), testing, spec_from(values), current_folder(), new_id(), dry_run, watcher
        )
    for submitted in begun.jobs[1:]:
        print_status(f"{submitted.name} grades the answers afterwards")
    if dry_run or not wait:
        print_status(f"The results will be in: computeai eval {begun.model}")
        return report(client, begun.jobs[0], dry_run, False, False, as_json)
    print_status(f"Submitted {begun.jobs[0].name}")
    for submitted in begun.jobs:
        if (now := wait_for(client, submitted.id, submitted.name)).state != "COMPLETED":
            print_status(f"{now.name}: {now.state}. {now.summary}\n  Try: computeai why {now.name}")
            sys.exit(1)
    return _show(client, begun.model, as_json)
