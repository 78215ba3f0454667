"""Start fine-tunes, evaluations and runs over a dataset, and report scores."""

from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.recipes import evaluation, finetune, scores
from computeai_hpc.recipes.evaluation import Begun, EvaluationOptions
from computeai_hpc.recipes.finetune import FinetuneOptions, Tuned
from computeai_hpc.recipes.inference.options import InferenceOptions
from computeai_hpc.recipes.scores import Comparison
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.spec.job import JobSpec


class Recipes:
    """The client's topic for recipes. A `source` is a model, a job, a full path or a URL."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote(once=True, uploads={"folder": "nothing", "source": "model"})
    def finetune(
        self,
        source: str,
        tuning: FinetuneOptions,
        spec: JobSpec,
        folder: str,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Tuned:
        """Check the rows, and submit a job that fine-tunes the model."""
        return finetune.start(self._site, source, tuning, spec, Path(folder).resolve(), job_id, dry_run, watcher)

    @remote(once=True, uploads={"folder": "nothing", "source": "model"})
    def evaluate(
        self,
        source: str,
        testing: EvaluationOptions,
        spec: JobSpec,
        folder: str,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Begun:
        """Submit the jobs that score the model and its base."""
        return evaluation.start(self._site, source, testing, spec, Path(folder).resolve(), job_id, dry_run, watcher)

    @remote(once=True, uploads={"calling": "loader", "source": "model"})
    def infer(
        self,
        source: str,
        options: InferenceOptions,
        spec: JobSpec,
        calling: CallingOptions,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Submitted:
        """Submit a job that runs the model over a dataset. Here a `source` may also be a deployment."""
        from computeai_hpc.recipes.inference import start

        return start.start(self._site, source, options, spec, calling, job_id, dry_run, watcher)

    @remote()
    def evaluations(self, source: str) -> list[Comparison]:
        """Return the model's evaluations, oldest first, each beside the scores of its base."""
        return scores.list_comparisons(self._site, source)
