"""Fine-tune a model with LLaMA-Factory.

computeai finetune hf://Qwen/Qwen3-0.6B --data support --name helper --merge --set num_train_epochs=2
"""

from typing import Any, get_args

import click

from computeai_hpc.cli.context import current_folder, get_client
from computeai_hpc.cli.options import encoding_option
from computeai_hpc.cli.output import print_status
from computeai_hpc.cli.progress import show_progress
from computeai_hpc.cli.submitting import ONE_NODE_OPTIONS, report_submitted, submit_options
from computeai_hpc.client.arguments import new_job_id, resolve_model
from computeai_hpc.client.types import FinetuneOptions, TuningMethod, TuningStage
from computeai_hpc.common.units import plural
from computeai_hpc.spec.command_line import InSections, job_options, make_spec


@click.command(cls=InSections, no_args_is_help=True)
@click.argument("model", metavar="MODEL|JOB|PATH|hf://ORG/NAME")
@click.option("--data", multiple=True, metavar="NAME[@VERSION][/PATH]", help="A dataset to learn from. Repeatable.")
@click.option(
    "--method", type=click.Choice(get_args(TuningMethod), case_sensitive=False), default="lora", help="Default: lora."
)
@click.option(
    "--stage", type=click.Choice(get_args(TuningStage), case_sensitive=False), default="sft", help="Default: sft."
)
@click.option("--merge", is_flag=True, help="Merge the adapter into a whole model. With no --data, only merge.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Any setting of LLaMA-Factory. Repeatable.")
@click.option("--skip-long-rows", is_flag=True, help="Train without the rows that are over the length limit.")
@encoding_option
@job_options(
    only=(*ONE_NODE_OPTIONS, "nodes", "gpus_per_node", "ntasks", "ntasks_per_node", "retries", "save_time", "time_min")
)
@submit_options
def finetune(
    model: str,
    data: tuple[str, ...],
    method: TuningMethod,
    stage: TuningStage,
    merge: bool,
    settings: tuple[str, ...],
    skip_long_rows: bool,
    encoding: str | None,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Fine-tune a language model with LLaMA-Factory, by default on one GPU. The new model takes the job's name.

    With --gpus 0, the job trains on CPUs.
    """
    client = get_client()
    tuning = FinetuneOptions(
        data=list(data),
        method=method,
        stage=stage,
        merge=merge,
        settings=list(settings),
        encoding=encoding,
        skip_long_rows=skip_long_rows,
    )
    with show_progress() as watcher:
        folder = current_folder()
        source = resolve_model(client, model, folder)
        tuned = client.recipes.finetune(source, tuning, make_spec(job_values), folder, new_job_id(), dry_run, watcher)
    summary = f"{plural(tuned.rows, 'row')} to learn from"
    if dry_run:
        summary += f", with this configuration:\n{tuned.configuration}"
    print_status(summary)
    report_submitted(client, tuned.submitted, dry_run, wait, follow, as_json)
