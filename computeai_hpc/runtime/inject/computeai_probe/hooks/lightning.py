"""Lightning, under either of its package names: record its saves, and save and resume `Trainer.fit`.

Lightning's own resuming starts a half-done epoch's data from its beginning, with other random numbers. So a resumed
loop is told that a new epoch begins, and is then wound forward to the batch at which it was saved.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from .. import events, fit, program, randomness, saves
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("Lightning")
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}  # They run the training loop for trials of their own.
_runs: dict[int, LightningRun] = {}  # By the id of the trainer.


def hook_slurm(module: Any) -> None:
    """Keep Lightning from taking our srun for one that has started its ranks. A user's own srun is left alone."""
    if "COMPUTEAI_RANK" in os.environ:
        module.SLURMEnvironment.detect = staticmethod(lambda: False)


def hook_fabric(module: Any) -> None:
    library = HookedLibrary("Lightning Fabric", module.__name__.partition(".")[0], oldest=(2, 0), newest_major=2)
    library.wrap(module.Fabric, "save", _save_fabric)
    library.wrap(module.Fabric, "load", _load)


def _save_fabric(call: HookedCall) -> Steps:
    values = call.argument(2, "state").values()
    has_optimizer = any(hasattr(value, "param_groups") for value in values)
    holds = saves.EVERYTHING if has_optimizer else {"weights"}
    # Fabric saves each module as the state_dict of the module within its wrappers.
    state = call.argument(2, "state")
    call.layout = saves.record_layout({key: getattr(value, "_original_module", value) for key, value in state.items()})
    yield from saves.saving(call, call.argument(1, "path"), "Lightning", holds)


def _load(call: HookedCall) -> Steps:
    yield from saves.loading(call, call.argument(1, "path"), "Lightning")


def hook_trainer(module: Any) -> None:
    package = module.__name__[: -len(".trainer.trainer")]
    library = HookedLibrary("Lightning", package.partition(".")[0], oldest=(2, 0), newest_major=2)
    library.on_step_aside = _abandon_runs
    connector = module._CheckpointConnector
    library.wrap(module.Trainer, "save_checkpoint", _save)
    library.wrap(module.Trainer, "fit", _name_call)
    library.wrap(connector, "_restore_modules_and_callbacks", _choose_checkpoint)
    library.wrap(connector, "restore_callbacks", _keep_best_scores)
    library.wrap(module._FitLoop, "run", _run_fit_loop)
    library.wrap(module._TrainingEpochLoop, "advance", _advance)
    library.wrap(sys.modules[f"{package}.loops.fetchers"]._DataFetcher, "__iter__", _start_epoch)


def _abandon_runs() -> None:
    while _runs:
        _runs.popitem()[1].fit.end(failed=True)


def _save(call: HookedCall) -> Steps:
    holds = {"weights"} if call.argument(2, "weights_only") else saves.EVERYTHING
    call.layout = saves.record_layout({"state_dict": call.args[0].lightning_module})
    yield from saves.saving(call, call.argument(1, "filepath"), "Lightning", holds)


def _name_call(call: HookedCall) -> Steps:
    # The name is kept on the trainer, which some strategies send to processes of their own.
    trainer = call.args[0]
    trainer._computeai_call = program.name_call()
    trainer._computeai_wants_newest = call.argument(5, "ckpt_path") == "last"
    yield
    del trainer._computeai_call, trainer._computeai_wants_newest
    if id(trainer) in _runs:
        _runs.pop(id(trainer)).fit.end(failed=True)


def _is_plain_fit(trainer: Any) -> bool:
    """Return whether the trainer is in `fit`, with no tuner and no fast_dev_run."""
    is_tuning = any(kind.__name__ in _TUNERS for callback in trainer.callbacks for kind in type(callback).__mro__)
    return hasattr(trainer, "_computeai_call") and not is_tuning and not trainer.fast_dev_run


