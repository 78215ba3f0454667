"""What a client can do with recipes. MODEL is a model, a job, a full path or a URL."""

from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.recipes import evaluation, finetune, scores
from computeai_hpc.recipes.evaluation import Begun, Testing
from computeai_hpc.recipes.finetune import Tuned, Tuning
from computeai_hpc.recipes.scores import Comparison
from computeai_hpc.spec.job import JobSpec


class Recipes:
    def __init__(self, site: Site) -> None:
        self._site = site

    @remote(once=True, uploads={"folder": "nothing", "source": "model"})
    def finetune(
        self,
        source: str,
        tuning: Tuning,
        spec: JobSpec,
        folder: str,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Tuned:
        return finetune.start(self._site, source, tuning, spec, Path(folder).resolve(), job_id, dry_run, watcher)

    @remote(once=True, uploads={"folder": "nothing", "source": "model"})
    def evaluate(
        self,
        source: str,
        testing: Testing,
        spec: JobSpec,
        folder: str,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Begun:
        return evaluation.start(self._site, source, testing, spec, Path(folder).resolve(), job_id, dry_run, watcher)

    @remote()
    def evaluations(self, source: str) -> list[Comparison]:
        return scores.comparisons(self._site, source)
