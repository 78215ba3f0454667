"""Give TensorBoard its data from memory.

Event files cannot take back the steps that a resumed job does again, and would be left behind by a killed process.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tensorboard.data import provider
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.plugins.scalar import metadata as scalars

from computeai_hpc.client.tensorboard.following import FollowedJobs

if TYPE_CHECKING:
    from computeai_hpc.client.types import CurvePoint, MetricCurve, TaskSeries

ByRunAndTag = dict[str, dict[str, Any]]


def _make_datum(point: CurvePoint) -> Any:
    value = math.nan if point.value is None else point.value
    return provider.ScalarDatum(step=point.place, wall_time=point.time, value=value)


def _admits(run_tag_filter: Any, run: str, tag: str) -> bool:
    if run_tag_filter is None:
        return True
    has_run = run_tag_filter.runs is None or run in run_tag_filter.runs
    return has_run and (run_tag_filter.tags is None or tag in run_tag_filter.tags)


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _encode_parameters(run: TaskSeries) -> bytes:
    """Return a task's parameters as the record that TensorBoard's table of hyperparameters reads."""
    start = plugin_data_pb2.SessionStartInfo(group_name=run.name, start_time_secs=run.started)
    for name, value in run.parameters.items():
        if _is_number(value):
            start.hparams[name].number_value = float(value)
        else:
            start.hparams[name].string_value = value
    record = plugin_data_pb2.HParamsPluginData(session_start_info=start, version=hparams.PLUGIN_DATA_VERSION)
    return bytes(record.SerializeToString())


class JobsProvider(provider.DataProvider):  # type: ignore[misc]
    """TensorBoard's interface to its data. It has one experiment, so the methods pass over `experiment_id`."""

    def __init__(self, jobs: FollowedJobs, title: str) -> None:
        self._jobs = jobs
        self._title = title

    def experiment_metadata(self, ctx: object = None, **_: object) -> Any:
        return provider.ExperimentMetadata(data_location=self._title)

    def list_plugins(self, ctx: object = None, **_: object) -> list[str]:
        if any(run.parameters for run in self._jobs.read().values()):
            return [scalars.PLUGIN_NAME, hparams.PLUGIN_NAME]
        return [scalars.PLUGIN_NAME]

    def list_runs(self, ctx: object = None, **_: object) -> list[Any]:
        return [provider.Run(run.name, run.name, run.started) for run in self._jobs.read().values()]

    def _select(self, plugin_name: str, run_tag_filter: Any) -> Iterator[tuple[str, str, MetricCurve]]:
        """Yield each run's name, tag and curve. Steps and epochs never share a chart, since they cannot be compared."""
        if plugin_name != scalars.PLUGIN_NAME:
            return
        runs = self._jobs.read().values()
        with_steps = {name for run in runs for name, curve in run.curves.items() if curve.axis == "step"}
        for run in runs:
            for name, curve in run.curves.items():
                tag = f"{name} by epoch" if curve.axis == "epoch" and name in with_steps else name
                if _admits(run_tag_filter, run.name, tag):
                    yield run.name, tag, curve

    def list_scalars(
        self, ctx: object = None, *, plugin_name: str, run_tag_filter: Any = None, **_: object
    ) -> ByRunAndTag:
        found: ByRunAndTag = defaultdict(dict)
        for run, tag, curve in self._select(plugin_name, run_tag_filter):
            found[run][tag] = provider.ScalarTimeSeries(
                max_step=curve.points[-1].place,
                max_wall_time=curve.points[-1].time,
                plugin_content=b"",
                description=f"The horizontal axis counts {curve.axis}s.",
                display_name=tag,
            )
        return dict(found)

    def read_scalars(
        self, ctx: object = None, *, plugin_name: str, run_tag_filter: Any = None, **_: object
    ) -> ByRunAndTag:
        """Return whole curves, which have no more points than TensorBoard asks for."""
        found: ByRunAndTag = defaultdict(dict)
        for run, tag, curve in self._select(plugin_name, run_tag_filter):
            found[run][tag] = list(map(_make_datum, curve.points))
        return dict(found)

    def read_last_scalars(
        self, ctx: object = None, *, plugin_name: str, run_tag_filter: Any = None, **_: object
    ) -> ByRunAndTag:
        found: ByRunAndTag = defaultdict(dict)
        for run, tag, curve in self._select(plugin_name, run_tag_filter):
            found[run][tag] = _make_datum(curve.points[-1])
        return dict(found)

    def list_tensors(
        self, ctx: object = None, *, plugin_name: str, run_tag_filter: Any = None, **_: object
    ) -> ByRunAndTag:
        """List the parameters of a sweep's tasks, which TensorBoard keeps in the description of a tensor."""
        if plugin_name != hparams.PLUGIN_NAME:
            return {}
        tag = hparams.SESSION_START_INFO_TAG
        found = {}
        for run in self._jobs.read().values():
            if run.parameters and _admits(run_tag_filter, run.name, tag):
                content = _encode_parameters(run)
                series = provider.TensorTimeSeries(
                    max_step=0, max_wall_time=run.started, plugin_content=content, description="", display_name=""
                )
                found[run.name] = {tag: series}
        return found

    def list_blob_sequences(self, ctx: object = None, **_: object) -> ByRunAndTag:
        return {}
