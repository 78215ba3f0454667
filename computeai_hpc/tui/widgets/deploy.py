"""The form that deploys a model."""

from computeai_hpc.client import Client
from computeai_hpc.common.text import model_source
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.registry.models import Calling
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.listing import Listing, words_of

_QUESTIONS = (
    Question("Model", "NAME[@VERSION], a job, or a path"),
    Question("Name", "the model's own"),
    Question("GPUs", "none"),
    Question("Replicas", "1"),
    Question("Idle time", "the site's"),
    Question("Options", "of `run`, such as --partition gpu --total-time 8h"),
)


def source_of(typed: str, folder: str, client: Client) -> str:
    return model_source(typed, folder, client.models.names(), client.jobs.names())


def deploy(screen: Listing, model: str = "") -> None:
    def go(answers: Answers) -> str:
        app, replicas = screen.main, answers["Replicas"] or "1"
        if not replicas.isdecimal() or len(replicas) > 9:
            raise InputError(f'"{replicas}" is not a number of replicas')
        spec = overlay(
            command_line.parse(words_of(answers["Options"])),
            JobSpec(name=answers["Name"] or None, gpus=answers["GPUs"] or None),
        )
        options = Serving(replicas=int(replicas), idle_timeout=answers["Idle time"] or None)
        source, calling = source_of(answers["Model"], app.project, app.actor()), Calling(folder=app.project)
        return (
            app.actor().deployments.serve(source, spec, options, calling, new_id(), watcher=screen.watch_progress).name
        )

    def done(name: str) -> None:
        screen.main.tell(f"Submitted {name}")
        screen.main.action_page("serve")

    screen.inquire("Deploy a model", _QUESTIONS, go, {"Model": model}, done)