def _choose_checkpoint(call: HookedCall) -> Steps:
    trainer = call.args[0].trainer
    origin = call.argument(1, "checkpoint_path")
    if _is_plain_fit(trainer) and events.orders()["manages_fits"] and id(trainer) not in _runs:
        run = LightningRun(trainer, origin and (saves.path_of(origin) or str(origin)))
        _runs[id(trainer)] = run
        run.fit.begin()
        if run.fit.checkpoint:
            call.replace(1, "checkpoint_path", run.fit.checkpoint)
            # This job wrote the file, and hyperparameters may be any object.
            if "weights_only" in call.function.__code__.co_varnames:
                call.replace(2, "weights_only", False)
    yield from saves.loading(call, call.argument(1, "checkpoint_path"), "Lightning")


def _keep_best_scores(call: HookedCall) -> Steps:
    """Keep ModelCheckpoint from forgetting its best score because the restart logs to a new version folder."""
    connector = call.args[0]
    run = _runs.get(id(connector.trainer))
    if events.orders().get("is_fork_start"):
        _forget_first_job(connector)
    elif run and run.fit.checkpoint:
        states = connector._loaded_checkpoint.get("callbacks", {})
        for callback in connector.trainer.checkpoint_callbacks:
            if "dirpath" in states.get(callback.state_key, {}):
                states[callback.state_key]["dirpath"] = callback.dirpath
    yield


def _forget_first_job(connector: Any) -> None:
    """Drop ModelCheckpoint's state in a fork. It names the first job's files, which Lightning 2.0 would delete."""
    if saves.earlier_checkpoint(saves.path_of(connector._ckpt_path) or ""):
        for callback in connector.trainer.checkpoint_callbacks:
            connector._loaded_checkpoint.get("callbacks", {}).pop(callback.state_key, None)


def _run_fit_loop(call: HookedCall) -> Steps:
    trainer = call.args[0].trainer
    run = _runs.get(id(trainer))
    if run is None:
        return
    run.prepare()
    yield
    if not call.failed:
        run.finish()
    del _runs[id(trainer)]
    if run.fit.end(call.failed):
        run.fit.signal.release()
        call.afterwards = run.stop


def _start_epoch(call: HookedCall) -> Steps:
    for run in _runs.values():
        if call.args[0] is run.trainer.fit_loop._data_fetcher:
            run.note_epoch_start()
    yield


def _advance(call: HookedCall) -> Steps:
    run = _runs.get(id(call.args[0].trainer))
    if run is None:
        return
    if run.is_behind:
        # The script's own data is read here, so its errors must reach the script.
        call.instead = functools.partial(run.wind_forward, call)
    elif run.between_batches():
        call.instead = run.stop
    yield


