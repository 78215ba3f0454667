"""Transformers: record the Trainer's saves, and save and resume `Trainer.train`."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Iterator

from .. import events, fit, program, randomness, saves
from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("Transformers", "transformers", oldest=(4, 30), newest_major=5)
# Its loop has called get_batch_samples between steps since 4.46.
_LOOP = HookedLibrary("the Trainer's loop", "transformers", oldest=(4, 46), newest_major=5)
_SETTINGS = ("learning_rate", "weight_decay", "per_device_train_batch_size")
_runs: list[TrainerRun] = []


def hook_models(module: Any) -> None:
    LIBRARY.wrap(module.PreTrainedModel, "save_pretrained", _save_pretrained)


def _save_pretrained(call: HookedCall) -> Steps:
    """Protect the shards and the configuration of a model that is saved over another."""
    folder = saves.path_of(call.argument(1, "save_directory"))
    if folder and not os.path.exists(f"{folder}/trainer_state.json"):
        yield from saves.saving(call, folder, "save_pretrained", {"weights"})


def hook_trainer(module: Any) -> None:
    _LOOP.on_step_aside = _abandon_runs
    LIBRARY.wrap(module.Trainer, "_save_checkpoint", _save)
    LIBRARY.wrap(module.Trainer, "_load_optimizer_and_scheduler", _load)
    _LOOP.wrap(module.Trainer, "train", _train)
    _LOOP.wrap(sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher, "fetch", _fetch)


def _abandon_runs() -> None:
    while _runs:
        _runs.pop().fit.end(failed=True)


def _save(call: HookedCall) -> Steps:
    trainer = call.args[0]
    folder = f"{trainer._get_output_dir(trial=call.argument(2, 'trial'))}/checkpoint-{trainer.state.global_step}"
    holds = {"weights"} if trainer.args.save_only_model else saves.EVERYTHING
    yield from saves.saving(call, folder, "the Trainer", holds)


def _load(call: HookedCall) -> Steps:
    yield from saves.loading(call, call.argument(1, "checkpoint"), "the Trainer")


@contextmanager
def _with_attributes(owner: Any, **values: object) -> Iterator[None]:
    """Set attributes of one object for a while."""
    own = vars(owner)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(earlier)


@contextmanager
def _mended_for_resuming() -> Iterator[None]:
    """Mend what keeps some releases from going on exactly from a checkpoint that this job wrote."""
    module = sys.modules["transformers.trainer"]
    serialization = sys.modules["torch.serialization"]
    # From 4.52, the Trainer takes any optimizer's file for a stranger's, and refuses it under a PyTorch before 2.6.
    trusting = _with_attributes(module, check_torch_load_is_safe=lambda: None)
    # With several ranks on CPUs, older releases ask torch.load for the device "cpu:0", which it does not know.
    numbered_cpu = (0, lambda storage: None, lambda storage, device: storage if device.startswith("cpu:") else None)
    devices = _with_attributes(serialization, _package_registry=[*serialization._package_registry, numbered_cpu])
    with trusting, devices, _with_attributes(module, skip_first_batches=module.skip_first_batches):
        _LOOP.wrap(module, "skip_first_batches", _keep_epoch)
        yield


def _keep_epoch(call: HookedCall) -> Steps:
    """Keep the rest of the interrupted epoch from being shuffled as the first was, as some Accelerates do."""
    yield
    loader = call.argument(0, "dataloader")
    if not call.failed and hasattr(loader, "iteration"):
        call.result.iteration = loader.iteration


def _resolve_origin(trainer: Any, origin: object) -> str | None:
    """Return the path that the script's own `resume_from_checkpoint` means."""
    if origin is True:
        origin = sys.modules["transformers.trainer"].get_last_checkpoint(trainer.args.output_dir) or "none"
    return saves.path_of(origin) if origin else None


def _train(call: HookedCall) -> Steps:
    trainer = call.args[0]
    origin = call.argument(1, "resume_from_checkpoint")
    if call.argument(2, "trial") is not None or not events.orders()["manages_fits"] or _runs:
        return
    run = TrainerRun(trainer, _resolve_origin(trainer, origin))
    _runs.append(run)
    run.fit.begin()
    if "output" in run.fit.notes:
        call.instead = run.restore_finished
    elif run.fit.checkpoint:
        call.replace(1, "resume_from_checkpoint", run.fit.checkpoint)
    # The trainer itself is changed rather than its class, so that a subclass's own method is wrapped too.
    hooked = _with_attributes(
        trainer, get_batch_samples=trainer.get_batch_samples, _load_rng_state=run.load_random_state
    )
    with hooked, run.until_resumed:
        _LOOP.wrap(trainer, "get_batch_samples", run.get_batches)
        if run.fit.checkpoint:
            run.until_resumed.enter_context(_mended_for_resuming())
        yield
    if run in _runs:
        if not call.failed:
            run.finish(call.result)
        _runs.remove(run)
        call.afterwards = run.fit.end(call.failed)


def _fetch(call: HookedCall) -> Steps:
    if _runs and _runs[0].watches_fetches and not saves.is_loader_worker:
        yield from _runs[0].fetch()


