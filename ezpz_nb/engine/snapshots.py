"""A rank's side of the requests that save and restore its variables."""

from __future__ import annotations

import contextlib
import gc
import threading
import types
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.engine import stacks
from ezpz_nb.engine.execution.cut_off import CutOff, CutOffCells
from ezpz_nb.engine.execution.failed_cell import FailedCell
from ezpz_nb.engine.execution.pausing import Pause
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.watcher import Watcher
from ezpz_nb.job.hosts.resources import available_memory
from ezpz_nb.loops import files
from ezpz_nb.loops.going_on import why_gradients_fail
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.replies import IntoPlan, LeftOut, Progress, Restored, SaveContents, Written
from ezpz_nb.recovery import repairing
from ezpz_nb.recovery.survey import Surveyor
from ezpz_nb.recovery.updates import status
from ezpz_nb.state.walking import is_ipythons

if TYPE_CHECKING:
    from ezpz_nb.snapshot.into import Into
    from ezpz_nb.snapshot.restoring import Restore
    from ezpz_nb.snapshot.saving import Save, SavedPlace
    from ezpz_nb.snapshot.writing import Writing

_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_TRAINED = (torch.nn.Module, torch.optim.Optimizer)


class _Cancelled(BaseException):
    """Not an Exception, which would count as the failure of one variable."""


