"""Hugging Face's Trainer, and so TRL's: its metrics, its step count after a fault, and going on."""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import randomness
from ezpz_nb.frameworks import autolog, trainers
from ezpz_nb.frameworks.base import Adapter
from ezpz_nb.frameworks.ddp import DDP
from ezpz_nb.frameworks.hooking import Hook, wrap_when_imported
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.state import rebuilding


@register
class Trainer(Adapter):
    package = "transformers.trainer"
    class_name = "Trainer"

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        wrap_when_imported(cls.package, cls.class_name, log=_log, train=_train)
        if with_recovery:
            wrap_when_imported(cls.package, cls.class_name, _maybe_log_save_evaluate=_after_event)
            events = {"on_step_begin": _on_step_begin, "on_step_end": _on_step_end}
            wrap_when_imported("transformers.trainer_callback", "CallbackHandler", **events)


@register
class TensorBoardCallback(ProcessBound):
    """In mid-run it holds a writer with a thread and a file. Without one, it opens another when it logs."""

    package = "transformers.integrations"
    class_name = "TensorBoardCallback"

    def reduce(self) -> Any:
        return rebuilding.allocate, (type(self.item),), {**vars(self.item), "tb_writer": None}

    def reduce_for_transfer(self) -> Any:
        return self.reduce()


def _log(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> None:
    pass_on(method, trainer, *arguments, **options)
    logs = arguments[0] if arguments else options["logs"]  # with what the Trainer has added
    autolog.record(trainer, "transformers", logs, trainer.state.global_step)


def _train(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    if trainer.args.world_size > 1:
        trainers.sync_step_count(trainer, _counters)
    try:
        with trainers.in_loop(trainer, method, arguments, options):
            _running[trainer] = _Progress()
            return pass_on(method, trainer, *arguments, **options)
    finally:
        _running.pop(trainer, None)
        # It is the integer 0 just after a report. Gathered with another rank's float, it would crash gloo.
        trainer.current_flos = float(trainer.current_flos)


def _counters(trainer: Any) -> list[tuple[Any, str]]:
    return [(trainer.state, name) for name in ("global_step", "epoch")]


# Going on. The Trainer writes a checkpoint of the state that it has in memory, and resumes from that.


@dataclass
class _Progress:
    events: list[str] = field(default_factory=list)  # that still follow the latest update, in order
    arguments: dict[str, Any] = field(default_factory=dict)  # for the logging and evaluation after each
    random_at_top: bytes | None = None
    draws_for_batches: bool = False


_running: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


class AfterStep(trainers.TrainerPlace):
    def __init__(self, trainer: Any, progress: _Progress) -> None:
        super().__init__(trainer, "train")
        self.gradient_order = DDP.learned_order(trainer.model)
        self.events = list(progress.events)
        self.event_arguments = progress.arguments
        self.control = dict(vars(trainer.control))
        self.step = trainer.state.global_step
        self.draws_for_batches = progress.draws_for_batches

    def describe(self, is_left: bool) -> str:
        lines = []
        if self.events:
            lines.append(f"The callbacks, logging and evaluation after step {self.step} run again.")
        elif is_left:
            lines.append(f"Step {self.step + 1} of the Trainer is taken again.")
        if self.draws_for_batches:
            lines.append(
                "Its data set or collator draws random numbers, which the Trainer does not repeat when it "
                "resumes. So those differ from an unbroken run's."
            )
        return " ".join(lines)

    def go_on(self, random: Any) -> Any:
        trainer = self.trainer
        if not self.checkpoint:
            autolog.go_on_in(trainer, self.run)
            vars(trainer.control).update(self.control)
            for event in self.events:
                call = getattr(trainer.callback_handler, event)
                trainer.control = call(trainer.args, trainer.state, trainer.control)
                trainer._maybe_log_save_evaluate(**self.event_arguments)
            self.events = []
            folder = os.path.join(trainer.args.output_dir, f"resuming-{self.step}")
            _save_in(trainer, folder)
            self.checkpoint = folder
            self.run = autolog.run_of(trainer)
        saved = os.path.join(self.checkpoint, f"checkpoint-{self.step}")
        return self._call({**self.arguments, "resume_from_checkpoint": saved})


def _save_in(trainer: Any, folder: str) -> None:
    """The user's own checkpoints must be neither replaced nor rotated out."""
    settings = {
        "output_dir": folder,
        "save_total_limit": None,
        "save_only_model": False,
        "push_to_hub": False,
    }
    own = {name: getattr(trainer.args, name) for name in settings}
    vars(trainer.args).update(settings)
    try:
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
    finally:
        vars(trainer.args).update(own)
    trainer.accelerator.wait_for_everyone()


def _trainer_of(handler: Any) -> Any:
    training = (each for each in list(_running) if each in trainers.calls)
    return next((each for each in training if each.callback_handler is handler), None)


def _random_state() -> bytes:
    return randomness.to_bytes(randomness.get_state(portable=False, with_device=False))


def _on_step_begin(method: Hook, handler: Any, /, *arguments: Any, **options: Any) -> Any:
    if (trainer := _trainer_of(handler)) is not None and (progress := _running[trainer]).random_at_top:
        progress.draws_for_batches |= progress.random_at_top != _random_state()
    return pass_on(method, handler, *arguments, **options)


def _on_step_end(method: Hook, handler: Any, /, *arguments: Any, **options: Any) -> Any:
    if (trainer := _trainer_of(handler)) is not None and trainers.loops:
        trainers.note_arrival(trainer)
        progress, state = _running[trainer], trainer.state
        ends_epoch = float(state.epoch).is_integer()
        progress.events = ["on_step_end", "on_epoch_end"] if ends_epoch else ["on_step_end"]
        progress.arguments = _arguments_of_events(trainer)
        progress.random_at_top = None
        if state.global_step < state.max_steps:
            trainers.loops.trainer_top(AfterStep(trainer, progress), can_hold=False)
    return pass_on(method, handler, *arguments, **options)


def _arguments_of_events(trainer: Any) -> dict[str, Any]:
    """The Trainer's loop holds them in variables of the same names."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("ezpz_nb"):
        frame = frame.f_back
    own = frame.f_locals
    variables = {"tr_loss": vars(trainer).get("_tr_loss"), **own}
    if type(own) is dict:  # before Python 3.13 it is a copy, which would keep this step's batches alive
        own.clear()
    names = inspect.signature(trainer._maybe_log_save_evaluate).parameters
    return {name: variables[name] for name in names if name in variables}


def _after_event(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> None:
    pass_on(method, trainer, *arguments, **options)
    progress = _running.get(trainer)
    if not trainers.loops or not progress or not progress.events:
        return
    del progress.events[0]
    if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
        trainers.loops.drop_marks()  # a checkpoint does not hold that, so the Trainer would train on
        return
    progress.random_at_top = None if float(trainer.state.epoch).is_integer() else _random_state()
    place = AfterStep(trainer, progress)
    trainers.loops.trainer_top(place, can_hold=not progress.events, keeps_previous=True)