class TrainerRun:
    """One call of `Trainer.train`.

    It is saved when a step's batches have been fetched and before they are used. The loader works one batch ahead, so
    a random collator needs the generators as they were before that batch, and before the step's other batches.
    Taking them would slow quick steps. So there, they are taken only once a save is due, and the save is a step later.
    """

    def __init__(self, trainer: Any, origin: str | None) -> None:
        self._trainer = trainer
        self._load_rng_state = trainer._load_rng_state
        settings = {name: getattr(trainer.args, name) for name in _SETTINGS}
        shapes = fit.torch_shapes(trainer.model)[0]
        model = fit.FitDescription(shapes, settings, origin, self._size, lambda: trainer.state.global_step)
        self.fit = fit.ManagedFit("the Trainer", program.name_call(), model, trainer.args.device)
        self.until_resumed = ExitStack()
        self.watches_fetches = False
        self._has_watched_last_step = False
        self._is_first_step = True
        self._is_due = False
        self._iterator: Any = None
        self._at_epoch_start: dict[str, Any] | None = None
        self._at_last_fetch: dict[str, Any] | None = None
        self._to_replay: dict[str, Any] | None = None

    def _is_sharded(self) -> bool:
        return bool(self._trainer.is_deepspeed_enabled or self._trainer.is_fsdp_enabled)

    def _size(self) -> int:
        model = self._trainer.model
        is_adapter = hasattr(model, "peft_config")
        saved = [weight for weight in model.parameters() if weight.requires_grad or not is_adapter]
        return fit.torch_size(saved, [self._trainer.optimizer], self.fit.ranks.count if self._is_sharded() else 1)

    def load_random_state(self, checkpoint: str) -> None:
        """Let the Trainer restore its random state, unless our own notes have a more exact one."""
        if not self.fit.notes:
            self._load_rng_state(checkpoint)

    def fetch(self) -> Steps:
        """Wrap the loading of one batch: take the random state before it, or replay the one that was saved."""
        replay = self._to_replay
        self._to_replay = None
        if replay:
            randomness.restore(replay["at_last_fetch"])
        self._at_last_fetch = randomness.capture_cpu()
        yield
        if replay:
            randomness.restore(replay["at_step_start"])

    def get_batches(self, call: HookedCall) -> Steps:
        """Wrap the fetching of one step's batches, and save afterwards if that is due."""
        notes = self._begin_step(call.args[0])
        self._is_due = self._is_due or self.fit.is_due()
        before = self._fetch_state() if self._is_due and self._has_watched_last_step else {}
        self.watches_fetches = self._is_due or self.fit.has_slow_steps or bool(notes)
        yield
        self._has_watched_last_step = self.watches_fetches
        self.watches_fetches = False
        self._to_replay = None
        if notes:
            randomness.restore(notes["random"])
        # Some releases ask once more at the end of an epoch, and get nothing.
        if before and not call.failed and call.result[0]:
            self._save_step(call, before)

    def _begin_step(self, iterator: Any) -> dict[str, Any]:
        """Note the start of a step. At the first one, resume, and return the notes of the checkpoint."""
        is_new_epoch = iterator is not self._iterator
        self._iterator = iterator
        notes: dict[str, Any] = {}
        if self._is_first_step:
            self._is_first_step = False
            notes = self.fit.notes
            self._resume(notes)
        if is_new_epoch:
            self._at_epoch_start = randomness.capture_cpu()
            self._at_last_fetch = None
        return notes

    def _save_step(self, call: HookedCall, fetch_state: dict[str, Any]) -> None:
        self._is_due = False
        self._save(**fetch_state)
        if self.fit.is_stopping:
            call.afterwards = self.fit.pass_on_stop

    def _fetch_state(self) -> dict[str, Any]:
        return {
            "at_epoch_start": self._at_epoch_start,
            "at_last_fetch": self._at_last_fetch,
            "at_step_start": randomness.capture_cpu(),
        }

    def _resume(self, notes: dict[str, Any]) -> None:
        self.until_resumed.close()
        self.fit.report_resumed()
        if not notes:
            return
        self._trainer.state.best_global_step = notes["best_global_step"]
        for callback in self._stateful_callbacks():
            vars(callback).update(notes["callbacks"].get(type(callback).__name__, {}))
        randomness.restore(notes["at_epoch_start"])
        if notes["at_last_fetch"]:
            self._to_replay = notes

    def _stateful_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        return [callback for callback in self._trainer.callback_handler.callbacks if isinstance(callback, exportable)]

    def _save(self, **notes: Any) -> None:
        state = self._trainer.state
        callbacks = {type(one).__name__: one.state().get("attributes", {}) for one in self._stateful_callbacks()}
        best_step = getattr(state, "best_global_step", None)
        notes.update(callbacks=callbacks, best_global_step=best_step, random=randomness.capture_all())
        self.fit.save(f"checkpoint-{state.global_step}", self._write, notes)

    def _write(self, path: str) -> None:
        trainer = self._trainer
        elsewhere = _with_attributes(trainer, _get_output_dir=lambda trial=None: os.path.dirname(path))
        whole_and_private = _with_attributes(trainer.args, save_only_model=False, push_to_hub=False)
        # The Trainer would otherwise take our folder, which does not last, for its best checkpoint.
        never_the_best = _with_attributes(trainer.state, best_global_step=None)
        with elsewhere, whole_and_private, never_the_best:
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        if trainer.args.should_save and not os.path.exists(f"{path}/trainer_state.json"):
            raise FileNotFoundError(f"{type(trainer).__name__} saves in a way of its own")

    def finish(self, output: Any) -> None:
        """Save the finished call, if it could be restored and that is worth its time."""
        if self._is_first_step:
            self.fit.report_resumed()
        can_be_restored = not self._is_sharded() and self._trainer.model_init is None
        if can_be_restored and self.fit.is_worth_a_last_save():
            self._save(output=output)

    def restore_finished(self) -> Any:
        """Give the script what this call gave it in an earlier attempt, without entering the loop."""
        trainer = self._trainer
        path = self.fit.checkpoint
        trainer._load_from_checkpoint(path)
        trainer.state = type(trainer.state).load_from_json(f"{path}/trainer_state.json")
        randomness.restore(self.fit.notes["random"])
        return self.fit.notes["output"]
