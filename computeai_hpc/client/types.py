"""The types that the client takes and returns, so that a front end imports no package below the client.

Import a result type under TYPE_CHECKING only. A front end builds arguments at run time, so their types are also
named in _ARGUMENT_MODULES, and each is imported when it is first asked for. No command pays for another's types.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from computeai_hpc.client.remote.sync.outputs import CopiedOutputs as CopiedOutputs
    from computeai_hpc.cluster.capacity import Capacity as Capacity
    from computeai_hpc.cluster.capacity import SubmitChoices as SubmitChoices
    from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts as ClusterFacts
    from computeai_hpc.cluster.teams.admin import ApplyResult as ApplyResult
    from computeai_hpc.cluster.teams.projects import Project as Project
    from computeai_hpc.cluster.teams.usage import By as UsageGrouping
    from computeai_hpc.cluster.teams.usage import UsageReport as UsageReport
    from computeai_hpc.cluster.teams.usage import UsageRow as UsageRow
    from computeai_hpc.jobs.report.job_report import JobReport as JobReport
    from computeai_hpc.jobs.results.code_changes import CodeChange as CodeChange
    from computeai_hpc.jobs.results.comparison import JobDiff as JobDiff
    from computeai_hpc.jobs.results.comparison import ValuePair as ValuePair
    from computeai_hpc.jobs.results.outputs import OutputListing as OutputListing
    from computeai_hpc.jobs.results.series import CurvePoint as CurvePoint
    from computeai_hpc.jobs.results.series import MetricCurve as MetricCurve
    from computeai_hpc.jobs.results.series import TaskSeries as TaskSeries
    from computeai_hpc.jobs.status.all_jobs import EncodedJobs as EncodedJobs
    from computeai_hpc.jobs.status.diagnosis import Explanation as Explanation
    from computeai_hpc.jobs.status.job_list import ActiveJobs as ActiveJobs
    from computeai_hpc.jobs.status.job_list import EndedJobs as EndedJobs
    from computeai_hpc.jobs.status.job_list import JobRow as JobRow
    from computeai_hpc.jobs.status.logs import LogMatch as LogMatch
    from computeai_hpc.jobs.status.logs import LogPiece as LogPiece
    from computeai_hpc.jobs.status.reports import AttemptStatus as AttemptStatus
    from computeai_hpc.jobs.status.reports import JobStatus as JobStatus
    from computeai_hpc.jobs.status.reports import RoleStatus as RoleStatus
    from computeai_hpc.jobs.status.results import CheckpointReport as CheckpointReport
    from computeai_hpc.jobs.status.results import Curves as Curves
    from computeai_hpc.jobs.status.results import NodeUsage as NodeUsage
    from computeai_hpc.jobs.status.results import TaskMetrics as TaskMetrics
    from computeai_hpc.jobs.submission.dispatch import Submitted as Submitted
    from computeai_hpc.jobs.submission.remove import Removal as Removal
    from computeai_hpc.jobs.submission.user_script import Prepared as Prepared
    from computeai_hpc.jobs.submission.user_script import SbatchRequest as SbatchRequest
    from computeai_hpc.recipes.configuration import Method as TuningMethod
    from computeai_hpc.recipes.configuration import Stage as TuningStage
    from computeai_hpc.recipes.evaluation import EvaluationOptions as EvaluationOptions
    from computeai_hpc.recipes.finetune import FinetuneOptions as FinetuneOptions
    from computeai_hpc.recipes.inference.options import InferenceOptions as InferenceOptions
    from computeai_hpc.recipes.scores import Comparison as Comparison
    from computeai_hpc.registry.catalogue import Listed as Listed
    from computeai_hpc.registry.collection import Collection as Collection
    from computeai_hpc.registry.collection import VersionInfo as VersionInfo
    from computeai_hpc.registry.models import CallingOptions as CallingOptions
    from computeai_hpc.registry.readiness import Interface as Interface
    from computeai_hpc.runtime.metrics.merging import By as MetricsGrouping
    from computeai_hpc.runtime.metrics.sources import Kind as MetricsSource
    from computeai_hpc.serving.deployments.keys import KeyStatus as KeyStatus
    from computeai_hpc.serving.deployments.keys import NewKey as NewKey
    from computeai_hpc.serving.deployments.launch import Launched as Launched
    from computeai_hpc.serving.deployments.options import LARGEST_EXAMPLE as LARGEST_EXAMPLE
    from computeai_hpc.serving.deployments.options import ServeOptions as ServeOptions
    from computeai_hpc.serving.deployments.status import DeploymentStatus as DeploymentStatus
    from computeai_hpc.serving.deployments.token_usage import By as TokenGrouping
    from computeai_hpc.serving.deployments.token_usage import TokenLine as TokenLine
    from computeai_hpc.serving.deployments.token_usage import TokenReport as TokenReport
    from computeai_hpc.serving.sessions.api import SessionStatus as SessionStatus
    from computeai_hpc.serving.sessions.kinds import Kind as SessionKind
    from computeai_hpc.storage.deployments.routing import Protocol as ProviderProtocol
    from computeai_hpc.storage.deployments.routing import Route as Route
    from computeai_hpc.storage.versions.records import Repricing as Repricing

    # A type checker exports a type under a new name only if the name is listed.
    __all__ = [
        "MetricsGrouping",
        "MetricsSource",
        "ProviderProtocol",
        "SessionKind",
        "TokenGrouping",
        "TuningMethod",
        "TuningStage",
        "UsageGrouping",
    ]

# Each is the module under computeai_hpc, and the name there.
_ARGUMENT_MODULES = {
    "CallingOptions": "registry.models:CallingOptions",
    "LARGEST_EXAMPLE": "serving.deployments.options:LARGEST_EXAMPLE",
    "ProviderProtocol": "storage.deployments.routing:Protocol",
    "Repricing": "storage.versions.records:Repricing",
    "SbatchRequest": "jobs.submission.user_script:SbatchRequest",
    "ServeOptions": "serving.deployments.options:ServeOptions",
    "EvaluationOptions": "recipes.evaluation:EvaluationOptions",
    "InferenceOptions": "recipes.inference.options:InferenceOptions",
    "TokenLine": "serving.deployments.token_usage:TokenLine",
    "FinetuneOptions": "recipes.finetune:FinetuneOptions",
    "TuningMethod": "recipes.configuration:Method",
    "TuningStage": "recipes.configuration:Stage",
    "UsageGrouping": "cluster.teams.usage:By",
    "UsageRow": "cluster.teams.usage:UsageRow",
}

# A type checker that saw this function would accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ARGUMENT_MODULES:
            raise AttributeError(f"{name} is not in {__name__} at run time")
        module, _, own_name = _ARGUMENT_MODULES[name].partition(":")
        return getattr(import_module(f"computeai_hpc.{module}"), own_name)
