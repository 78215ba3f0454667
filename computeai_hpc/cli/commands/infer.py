"""Run a model over a whole dataset.

computeai infer vision --data photos --name labels --gpus 1 --wait
computeai infer sentiment --data reviews --column body --id review_id --shards 8
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.model_options import calling_options
from computeai_hpc.cli.options import encoding_option
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.cli.submitting import ONE_NODE_OPTIONS, report_submitted, submit_options
from computeai_hpc.client.arguments import new_job_id, resolve_model
from computeai_hpc.client.types import InferenceOptions
from computeai_hpc.spec.command_line import InSections, job_options, make_spec

if TYPE_CHECKING:
    from computeai_hpc.client.types import CallingOptions

_JOB_OPTIONS = (
    *(name for name in ONE_NODE_OPTIONS if name not in ("name", "image")),
    *("max_parallel", "retries", "time_min", "stall_timeout"),
)


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("model", metavar="MODEL|DEPLOYMENT|JOB|PATH")
@click.option("--data", required=True, metavar="NAME[@VERSION][/PATH]", help="The dataset, or a file or folder in it.")
@click.option("--name", metavar="NAME", help="The dataset for the results, and the job. Default: DATA-MODEL.")
@click.option("--column", multiple=True, metavar="[INPUT=]NAME,NAME", help="The columns of an input. Repeatable.")
@click.option("--id", metavar="NAME", help="The column of the rows' ids. Default: id, or else FILE:ROW.")
@encoding_option
@click.option("--shards", type=int, default=1, metavar="N", help="Divide the rows among N tasks of an array.")
@click.option("--batch-size", type=int, metavar="N", help="Rows in a batch. Default: 32, or 16 prompts.")
@click.option("--max-bad", type=float, default=50, metavar="PERCENT", help="Fail if more rows are bad. Default: 50.")
@click.option("--max-tokens", type=int, metavar="N", help="The most tokens of a language model's answer. Default: 256.")
@click.option("--system", metavar="TEXT", help="The system prompt, for rows that have none.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with a language model.")
@calling_options
@job_options(only=_JOB_OPTIONS)
@submit_options
def infer(
    model: str,
    data: str,
    column: tuple[str, ...],
    id: str | None,
    encoding: str | None,
    shards: int,
    batch_size: int | None,
    max_bad: float,
    max_tokens: int | None,
    system: str | None,
    trust_remote_code: bool,
    calling: CallingOptions,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Run a model over pictures, sounds, or the rows of CSV, JSON lines or Parquet files, in a job.

    The results become a version of a dataset, with one row for each input, in order.
    """
    client = get_client()
    options = InferenceOptions(
        data=data,
        columns=list(column),
        id_column=id,
        encoding=encoding,
        shards=shards,
        batch_size=batch_size,
        max_bad=max_bad,
        max_tokens=max_tokens,
        system=system,
        trust_remote_code=trust_remote_code,
    )
    with show_progress() as watcher:
        source = model if model in client.deployments.names() else resolve_model(client, model, current_folder())
        submitted = client.recipes.infer(
            source, options, make_spec(job_values), calling, new_job_id(), dry_run, watcher
        )
    report_submitted(client, submitted, dry_run, wait, follow, as_json)