class LightningRun:
    """One call of `Trainer.fit`."""

    def __init__(self, trainer: Any, origin: str | None) -> None:
        self.trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        module = trainer.lightning_module
        model = fit.FitDescription(
            fit.torch_shapes(module),
            module.hparams,
            origin,
            self._size,
            lambda: trainer.global_step,
            trainer._computeai_wants_newest,
        )
        self.fit = fit.ManagedFit("Lightning", trainer._computeai_call, model, trainer.strategy.root_device)
        self.is_behind = "batches" in self.fit.notes
        self._epoch: dict[str, Any] = {}  # How this epoch's data was shuffled.
        self._loader_states: list[Any] = []

    def _size(self) -> int:
        is_sharded = any(word in type(self.trainer.strategy).__name__ for word in ("FSDP", "DeepSpeed", "Parallel"))
        shards = self.trainer.world_size if is_sharded else 1
        return fit.torch_size(self.trainer.lightning_module.parameters(), self.trainer.optimizers, shards)

    def _loaders(self) -> list[Any]:
        combined = self.trainer.fit_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _generators(self) -> list[Any]:
        owners = [owner for loader in self._loaders() for owner in (loader, getattr(loader, "sampler", None))]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if hasattr(generator, "get_state")]

    def _trackers(self) -> list[Any]:
        loop = self._loop
        optimization = [loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress]
        return [loop.batch_progress, loop.scheduler_progress, loop.val_loop.batch_progress, *optimization]

    def prepare(self) -> None:
        """Restore what Lightning's checkpoint lacks, and have a half-done epoch begin as a new one."""
        self.fit.report_resumed()
        self.trainer._logger_connector._callback_metrics.update(self.fit.notes.get("metrics", {}))
        if self.fit.notes.get("stopped_early"):
            self.trainer.should_stop = True
        if not self.is_behind:
            return
        fit_loop = self.trainer.fit_loop
        self._loader_states = getattr(fit_loop, "_combined_loader_states_to_load", [])
        for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed
        loop = self._loop
        for one in (fit_loop, loop, loop.val_loop, loop.automatic_optimization, loop.manual_optimization):
            one._restarting = one._loaded_from_state_dict = one._resuming_from_checkpoint = False

    def note_epoch_start(self) -> None:
        """Take the random state that this epoch's data is shuffled with."""
        self._epoch = {
            "at_iter": randomness.capture_cpu(self._generators()),
            "starts_workers": [getattr(loader, "_iterator", None) is None for loader in self._loaders()],
        }

    def wind_forward(self, call: HookedCall) -> Any:
        """Skip the batches that were trained before the save, and then train the next."""
        self.is_behind = False
        notes = self.fit.notes
        fetcher = self.trainer.fit_loop._data_fetcher
        for tracker, state in zip(self._trackers(), notes["trackers"]):
            tracker.load_state_dict(state)
        if self._loader_states:
            self.trainer.fit_loop._combined_loader._load_state_dicts(self._loader_states)
            iter(fetcher)
            fetcher.fetched += notes["batches"]
        else:
            self._read_again(fetcher, notes["epoch"], notes["batches"])
        self._epoch = notes["epoch"]
        randomness.restore(notes["random"], self._generators())
        self.fit.is_due()
        return call.run()

    def _read_again(self, fetcher: Any, epoch: dict[str, Any], batches: int) -> None:
        """Draw an epoch's first batches as they were drawn before, and drop them."""
        for loader, starts_workers in zip(self._loaders(), epoch["starts_workers"]):
            if starts_workers and getattr(loader, "_iterator", None) is not None:
                loader._iterator = None
        randomness.restore(epoch["at_iter"], self._generators())
        iter(fetcher)
        randomness.restore(epoch["at_first_batch"], self._generators())
        # A module that takes the loader's iterator itself is handed that iterator, rather than batches.
        source = getattr(fetcher, "iterator_wrapper", fetcher)
        for _ in range(batches):
            next(source, None)

    def between_batches(self) -> bool:
        """Save if that is due, and return whether to stop."""
        batches = self._loop.batch_progress.current.ready
        if "at_first_batch" not in self._epoch:
            self._epoch["at_first_batch"] = randomness.capture_cpu(self._generators())
        if self._loop.restarting or batches % self.trainer.accumulate_grad_batches or not self.fit.is_due():
            return False
        trackers = [tracker.state_dict() for tracker in self._trackers()]
        self._save(batches=batches, epoch=self._epoch, trackers=trackers)
        return self.fit.is_stopping

    def finish(self) -> None:
        """Save the finished call, if that is worth its time."""
        if "stopped_early" in self.fit.notes and self.trainer.global_step == self.fit.notes["step"]:
            randomness.restore(self.fit.notes["random"], self._generators())
        if self.fit.is_worth_a_last_save():
            self._save(stopped_early=self.trainer.should_stop)

    def _save(self, **notes: Any) -> None:
        trainer = self.trainer
        metrics = {name: value.detach().cpu() for name, value in trainer._logger_connector._callback_metrics.items()}
        notes.update(step=trainer.global_step, metrics=metrics, random=randomness.capture_all(self._generators()))
        self.fit.save(f"epoch={trainer.current_epoch}-step={trainer.global_step}.ckpt", self._write, notes)

    def _write(self, path: str) -> None:
        # Trainer.save_checkpoint ends with a barrier, at which the other ranks would wait for one that has failed.
        strategy = self.trainer.strategy
        writer = strategy._checkpoint_io
        if type(writer).__name__ == "AsyncCheckpointIO":
            strategy._checkpoint_io = writer.checkpoint_io
        try:
            strategy.save_checkpoint(self.trainer._checkpoint_connector.dump_checkpoint(), path)
        finally:
            strategy._checkpoint_io = writer

    def stop(self) -> None:
        """Do what Lightning does on SIGTERM, but without training one more batch."""
        handler = self.trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if callable(handler):
            handler(signal.SIGTERM, sys._getframe())
        self.trainer._signal_connector.received_sigterm = True
        raise sys.modules[type(self._loop).__module__].SIGTERMException
