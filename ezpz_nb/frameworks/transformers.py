"""Hugging Face's Trainer, and so TRL's: its metrics, and its step count after a fault."""

from __future__ import annotations

from typing import Any

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.frameworks import autolog, trainers
from ezpz_nb.frameworks.base import Adapter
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
        return pass_on(method, trainer, *arguments, **options)
    finally:
        # It is the integer 0 just after a report. Gathered with another rank's float, it would crash gloo.
        trainer.current_flos = float(trainer.current_flos)


def _counters(trainer: Any) -> list[tuple[Any, str]]:
    return [(trainer.state, name) for name in ("global_step", "epoch")]
