"""The run that a cell gets for a training loop that logs nothing itself."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.history.pipeline.gatherer import AUTOMATIC_RUN, REPLACED
from ezpz_nb.history.run import History

_MOST_OPTIMIZERS = 8


def is_enabled() -> bool:
    return os.environ.get("EZPZ_NB_AUTOLOG", "").strip().lower() not in ("0", "false", "no", "off")


@dataclass(frozen=True)
class Update:
    """One step of an optimizer. A value is a number, a tensor on a device, or None if it is not known."""

    optimizer: str  # its variable's name
    follows_backward: bool  # False for the second of two optimizers that step after one backward pass
    loss: Any
    lr: Any
    grad_norm: Any
    seconds: float | None  # since this optimizer's previous step
    time: float


class AutomaticRun:
    """Snapshots store these attributes by name."""

    def __init__(self) -> None:
        self.is_replaced = False  # by the cell's own logging, or by a framework's
        self._history: History | None = None
        # The first updates wait here until one optimizer steps again. By then it is known whether the cell
        # has a loop, whether that logs for itself, and whether it has several optimizers.
        self._first_updates: list[Update] = []
        self._keys: dict[str, tuple[str, str, str]] = {}  # of the loss, lr and norm, by optimizer
        self._steps = 0  # of the first optimizer

    def __getstate__(self) -> dict[str, Any]:
        def on_host(update: Update) -> Update:
            values = update.loss, update.lr, update.grad_norm
            loss, lr, grad_norm = (None if each is None else float(each) for each in values)
            return replace(update, loss=loss, lr=lr, grad_norm=grad_norm)

        return {**vars(self), "_first_updates": [on_host(update) for update in self._first_updates]}

    @property
    def has_begun(self) -> bool:
        return bool(self._first_updates or self._keys)

    def add(self, update: Update) -> None:
        if not self._keys:
            names = [each.optimizer for each in self._first_updates]
            if update.optimizer not in names and len(names) < _MOST_OPTIMIZERS:
                self._first_updates.append(update)
                return
            self._write_first_updates()
        self._write(update)

    def give_way(self) -> None:
        """Stop recording. Rank 0 is told, since other ranks may log nothing and so go on recording."""
        self.is_replaced = True
        self._open()._record({REPLACED: self._steps}, None)
        self._history = None
        self._first_updates = []

    def _write_first_updates(self) -> None:
        updates, self._first_updates = self._first_updates, []
        has_several = len(updates) > 1
        has_several_losses = sum(update.follows_backward for update in updates) > 1
        for update in updates:
            is_only_loss = not has_several_losses and (update.follows_backward or not has_several)
            self._name_metrics(update.optimizer, plain_loss=is_only_loss, plain_lr=not has_several)
            self._write(update)

    def _name_metrics(self, optimizer: str, plain_loss: bool, plain_lr: bool) -> None:
        of_loss = "" if plain_loss else f"{optimizer}/"
        of_lr = "" if plain_lr else f"{optimizer}/"
        self._keys[optimizer] = f"{of_loss}loss", f"{of_lr}lr", f"{of_loss}grad_norm"

    def _write(self, update: Update) -> None:
        if update.optimizer not in self._keys:
            if len(self._keys) >= _MOST_OPTIMIZERS:
                return
            self._name_metrics(update.optimizer, plain_loss=False, plain_lr=False)
        row = dict(zip(self._keys[update.optimizer], (update.loss, update.lr, update.grad_norm)))
        if update.optimizer == next(iter(self._keys)):
            row["step_seconds"] = update.seconds
            self._steps += 1
        self._open()._record(row, None, update.time)

    def _open(self) -> History:
        if self._history is None:
            self._history = History(name=AUTOMATIC_RUN, backends=[])
        return self._history


class Current:
    """That of the running cell. A cell that is resumed gets its earlier one back."""

    run = AutomaticRun()
