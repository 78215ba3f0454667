"""The form that deploys a model, which several screens open."""

from typing import Any

from computeai_hpc.client.arguments import new_job_id, resolve_model
from computeai_hpc.client.types import CallingOptions, ServeOptions
from computeai_hpc.errors import InputError
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.form import Answers, Question, split_words

_QUESTIONS = (
    Question("Model", "NAME[@VERSION], a job, or a path"),
    Question("Name", "the model's own"),
    Question("GPUs", "none"),
    Question("Replicas", "1"),
    Question("Idle time", "the site's"),
    Question("Options", "of `run`, such as --partition gpu --total-time 8h"),
)


def ask_and_deploy(screen: ListingScreen[Any], model: str = "") -> None:
    """Open the form, deploy the model, and go to the screen of deployments."""
    shared = screen.shared

    def deploy(answers: Answers) -> str:
        options = ServeOptions(replicas=_parse_replicas(answers["Replicas"]), idle_timeout=answers["Idle time"] or None)
        from_fields = JobSpec(name=answers["Name"] or None, gpus=answers["GPUs"] or None)
        spec = overlay(command_line.parse(split_words(answers["Options"])), from_fields)
        client = shared.make_client()
        source = resolve_model(client, answers["Model"], shared.project)
        calling = CallingOptions(folder=shared.project)
        launched = client.deployments.serve(
            source, spec, options, calling, new_job_id(), watcher=screen.report_progress
        )
        return launched.name

    def show_deployment(name: str) -> None:
        shared.show_notice(f"Submitted {name}")
        shared.action_page("serve")

    screen.ask_and_perform("Deploy a model", _QUESTIONS, deploy, {"Model": model}, show_deployment)


def _parse_replicas(typed: str) -> int:
    if not typed:
        return 1
    if not typed.isdecimal() or len(typed) > 9:
        raise InputError(f'"{typed}" is not a number of replicas')
    return int(typed)
