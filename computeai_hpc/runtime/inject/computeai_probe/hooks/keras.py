"""Keras 3, on each of its backends: record its saves, and save and resume `fit`.

Keras cannot enter an epoch in its middle, so a resumed call begins the interrupted epoch again.
"""

from __future__ import annotations

import inspect
import math
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .. import autosaves, events, fit, gpus, program, saves
from ..export import keras_models, records
from ..export.ending import ENDING
from ..hooking import HookedLibrary
from ..rounds import ROUNDS
from ..stopwatch import STOPWATCH

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("Keras", "keras", oldest=(3, 0), newest_major=3)
_EXPORT = HookedLibrary("the export of the model")
# ModelCheckpoint, EarlyStopping, ReduceLROnPlateau and History remember these from epoch to epoch.
_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch", "history", "epoch")
_runs: list[KerasRun] = []


def hook_saving(module: Any) -> None:
    LIBRARY.wrap(module, "save_model", _save)
    LIBRARY.wrap(module, "save_weights", _save)
    LIBRARY.wrap(module, "load_model", lambda call: saves.loading(call, call.argument(0, "filepath"), "Keras"))
    LIBRARY.wrap(module, "load_weights", lambda call: saves.loading(call, call.argument(1, "filepath"), "Keras"))


def _save(call: HookedCall) -> Steps:
    has_optimizer = getattr(call.argument(0, "model"), "optimizer", None) is not None
    holds = saves.EVERYTHING if has_optimizer else {"weights"}
    call.layout = _record_layout(call.argument(0, "model"), saves.path_of(call.argument(1, "filepath")) or "")
    yield from saves.saving_file(call, call.argument(1, "filepath"), "Keras", holds)
    if _runs:
        _runs[0].script_has_saved = True


def _record_layout(model: Any, path: str) -> str | None:
    try:
        return keras_models.record(model, path)
    except Exception as error:
        return records.write_layout({"library": "keras", "problem": records.describe_error(error)})


def hook_fit(module: Any) -> None:
    LIBRARY.on_step_aside = _abandon_runs
    # The class has another name in each backend and release.
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    (trainer,) = (kind for kind in classes if kind.__module__ == module.__name__ and "fit" in vars(kind))
    LIBRARY.wrap(trainer, "fit", _fit)
    if records.allowed_seconds():
        _EXPORT.wrap(trainer, "fit", _note_model)
        ENDING.watch_exit_status()


def _note_model(call: HookedCall) -> Steps:
    keras_models.note_fit(call.args[0], call.argument(1, "x"))
    yield
    if not call.failed:
        keras_models.keep_if_saved_before(call.args[0])


def _abandon_runs() -> None:
    while _runs:
        _runs.pop().fit.end(failed=True)


def _fit(call: HookedCall) -> Steps:
    gpus.check_keras(sys.modules["keras"].backend.backend())
    arguments = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
    callbacks = arguments.get("callbacks")
    if not isinstance(callbacks, (list, tuple)):  # It is a CallbackList, a single callback or None.
        callbacks = getattr(callbacks, "callbacks", [callbacks])
    resumes_by_itself = any(type(callback).__name__ == "BackupAndRestore" for callback in callbacks)
    if resumes_by_itself or _runs or not events.orders()["manages_fits"]:
        return
    model = call.args[0]
    run = KerasRun(model, arguments.get("initial_epoch", 0), arguments.get("epochs", 1))
    _runs.append(run)
    run.fit.begin()
    yield
    if run.fit.checkpoint:
        model._initial_epoch = None
    if run in _runs:
        if not call.failed and run.fit.is_worth_a_last_save():
            run.save(is_finished=True)
        _runs.remove(run)
        call.afterwards = run.fit.end(call.failed)


def hook_callbacks(module: Any) -> None:
    LIBRARY.wrap(module.CallbackList, "on_train_begin", _begin_training)
    LIBRARY.wrap(module.CallbackList, "on_train_batch_begin", _begin_batch)
    LIBRARY.wrap(module.CallbackList, "on_epoch_end", _end_epoch)


def _run_of(callbacks: Any) -> KerasRun | None:
    """Return the call that these callbacks belong to. A callback may train another model of its own."""
    return _runs[0] if _runs and callbacks is _runs[0].callbacks else None


def _begin_training(call: HookedCall) -> Steps:
    if not _runs or _runs[0].callbacks is not None:
        return
    run = _runs[0]
    run.callbacks = call.args[0]
    if run.fit.checkpoint:
        run.build()
        yield
        # A checkpoint that cannot be loaded must end the attempt, rather than leave half of its weights behind.
        call.afterwards = run.restore


