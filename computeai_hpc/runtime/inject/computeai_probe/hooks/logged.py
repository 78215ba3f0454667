"""The metrics of Lightning, the Trainer, Keras, SummaryWriter and wandb, taken as the script gives them."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .. import events, metrics
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("logged metrics")
_POINTS_OF_AN_EPOCH = 100
_HELD_OUT_FOLDER = re.compile(r"(?:\D*_)?(val|valid|validation|eval|dev|test)")
_best_paths: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_keras_epochs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_uncommitted: dict[str, float] = {}  # wandb keeps these for the row of its next call.
_final_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def hook_lightning(module: Any) -> None:
    library = HookedLibrary("lightning's metrics", module.__name__.partition(".")[0], oldest=(2, 0), newest_major=2)
    library.wrap(module._LoggerConnector, "log_metrics", _lightning_logs)
    library.wrap(module._LoggerConnector, "update_train_epoch_metrics", _lightning_ends_epoch)


def _record_lightning(trainer: Any, values: dict[str, float]) -> None:
    metrics.take_count(values, "epoch", "step", "hp_metric")
    epoch = trainer.current_epoch
    if not trainer.training:
        values = metrics.on_split(values, "test" if trainer.testing else "val")
    if trainer.state.fn != "fit":
        epoch = max(0, epoch - 1)
        # The fit has given the validation of its last weights already, so another is most likely of others.
        if trainer.ckpt_path or not trainer.testing:
            values = {metrics.FINAL + name: value for name, value in values.items()}
    limits = {"max_epochs": metrics.as_limit(trainer.max_epochs), "max_steps": metrics.as_limit(trainer.max_steps)}
    metrics.record("Lightning", values, epoch=epoch, step=trainer.global_step, **limits)


def _lightning_logs(call: HookedCall) -> Steps:
    trainer = call.args[0].trainer
    # Only a single batch of an evaluation comes with a step of its own.
    is_whole = call.argument(2, "step") is None
    if is_whole and trainer.is_global_zero and trainer.global_step and not trainer.sanity_checking:
        _record_lightning(trainer, metrics.numbers(call.argument(1, "metrics")))
    yield


def _lightning_ends_epoch(call: HookedCall) -> Steps:
    """Record the last batch too, since Lightning logs every fiftieth, and an epoch may be shorter."""
    trainer = call.args[0].trainer
    if not trainer.is_global_zero:
        return
    of_steps = [one for one in trainer._results.result_metrics if one.meta.on_step and not one.meta.on_epoch]
    _record_lightning(trainer, metrics.numbers({one.meta.name: one._forward_cache for one in of_steps}))
    _report_lightning_best(trainer)
    yield


def _report_lightning_best(trainer: Any) -> None:
    """Report the best save of the first ModelCheckpoint that monitors a metric, if that has changed."""
    chooser = next((one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None)), None)
    if chooser and chooser.best_model_path and _best_paths.get(trainer) != chooser.best_model_path:
        _best_paths[trainer] = chooser.best_model_path
        events.write("best", path=os.path.realpath(chooser.best_model_path))


def hook_trainer(module: Any) -> None:
    library = HookedLibrary("transformers' metrics", "transformers", oldest=(4, 30), newest_major=5)
    library.wrap(module.CallbackHandler, "on_log", _trainer_logs)


def _trainer_logs(call: HookedCall) -> Steps:
    handler = call.args[0]
    args = call.argument(1, "args")
    state = call.argument(2, "state")
    values = metrics.numbers(call.argument(4, "logs"))
    if not state.is_world_process_zero or state.epoch is None:
        return
    metrics.take_count(values, "epoch", "step")
    has_gone_back = args.load_best_model_at_end and _final_steps.get(handler) == state.global_step
    if has_gone_back:
        values = {metrics.FINAL + name: value for name, value in values.items()}
    if "train_runtime" in values:
        _final_steps[handler] = state.global_step
    epoch = max(1, metrics.take_count({"epoch": round(state.epoch, 6)}, "epoch") or 0)
    metrics.record(
        "the Trainer", values, epoch=epoch, step=state.global_step, max_steps=metrics.as_limit(state.max_steps)
    )
    yield


def hook_keras(module: Any) -> None:
    library = HookedLibrary("keras' metrics", "keras", oldest=(3, 0), newest_major=3)
    library.wrap(module.CallbackList, "on_epoch_begin", _keras_begins_epoch)
    library.wrap(module.CallbackList, "on_train_batch_end", _keras_ends_batch)
    library.wrap(module.CallbackList, "on_epoch_end", _keras_ends_epoch)


def _keras_begins_epoch(call: HookedCall) -> Steps:
    # Keras prints epochs from 1, and names its files so.
    _keras_epochs[call.args[0]] = call.argument(1, "epoch") + 1
    yield


def _keras_ends_batch(call: HookedCall) -> Steps:
    """Record some running means of the first epoch, which may be the only one."""
    callbacks = call.args[0]
    done = call.argument(1, "batch") + 1
    if _keras_epochs.get(callbacks) != 1:
        return
    steps = (getattr(callbacks, "params", None) or {}).get("steps") or done
    if done % (steps // _POINTS_OF_AN_EPOCH + 1) == 0:
        metrics.record("Keras", metrics.numbers(call.argument(2, "logs") or {}), epoch=1, batch=done)
    yield


def _keras_ends_epoch(call: HookedCall) -> Steps:
    yield
    values = metrics.numbers(call.argument(2, "logs") or {})
    epochs = (getattr(call.args[0], "params", None) or {}).get("epochs")
    metrics.record("Keras", values, epoch=call.argument(1, "epoch") + 1, max_epochs=metrics.as_limit(epochs))


def hook_summary_writer(module: Any) -> None:
    library = HookedLibrary("SummaryWriter")
    library.wrap(module.SummaryWriter, "add_scalar", _add_scalar)
    library.wrap(module.SummaryWriter, "add_scalars", _add_scalars)


def _add_scalar(call: HookedCall) -> Steps:
    yield from _write_scalars(call, {call.argument(1, "tag"): call.argument(2, "scalar_value")})


def _add_scalars(call: HookedCall) -> Steps:
    yield from _write_scalars(call, {call.argument(1, "main_tag"): call.argument(2, "tag_scalar_dict")})


def _write_scalars(call: HookedCall, scalars: dict[str, Any]) -> Steps:
    yield
    if call.failed:
        return
    writer = call.args[0]
    values = metrics.numbers(scalars)
    metrics.take_count(values, "hp_metric", "epoch")
    # Many scripts have one writer for the training and one for the validation, with the same tags.
    folder = os.path.basename(str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")).rstrip("/"))
    held_out = _HELD_OUT_FOLDER.fullmatch(folder.lower())
    if held_out:
        values = metrics.on_split(values, "val" if held_out[1] == "validation" else held_out[1])
    step = metrics.take_count(metrics.numbers({"step": call.argument(3, "global_step")}), "step")
    metrics.record("SummaryWriter", values, step=step)


def hook_wandb(module: Any) -> None:
    # A disabled run has a class and a method of its own.
    run = getattr(module, "NoopRun", None) or module.Run
    if "log" in vars(run):
        HookedLibrary("wandb").wrap(run, "log", _wandb_logs)


def _wandb_logs(call: HookedCall) -> Steps:
    yield
    if call.failed:
        return
    values = metrics.numbers(call.argument(1, "data"))
    values = {name: value for name, value in values.items() if not name.startswith("_")}
    _uncommitted.update(values)
    if call.argument(3, "commit") is False and call.argument(2, "step") is None:
        return
    values = dict(_uncommitted)
    _uncommitted.clear()
    epoch = metrics.take_count(values, "epoch", "train/epoch")
    step = metrics.take_count(values, "step", "global_step", "train/global_step", "train/step", "iter", "iteration")
    given = metrics.take_count(metrics.numbers({"step": call.argument(2, "step")}), "step")
    metrics.record("wandb.log", values, epoch=epoch, step=step if given is None else given)
