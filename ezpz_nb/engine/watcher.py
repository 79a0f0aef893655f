"""Tells the watch over a rank's variables when cells begin, train and end."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ezpz_nb.compat.spellings import COMPILERS_GLOBALS
from ezpz_nb.engine.execution.pausing import Pause
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.protocol.requests import Run
from ezpz_nb.recovery import parts, updates
from ezpz_nb.recovery.registry import registry
from ezpz_nb.snapshot.watching import END_OF_CELL, Moment, Watch
from ezpz_nb.state.walking import is_ipythons

Result = TypeVar("Result")
_LABEL_WIDTH = 70
_MOST_BEGINNINGS = 4  # a loop that makes an optimizer in each iteration must not be slowed down


class Watcher:
    def __init__(
        self, shell: ZMQRankShell, standard: dict[str, Any], pause: Pause, folder: Path, rank: int
    ) -> None:
        self.watch = Watch(folder, rank)
        # The latest step that was logged, unless a cell has trained on without logging.
        self.step: int | None = None
        self._shell, self._pause = shell, pause
        self._given = {**shell.user_ns_hidden, **standard}
        self._cell = 0
        self._has_logged = False
        self._beginnings = 0  # of training, in this cell
        self._is_behind = False  # the latest cell has failed, and its variables have not been looked at

    def variables(self) -> dict[str, Any]:
        """Return the user's variables, without those that every rank starts with."""
        given = self._given
        found = {**self._shell.user_ns, **self._shell.variables()}
        unusual = [name for name in found if type(name) is not str or name[:1] == "_" or name in given]
        for name in unusual:
            is_users = type(name) is str and not is_ipythons(name) and not name.startswith(COMPILERS_GLOBALS)
            if not is_users or given.get(name, given) is found[name]:
                del found[name]
        return found

    def begin_cell(self, request: Run) -> None:
        if not request.awaits_repair:
            self.catch_up()
        self._cell, self._has_logged, self._beginnings = request.cell, False, 0
        lines = (line.strip() for line in request.source.splitlines())
        first_line = next((line for line in lines if line and not line.startswith("#")), "")
        self.watch.begin_cell(request.source, f"In[{request.number}] {first_line}"[:_LABEL_WIDTH])

    def on_step(self, step: int) -> None:
        self.step, self._has_logged = step, True

    def on_update(self) -> None:
        is_new_optimizer = not updates.status.open[-1].updates and self._beginnings < _MOST_BEGINNINGS
        if is_new_optimizer or not self._beginnings:
            self._beginnings += 1
            self.watch.begin_training(self.variables(), self._cell, self._has_made_optimizer())
            if not self._has_logged:
                self.step = None

    def end_cell(self, has_failed: bool) -> None:
        # After a failure, the device may still wait for a collective. Reading a tensor would then wait too.
        self._is_behind = True
        if not has_failed:
            self.catch_up()

    def catch_up(self) -> None:
        if self._is_behind:
            self._is_behind = False
            self.watch.end_cell(self.variables(), self._cell, self._has_made_optimizer())

    def note_idle(self, cell: int) -> None:
        """Only other ranks run this cell."""
        if not self._is_behind:
            self._cell = cell
            self.watch.note_idle(cell)

    def before_save(self, is_compared: bool) -> None:
        self.watch.look_at_all(self.variables(), self._moment() if is_compared else None)

    def around_push(self, commit: Callable[[], Result]) -> Result:
        self.catch_up()
        before = self.variables()
        result = commit()
        names = [name for name, value in self.variables().items() if before.get(name, before) is not value]
        self.note_set(names)
        self.watch.made_in.update(dict.fromkeys(names, "%ezpz_push"))
        return result

    def note_set(self, names: Iterable[str]) -> None:
        variables = self.variables()
        self.watch.note_set({name: variables[name] for name in names if name in variables}, self._moment())

    def _moment(self) -> Moment:
        held_at = self._pause.moment
        return self._cell, END_OF_CELL if held_at is None else held_at

    def _has_made_optimizer(self) -> bool:
        return any(part.cell == self._cell for part in registry.living(parts.Optimizer))