def _begin_batch(call: HookedCall) -> Steps:
    run = _run_of(call.args[0])
    if ROUNDS.steps or call.argument(1, "batch"):
        ROUNDS.step()
    # The end of a batch may be reported by another thread, so the next batch or the epoch's end stands for it.
    if call.argument(1, "batch"):
        STOPWATCH.step(call.args[0])
    if run and run.fit.is_due():
        run.save(is_finished=False)
        if run.fit.is_stopping:
            call.afterwards = run.fit.pass_on_stop
    yield


def _end_epoch(call: HookedCall) -> Steps:
    run = _run_of(call.args[0])
    if not ROUNDS.steps:
        ROUNDS.step()
    STOPWATCH.step(call.args[0])
    if run:
        run.epochs_done = call.argument(1, "epoch") + 1
        run.script_has_saved = False
        yield
        if run.script_has_saved and run.fit.is_saved:
            run.note_memory()


def _read_build_config(checkpoint: str) -> Any:
    """Return the shapes that a .keras file's model was built for. A fork has none of the probe's own notes."""
    import json
    import zipfile

    with zipfile.ZipFile(checkpoint) as archive:
        return json.loads(archive.read("config.json"))["build_config"]


class KerasRun:
    """One call of `Model.fit`."""

    def __init__(self, model: Any, initial_epoch: int, epochs: int) -> None:
        self._model = model
        self._epochs = epochs
        self.epochs_done = initial_epoch
        self.callbacks: Any = None
        self.script_has_saved = False
        shapes = [type(layer).__name__ for layer in (model, *model.layers)]
        settings = {str(at): getattr(layer, "units", None) for at, layer in enumerate(model.layers)}
        if hasattr(model.optimizer, "get_config"):
            settings["learning_rate"] = model.optimizer.get_config().get("learning_rate")
        origin = f"epoch {initial_epoch}" if initial_epoch else None
        description = fit.FitDescription(shapes, settings, origin, self._size, lambda: self.epochs_done)
        self.fit = fit.ManagedFit("Keras", program.name_call(), description)

    def _size(self) -> int:
        variables = [*self._model.variables, *getattr(self._model.optimizer, "variables", [])]
        return 4 * sum(math.prod(variable.shape) for variable in variables)

    def _notes(self, names: tuple[str, ...]) -> dict[str, Any]:
        memory = []
        for callback in self.callbacks.callbacks:
            is_stock = any(kind.__module__.startswith("keras") for kind in type(callback).__mro__[:-2])
            values = {name: vars(callback)[name] for name in names if is_stock and name in vars(callback)}
            memory.append((type(callback).__name__, values))
        return {"memory": memory, "build": self._model.get_build_config()}

    def _notes_of_epoch(self, epoch: int) -> str:
        return f"{self.fit.autosaves.folder}/epoch-{epoch}.pkl"

    def note_memory(self) -> None:
        """Write down what the callbacks remember, to go with the checkpoint that the script has just saved."""
        with suppress(OSError):
            autosaves.write_notes(self._notes_of_epoch(self.epochs_done), self._notes(_MEMORY))
            for name in os.listdir(self.fit.autosaves.folder):
                if name.startswith("epoch-") and int(name[len("epoch-") : -len(".pkl")]) < self.epochs_done - 1:
                    os.unlink(f"{self.fit.autosaves.folder}/{name}")

    def save(self, is_finished: bool) -> None:
        # Asking the callbacks for the model makes the JAX backend hand back its variables.
        model = self.callbacks.model or self._model
        notes = self._notes((*_MEMORY, "best_weights"))
        notes["is_finished"] = is_finished
        self.fit.save(f"epoch_{self.epochs_done}.weights.h5", model.save_weights, notes)

    def build(self) -> None:
        """Make the variables that the checkpoint will be loaded into."""
        self.epochs_done = self.fit.order["step"]
        self.fit.notes = self.fit.notes or autosaves.read_notes(self._notes_of_epoch(self.epochs_done))
        model = self._model
        if not model.built:
            model.build_from_config(self.fit.notes.get("build") or _read_build_config(self.fit.checkpoint))
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        for callback in self.callbacks.callbacks:
            if type(callback).__name__ == "CSVLogger":
                callback.append = True

    def restore(self) -> None:
        """Load the weights and what the callbacks remembered, and set the epoch to go on with."""
        self._model.load_weights(self.fit.checkpoint)
        for callback, (name, values) in zip(self.callbacks.callbacks, self.fit.notes.get("memory", [])):
            if type(callback).__name__ == name:
                vars(callback).update(values)
        self._model._initial_epoch = self._epochs if self.fit.notes.get("is_finished") else self.epochs_done
        self.fit.report_resumed()