class Snapshots:
    def __init__(
        self,
        shell: ZMQRankShell,
        standard: dict[str, Any],
        surveyor: Surveyor,
        pause: Pause,
        failed_cell: FailedCell,
        cut_off: CutOffCells,
        watcher: Watcher,
        work: Callable[[], int],
    ) -> None:
        self._work = work
        self._writings: dict[str, Writing] = {}  # by job. One may go on while another job is served.
        self._shell, self._surveyor, self._pause = shell, surveyor, pause
        self._failed_cell, self._cut_off, self._watcher = failed_cell, cut_off, watcher
        self._cells: list[tuple[str, bool]] = []
        self._code = {name for name, value in standard.items() if isinstance(value, _CODE)}
        self._save: Save | None = None
        self._restore: Restore | None = None
        self._into: Into | None = None
        self._bytes = 0  # that the latest save or restore has moved
        self._job = ""
        self._ended_jobs: deque[str] = deque(maxlen=16)
        self._progress = partial(self._advance, "")

    def note_cell(self, source: str, everywhere: bool) -> None:
        """Also for a cell that only other ranks run."""
        if self._cells[-1:] != [(source, everywhere)]:
            self._cells.append((source, everywhere))

    def progress(self) -> Progress:
        return {"position": self._pause.places_passed, "bytes": self._bytes}

    def end(self, job: str) -> None:
        """Called on a side thread."""
        self._ended_jobs.append(job)
        self._writings.pop(job, None)
        if job != self._job:
            return
        was_refused = self._restore is not None
        self._save = None
        self._restore = None
        self._into = None
        if was_refused:  # what it had loaded takes as much memory as the variables
            threading.Thread(target=gc.collect, daemon=True).start()

    def prepare(self, request: requests.PrepareSave) -> SaveContents:
        from ezpz_nb.snapshot.saving import Context, Save

        self._begin(request.job)
        namespace = self._shell.user_ns
        if request.after_fault:
            repairing.reset(self._surveyor, requests.ResetModels([], True, []))
        values = self._watcher.variables()
        code = {
            name
            for name in self._plain_names()
            if issubclass(type(values.get(name, namespace.get(name))), _CODE)
        }
        with _own_stream_if(request.aside):
            self._watcher.before_save(is_compared=not request.after_fault and not request.absent)
            context = Context(self._watcher.watch, self._locals(), request.absent)
            cut_off, offer = self._cut_off.to_save(request.running, self._pause.held)
            if cut_off and not request.absent:
                context.place = self._place_to_save(cut_off, values, is_running=offer is not None)
            # Inside a step, the gradients are those of a batch that the next loop would take once more.
            with_gradients = not request.after_fault and not status.open
            save = Save(namespace, values, code, with_gradients, self._progress, context)
        self._save = save
        contents = save.contents(self._watcher.step, self._pause.moment, offer)
        contents["work"] = self._work()
        contents["free_memory"] = available_memory() if request.may_copy else 0
        return contents

    def _place_to_save(self, cut_off: CutOff, values: dict[str, Any], is_running: bool) -> SavedPlace:
        """This adds to `values` those of a script that the cells' variables have not caught up with."""
        from ezpz_nb.snapshot.saving import SavedPlace

        described = cut_off.describe()
        point = cut_off.point
        if point is None:
            return SavedPlace(described, cut_off.has_trained)
        cut_off.repair_iterators()
        handed_over = self._shell.handed_over
        scopes = [frame.scope for frame in point.frames if type(frame.scope) is dict]
        for scope in scopes:
            if scope is self._shell.user_ns or is_running and self._shell.is_running_script(scope):
                continue
            if replaced := handed_over.replaced_by_another_script(scope):
                described["problem"] = f"Another script has replaced its variable `{replaced[0]}`."
                continue
            own = {name: value for name, value in scope.items() if name in values}
            values.update({**own, **handed_over.set_since(scope)})
        described["problem"] = described["problem"] or why_gradients_fail(point, are_lost=not is_running)
        point = replace(point, open_files=[*point.open_files, *files.list_open(point, values)])
        return SavedPlace(described, cut_off.has_trained, point, scopes)

    def place(self, request: requests.PlaceBlobs) -> None:
        job, save, self._save = self._job, self._save, None
        self._progress(0)
        assert save
        writing = self._writings[job] = save.place(request.places)
        if request.copy:
            with _own_stream_if(request.aside):
                writing.copy_to_host()

    def write(self, request: requests.WriteSave) -> Written:
        self._advance(request.job, 0)
        with _own_stream_if(request.aside and not self._writings[request.job].is_copied):
            return self._writings.pop(request.job).write(Path(request.folder))

    def open(self, request: requests.OpenSnapshot) -> list[Any]:
        from ezpz_nb.snapshot.restoring import Restore

        self._begin(request.job)
        self._restore = Restore(
            Path(request.path), Path(request.earlier) if request.earlier else None, self._progress
        )
        return self._restore.missing_groups()

    def load(self, request: requests.LoadSnapshot) -> Restored:
        assert self._restore
        return self._restore.load(self._shell.user_ns, request.groups, request.only)

    def plan_into(self, request: requests.PlanInto) -> IntoPlan:
        from ezpz_nb.snapshot.into import Into
        from ezpz_nb.snapshot.restoring import open_here

        self._begin(request.job)
        snapshot, watcher = open_here(Path(request.path)), self._watcher
        watcher.catch_up()
        self._into = Into(snapshot, watcher.variables(), watcher.watch.trained, request.only, self._progress)
        return self._into.check()

    def read_into(self, _: requests.ReadInto) -> None:
        assert self._into
        self._into.read()

    def leave_out(self, request: requests.LeaveOut) -> LeftOut:
        assert self._restore
        return self._restore.leave_out(request.names, self._shell.user_ns)

    def commit(self, request: requests.CommitSnapshot) -> None:
        restore, self._restore = self._restore, None
        into, self._into = self._into, None
        watcher = self._watcher
        watcher.catch_up()
        if into:
            with self._shell.setting_variables():
                into.commit(self._shell.user_ns)
                described, point = into.cut_off(self._shell.user_ns)
            if described:
                self._cut_off.set_restored(described, point)
            watcher.note_set(watcher.variables())
            watcher.step = into.step
        if restore:
            with self._shell.setting_variables():
                names = restore.commit(self._shell.user_ns, request.keeps_parallel_sizes)
            watcher.note_set(names)
            restore.pass_on_history(watcher.watch)
            if restore.is_whole:
                self._cut_off.set_restored(*restore.cut_off())
            if restore.has_training_state:
                watcher.step = restore.step
            self._code = (self._plain_names() - set(names)) | set(restore.code).intersection(
                [*names, *self._code]
            )
            self._cells = []
            del restore
            self._free_old_models()

    def _locals(self) -> dict[str, dict[str, Any]]:
        """Return the locals of the functions that are running, and of those that the last failure cut off."""
        running = stacks.locals_by_function([*stacks.main_frames(), *self._failed_cell.frames()])
        cut_off = self._cut_off.locals_by_function()
        return {name: {**cut_off.get(name, {}), **running.get(name, {})} for name in {**cut_off, **running}}

    def _free_old_models(self) -> None:
        """The last error's frames would keep them in memory, and so would `Out` and `_`."""
        shell = self._shell
        self._failed_cell.free("has restored a snapshot since")
        shell.last_execution_result = None
        current = {id(each) for name, each in shell.user_ns.items() if not is_ipythons(name)}
        for results in (
            shell.user_ns,
            shell.user_ns_hidden,
            shell.user_ns.get("Out", {}),
            vars(shell.displayhook),
        ):
            models = [key for key, each in results.items() if issubclass(type(each), _TRAINED)]
            results.update({key: None for key in models if id(results[key]) not in current})
        gc.collect()  # models and optimizers refer to themselves

    def _plain_names(self) -> set[str]:
        from ezpz_nb.snapshot.definitions import plain_names

        return plain_names(
            [(self._shell.transform_cell(text), every) for text, every in self._cells], self._code
        )

    def _begin(self, job: str) -> None:
        self._job, self._bytes = job, 0
        self._save = self._restore = self._into = None
        self._progress = partial(self._advance, job)
        self._progress(0)

    def _advance(self, job: str, count: int) -> None:
        if job in self._ended_jobs:
            raise _Cancelled
        if job == self._job:
            self._bytes += count


def _own_stream_if(aside: bool) -> contextlib.AbstractContextManager[Any]:
    """The usual stream of a stuck rank may wait for a collective for ever, so it gets another."""
    return accelerator.on_new_stream(own_device()) if aside else contextlib.nullcontext()
