"""Evaluate a model beside its base model.

computeai eval helper --tasks hellaswag,arc_easy --wait
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from computeai_hpc.cli.context import current_folder, full_path, get_client
from computeai_hpc.cli.following import summarise_run, wait_for
from computeai_hpc.cli.options import dry_run_option, encoding_option, json_option
from computeai_hpc.cli.output import print_json, print_status, print_table
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.cli.submitting import ONE_NODE_OPTIONS, report_submitted
from computeai_hpc.client import Client
from computeai_hpc.client.arguments import new_job_id, resolve_model
from computeai_hpc.client.types import EvaluationOptions
from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode
from computeai_hpc.errors import InputError
from computeai_hpc.spec.command_line import InSections, job_options, make_spec

if TYPE_CHECKING:
    from computeai_hpc.client.types import Comparison, Submitted


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("model", metavar="MODEL|JOB")
@click.option("--tasks", multiple=True, metavar="NAME,NAME", help="Tasks of lm-evaluation-harness.")
@click.option("--include-path", metavar="FOLDER", help="A folder on the cluster with the YAML files of your own tasks.")
@click.option("--fewshot", type=click.IntRange(0, 1000), metavar="N", help="Examples before each question of a task.")
@click.option("--data", metavar="NAME[@VERSION][/PATH]", help="Score the model's answers on a dataset.")
@click.option("--judge", metavar="ROUTE", help="A route or deployment that grades those answers from 1 to 5.")
@click.option("--rubric", metavar="TEXT|FILE", help="What the judge looks for.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Ask only the first N questions.")
@click.option(
    "--max-tokens", type=click.IntRange(1), default=256, metavar="N", help="The most tokens of an answer. Default: 256."
)
@click.option("--chat-template", is_flag=True, help="Put the questions of --tasks in the model's chat template.")
@click.option("--thinking", is_flag=True, help="Let the model think before each answer. The thought is not scored.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model or a task's data.")
@encoding_option
@job_options(only=ONE_NODE_OPTIONS)
@dry_run_option
@click.option("--wait", "-W", is_flag=True, help="Wait, and show the results. Ctrl-C detaches.")
@json_option
def eval(
    model: str,
    tasks: tuple[str, ...],
    include_path: str | None,
    fewshot: int | None,
    data: str | None,
    judge: str | None,
    rubric: str | None,
    limit: int | None,
    max_tokens: int,
    chat_template: bool,
    thinking: bool,
    trust_remote_code: bool,
    encoding: str | None,
    dry_run: bool,
    wait: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Evaluate a language model beside the model that it was trained from.

    Without --tasks or --data, this shows the results of earlier evaluations.
    """
    client = get_client()
    testing = EvaluationOptions(
        tasks=" ".join(tasks).replace(",", " ").split(),
        rubric=_read_rubric(rubric),
        include_path=include_path and full_path(include_path),
        fewshot=fewshot,
        data=data,
        judge=judge,
        limit=limit,
        max_tokens=max_tokens,
        encoding=encoding,
        chat_template=chat_template,
        thinking=thinking,
        trust_remote_code=trust_remote_code,
    )
    if testing == EvaluationOptions():
        is_path = model.startswith(("/", ".", "~"))
        _print_results(client, os.path.basename(full_path(model)) if is_path else model, as_json)
        return
    with show_progress() as watcher:
        folder = current_folder()
        source = resolve_model(client, model, folder)
        begun = client.recipes.evaluate(source, testing, make_spec(job_values), folder, new_job_id(), dry_run, watcher)
    answering_job, *judging_jobs = begun.jobs
    for job in judging_jobs:
        print_status(f"{job.name} grades the answers afterwards")
    if dry_run or not wait:
        print_status(f"The results will be in: computeai eval {begun.model}")
        report_submitted(client, answering_job, dry_run, wait=False, follow=False, as_json=as_json)
        return
    print_status(f"Submitted {answering_job.name}")
    for job in begun.jobs:
        _wait_until_completed(client, job)
    _print_results(client, begun.model, as_json)


def _read_rubric(typed: str | None) -> str | None:
    """Return the text of the file that --rubric names, or else the option's own text."""
    if not typed:
        return typed
    names_a_file = os.path.isfile(typed) or re.fullmatch(r"\S+\.(txt|md)", typed)
    if not names_a_file:
        return typed
    try:
        return decode(Path(typed).read_bytes(), typed, fix=SAVE_AS_UTF8)
    except OSError as error:
        raise InputError(f"cannot read {typed}", f"{error.strerror}.") from None


def _wait_until_completed(client: Client, job: Submitted) -> None:
    """Wait for a job, and exit with 1 unless it completes."""
    status = wait_for(client, job.id, job.name)
    if status.state != "COMPLETED":
        print_status(f"{status.name}: {status.state}. {status.summary}\n  Try: computeai why {status.name}")
        sys.exit(1)
    for line in summarise_run(client, status):
        print_status(line)


def _print_results(client: Client, model: str, as_json: bool) -> None:
    evaluations = client.recipes.evaluations(model)
    if as_json:
        print_json(evaluations)
        return
    if not evaluations:
        print_status(f"{model} has no evaluation yet. Try: computeai eval {model} --tasks hellaswag")
        return
    header = ["EVALUATION", "METRIC", evaluations[0].model]
    if evaluations[0].base:
        header.append(evaluations[0].base)
    print_table(header, [row for evaluation in evaluations for row in _make_rows(evaluation)])
    latest = evaluations[-1]
    if latest.scores.get("cut answers") or latest.base_scores.get("cut answers"):
        print_status(
            "A cut answer reached --max-tokens or the end of the model's context, and is scored as far as it went."
        )


def _make_rows(evaluation: Comparison) -> list[list[object]]:
    """Return a row for each metric. Only the first row has the evaluation's title."""
    metrics = list(evaluation.scores)
    if not evaluation.is_complete:
        metrics.append(f"not complete: computeai status {evaluation.job}")
    rows: list[list[object]] = []
    for metric in metrics:
        title = "" if rows else evaluation.title
        row: list[object] = [title, metric, _format_score(evaluation.scores.get(metric))]
        if evaluation.base:
            row.append(_format_score(evaluation.base_scores.get(metric)))
        rows.append(row)
    return rows


def _format_score(value: float | None) -> str | None:
    if value is None:
        return None
    is_whole = value % 1 == 0
    return str(int(value)) if is_whole else f"{value:.4g}"
