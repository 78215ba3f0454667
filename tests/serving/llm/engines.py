"""Make the revision that `serve` would, for an engine that no test can start."""

import json
import re
from pathlib import Path

from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.registry.models import CallingOptions, Models
from computeai_hpc.serving.deployments import commands, revisions
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.records import Batching
from computeai_hpc.storage.versions.records import Lineage
from tests.registry.hub import language_model

ASKING = "{% for message in messages %}{{ message.content }}{% endfor %}"
# The model opens its thought itself, unless the caller has turned thinking off.
THINKER = ASKING + "{# <tool_call> #}{% if enable_thinking is false %}<think></think>{% endif %}"


def add_model(site, folder, template=None, **config):
    folder.mkdir(exist_ok=True)
    for name, content in language_model(**config).items():
        (folder / name).write_bytes(content)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return Models(site).add(str(folder)).reference


def add_adapter(site, folder, base, template=None, **config):
    folder.mkdir(exist_ok=True)
    if template:
        (folder / "chat_template.jinja").write_text(template)
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            store = StoreResolver(site, "models").own
            if (own := store.path(store.find(base)) / name).exists():
                (folder / name).write_bytes(own.read_bytes())
    (folder / "adapter_config.json").write_text(json.dumps({"task_type": "CAUSAL_LM", **config}))
    (folder / "adapter_model.safetensors").write_bytes(language_model()["model.safetensors"])
    store = StoreResolver(site, "models").own
    version = store.find(Models(site).add(str(folder)).reference)
    return str(store.amend(version, lineage=Lineage(job="j", attempt="j/0/1", command=[], base=base)))


def placed(site, model, engine, *extra, **given):
    options = ServeOptions(engine=engine, arguments=list(extra))
    revision = revisions.find(site, model, CallingOptions(), options, Batching()).revision
    return commands.choose_environment(site, revision, JobSpec(**given), Path("/"), None)


def filled(revision, words, gpus):
    values = {"model": revision.path, "base": revision.command.base, "name": "helper", "gpus": gpus}
    values |= {"socket": "/tmp/engine.sock", "port": 8000}
    return [re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), word) for word in words]


def command_of(site, model, engine, *extra, gpus=1):
    """Return the words that the gateway would run in a user's own environment."""
    revision = commands.fit_to_gpus(site, placed(site, model, engine, *extra, module=["engine"]), gpus, None)
    return filled(revision, revision.command.words, gpus)
