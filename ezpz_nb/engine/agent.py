"""Answers the kernel's requests on one rank."""

from __future__ import annotations

import atexit
import contextlib
import os
import platform
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ezpz_nb
from ezpz_nb.dist import get_placement, world
from ezpz_nb.engine import limits, patches, stacks
from ezpz_nb.engine.connection import EngineConnection
from ezpz_nb.engine.execution import failures, introspection
from ezpz_nb.engine.execution.backlog import Backlog
from ezpz_nb.engine.execution.cells import CellRunner
from ezpz_nb.engine.execution.following import NotebookSettings
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.execution.pausing import Pause
from ezpz_nb.engine.execution.prompts import Prompts
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.widgets import RankWidgets
from ezpz_nb.engine.groups.device_queue import DeviceQueue
from ezpz_nb.engine.groups.tracking import Groups, WatchedGroups
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.engine.looking import Looks
from ezpz_nb.engine.monitor import Monitor
from ezpz_nb.engine.snapshots import Snapshots
from ezpz_nb.engine.termination import mute_dead_workers
from ezpz_nb.engine.training.measuring import Measurer
from ezpz_nb.engine.training.recording import Recorder
from ezpz_nb.engine.variables import Variables
from ezpz_nb.engine.watcher import Watcher
from ezpz_nb.history import cell as metrics
from ezpz_nb.loops import compiling
from ezpz_nb.loops.installing import install as install_loop_tracker
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.events import VERSION, Event, Failure, Finished, Health, Metrics, vitals_interval
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.recovery import hooks, parts, repairing, updates
from ezpz_nb.recovery.survey import Surveyor


class Agent:
    """Puts the parts of a rank together, and routes each request to one of them."""

    def __init__(self, folder: Path, settings: dict[str, Any], log: int) -> None:
        place = get_placement()
        self._device = torch.device(place.device)
        self._interrupts = interrupts = Interrupts()
        self._shell = shell = ZMQRankShell.create(folder, interrupts)
        connection = EngineConnection(folder, place.rank, shell, log)
        self._outbox = shell.outbox = outbox = Outbox(place.rank, connection.send)
        self._rank, self._send = place.rank, connection.send
        self._startup_output = outbox.capture()

        standard = {
            "rank": place.rank,
            "local_rank": place.local_rank,
            "world_size": place.world_size,
            "device": self._device,
            "torch": torch,
            "dist": torch.distributed,
            "ezpz": ezpz_nb,
        }
        shell.user_ns.update(standard)
        self._recovers = settings["recovery"] and limits.can_recover()
        self._limits = limits.describe(settings["recovery"])
        if settings["check_collectives"]:
            limits.require_checked_collectives()
        watched = WatchedGroups(interrupts, settings["check_collectives"]) if self._recovers else None
        self._groups = groups = watched or Groups()
        device_queue = DeviceQueue(self._device, groups)
        self._agreement = watched.agreement if watched else None
        self._device_queue, surveyor = device_queue, Surveyor(shell.user_ns)
        if watched:
            hooks.install()
            updates.status.permit = self._permit_update
        self._runner = CellRunner(shell, outbox, groups, device_queue, surveyor, lambda: self._pause.held)
        self._notebook_settings = NotebookSettings(shell, settings["path"])
        self._recorder = Recorder(self._device)
        self._measurer = Measurer(
            self._device,
            groups,
            vitals_interval(place.world_size),
            lambda window, fingerprints: outbox.send_ahead(Health(self._ran, window, fingerprints)),
        )
        self._monitor = Monitor(outbox, groups, device_queue, self._measurer, self._device, place.world_size)
        self._prompts = Prompts(outbox, interrupts)
        self._pause = Pause(interrupts, self._serve_one, groups, may_hook=self._recovers)
        if watched:
            compiling.install()
            install_loop_tracker()
            tracker.surroundings = self._pause
            shell.tracks_loops = True
            self._recorder.install()
            self._measurer.install()
        cut_off, resumer = self._runner.cut_off, self._runner.resumer
        updates.status.announce = self._pause.on_update
        self._watcher = watcher = Watcher(shell, standard, self._pause, folder, place.rank)
        updates.status.observe = self._on_update
        updates.status.conclude = self._after_update
        updates.status.skip = partial(self._recorder.after_update, was_taken=False)
        self._snapshots = snapshots = Snapshots(
            shell,
            standard,
            surveyor,
            self._pause,
            self._runner.failed_cell,
            cut_off,
            watcher,
            lambda: self._monitor.work,
        )
        looks = Looks(shell, standard, self._device, self._monitor.memory, self._function_locals)
        variables = Variables(
            shell, lambda: looks.evaluated, self._function_locals, os.environ.get("EZPZ_NB_INTERFACE")
        )
        shell.post_mortem = lambda: self._prompts.post_mortem(self._runner.failed_cell.to_debug())  # type: ignore[attr-defined]
        patches.install(shell, touch_torch=settings["recovery"], with_recovery=self._recovers)
        self._widgets = RankWidgets(place.rank, outbox.send_ahead)
        self._widgets.install(shell)
        metrics.connect(lambda payload: outbox.send_ahead(Metrics(self._cell, payload)))
        metrics.set_step_hook(self._on_step)

        self._cell = self._ran = 0  # the latest that this rank has heard of, and was asked to run
        self._run = ""
        self._finished = Finished(0)
        self._unrepaired = False
        self._timeout: float | None = None
        self._began = 0.0
        self._on_dead_worker: Any = None
        # No SimpleQueue: if a signal comes just as its wait times out, it waits for ever.
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        # These answer at once, even during a cell, and so must be quick.
        quick = [
            requests.Hello.handled_by(lambda _: self._hello()),
            requests.SendVitals.handled_by(lambda _: self._monitor.send_vitals()),
            requests.Stack.handled_by(lambda _: [stacks.describe(*entry) for entry in stacks.main_frames()]),
            requests.BeginMetrics.handled_by(self._begin_metrics),
            requests.Run.handled_by(self._accept_cell),
            requests.Interrupt.handled_by(self._interrupt),
            requests.Answer.handled_by(lambda r: self._prompts.answer(r.key, r.text)),
            requests.TellWidget.handled_by(self._widgets.receive),
            requests.RepeatEnd.handled_by(lambda _: self._repeat_end()),
            requests.Resume.handled_by(lambda _: outbox.repeat(self._unanswered)),
            requests.Shown.handled_by(lambda r: outbox.note_shown(r.cell, r.count)),
            requests.HasVariable.handled_by(lambda r: r.name in shell.user_ns),
            requests.ListNames.handled_by(lambda _: variables.names()),
            requests.CancelPush.handled_by(lambda _: variables.staging.cancel()),
            requests.Terminate.handled_by(lambda _: self._terminate()),
            requests.Probe.handled_by(lambda _: self._monitor.probe()),
            requests.CloseGroups.handled_by(self._close_groups),
            requests.Acknowledge.handled_by(self._acknowledge),
            requests.Hold.handled_by(lambda r: self._pause.hold_at(r.targets, r.hold)),
            requests.HoldAtTop.handled_by(self._pause.hold_at_top),
            requests.ListCutOff.handled_by(lambda _: resumer.list_cells()),
            requests.Release.handled_by(lambda _: self._pause.release()),
            requests.NoteCell.handled_by(self._note_others_cell),
            requests.SendProgress.handled_by(lambda _: snapshots.progress()),
            requests.EndSnapshot.handled_by(lambda r: snapshots.end(r.job)),
            requests.EndLook.handled_by(lambda r: looks.end(r.job)),
        ]
        # These wait until the rank is idle, or held at a step.
        on_main_thread = [
            requests.Exit.handled_by(lambda _: self._exit()),
            requests.Complete.handled_by(lambda r: introspection.complete(shell, r.code, r.cursor)),
            requests.Inspect.handled_by(lambda r: introspection.inspect(shell, r.code, r.cursor, r.detail)),
            requests.Survey.handled_by(lambda r: surveyor.survey(r.compare)),
            requests.ResetModels.handled_by(lambda r: repairing.reset(surveyor, r)),
            requests.NoteFault.handled_by(lambda r: world.note_fault(r.agreed)),
            requests.Resync.handled_by(lambda r: repairing.resync(surveyor, r)),
            requests.Reopen.handled_by(self._reopen),
            requests.ListPoints.handled_by(cut_off.list_points),
            requests.ChoosePoint.handled_by(cut_off.choose),
            requests.PrepareToResume.handled_by(resumer.prepare),
            requests.RewindMetrics.handled_by(resumer.rewind_metrics),
            requests.Offer.handled_by(variables.offer),
            requests.ListShards.handled_by(variables.list_shards),
            requests.OfferShards.handled_by(variables.offer_shards),
            requests.HelpGather.handled_by(variables.help_gather),
            requests.Expect.handled_by(variables.staging.expect),
            requests.Stage.handled_by(variables.staging.stage),
            requests.Commit.handled_by(lambda _: watcher.around_push(variables.commit)),
            requests.Discard.handled_by(lambda _: variables.discard()),
            requests.PrepareSave.handled_by(snapshots.prepare),
            requests.PlaceBlobs.handled_by(snapshots.place),
            requests.WriteSave.handled_by(snapshots.write),
            requests.OpenSnapshot.handled_by(snapshots.open),
            requests.LoadSnapshot.handled_by(snapshots.load),
            requests.PlanInto.handled_by(snapshots.plan_into),
            requests.ReadInto.handled_by(snapshots.read_into),
            requests.LeaveOut.handled_by(snapshots.leave_out),
            requests.CommitSnapshot.handled_by(snapshots.commit),
        ]
        if watched:
            quick += [
                requests.OpenGate.handled_by(lambda r: watched.reopen_gate(r.generation)),
                requests.Abandon.handled_by(lambda r: watched.agreement.abandon(r.cell, r.ranks)),
                requests.Waive.handled_by(lambda r: watched.agreement.waive(r.cell)),
            ]
            on_main_thread.append(
                requests.RebuildGroups.handled_by(lambda r: watched.rebuild(r.names, r.group_count))
            )
        # These may take long, and need not wait for the main thread.
        aside = [
            requests.CollectMetrics.handled_by(lambda r: metrics.collect(dict(r.receipts), r.timeout)),
            requests.ListVariables.handled_by(looks.list_variables),
            requests.Describe.handled_by(looks.describe),
            requests.SendDetails.handled_by(looks.details),
            requests.Evaluate.handled_by(looks.evaluate),
        ]
        self._handlers = dict([*quick, *on_main_thread, *aside])
        self._on_main_thread, self._aside = dict(on_main_thread), dict(aside)
        if settings["saves_last"]:
            self._monitor.termination.install(self._monitor.send_vitals)
        connection.listen(self._dispatch)

    def serve(self) -> None:
        while True:
            self._jobs.get()()
            self._monitor.read_device()

    def _function_locals(self) -> dict[str, dict[str, Any]]:
        """Return the locals of the functions that are being held, or else of those that were cut off."""
        held = (
            stacks.locals_by_function(stacks.main_frames(), skip_libraries=True) if self._pause.held else {}
        )
        return held or self._runner.cut_off.locals_by_function()

    def _on_step(self, step: int) -> None:
        if threading.current_thread() is threading.main_thread():
            self._monitor.read_device(at_most_every=1.0)
        self._recorder.note_own_logging()
        self._watcher.on_step(step)
        self._pause.on_step(step)

    def _on_update(self) -> None:
        self._monitor.note_update()
        self._watcher.on_update()
        optimizer = updates.status.open[-1]
        assert isinstance(optimizer, parts.Optimizer)
        self._recorder.before_update(optimizer)
        self._measurer.before_update(optimizer)

    def _after_update(self, part: parts.Part) -> None:
        self._recorder.after_update(part)
        tracker.after_update(part)

    def _note_others_cell(self, request: requests.NoteCell) -> None:
        self._snapshots.note_cell(request.source, everywhere=False)
        self._jobs.put(partial(self._watcher.note_idle, request.cell))

    def _permit_update(self, ranks: frozenset[int]) -> None:
        # The vote comes first, so that it takes place while the device still works on the backward pass.
        is_agreed = self._agreement is not None and self._agreement.reach(ranks)
        self._device_queue.settle(for_agreed_update=is_agreed)

    def _serve_one(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty), self._interrupts.postponed():
            job = self._jobs.get(timeout=timeout)
            with world.group_shown():
                job()

    def _dispatch(self, message: requests.Message) -> None:
        aside = message["arguments"].get("aside")
        if message["operation"] in self._on_main_thread and not aside:
            self._jobs.put(partial(self._answer, message))
        elif aside or message["operation"] in self._aside:
            threading.Thread(target=self._answer, args=(message,)).start()
        else:
            self._answer(message)

    def _answer(self, message: requests.Message) -> None:
        if reply := requests.answer(self._rank, self._handlers, message):
            self._send(reply)

    def _hello(self) -> HelloReply:
        return {
            "version": VERSION,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "device": str(self._device),
            "torch": torch.__version__,
            "python": platform.python_version(),
            "backend": torch.distributed.get_backend() if torch.distributed.is_initialized() else "",
            "memory": self._monitor.memory(),
            "output": self._startup_output,
            "recovers": self._recovers,
            "limits": self._limits,
            "cell": self._cell,
            "ran": self._ran,
            "run": self._run,
            "busy": self._monitor.busy.is_set(),  # read before the two below, which the cell's end sets first
            "failed": bool(self._finished.failure),
            "unrepaired": self._unrepaired,
            "unseen": self._outbox.backlog.is_open,
            "timeout": self._timeout,
            "elapsed": time.monotonic() - self._began,
        }

    def _begin_metrics(self, request: requests.BeginMetrics) -> None:
        self._cell = request.cell
        metrics.begin(
            request.cell, parse_ranks(request.ranks, get_placement().world_size), request.runs_prefix
        )

    def _accept_cell(self, request: requests.Run) -> None:
        self._cell = self._ran = request.cell
        self._run = request.run
        self._timeout, self._began = request.timeout, time.monotonic()
        self._outbox.backlog = Backlog(request.cell, request.is_kept)
        self._interrupts.begin(request.cell)
        self._pause.begin()
        chosen = parse_ranks(request.ranks, size := get_placement().world_size)
        self._snapshots.note_cell(request.source, everywhere=len(chosen) == size)
        if self._agreement:
            self._agreement.begin(request.cell, chosen)
        self._monitor.begin_cell()
        self._jobs.put(partial(self._run_cell, request))

    def _run_cell(self, request: requests.Run) -> None:
        self._outbox.cell = request.cell
        self._prompts.begin()
        work_before = self._monitor.work
        try:
            if self._on_dead_worker:
                signal.signal(signal.SIGCHLD, self._on_dead_worker)
            self._notebook_settings.follow(request)
            self._begin_metrics(request)
            self._recorder.begin_cell()
            self._measurer.begin_cell()
            self._watcher.begin_cell(request)
            finished = self._runner.run(request)
            self._watcher.end_cell(has_failed=finished.failure is not None)
        except BaseException as error:  # a fault of ours must not cost the rank's variables either
            hint = failures.hook_hint(error)
            failure = Failure("error", type(error).__name__, str(error), "", traceback.format_exc() + hint)
            finished = Finished(request.cell, failure, active=True)
        self._on_dead_worker = mute_dead_workers()  # outside a cell, its error would end the rank
        self._interrupts.end()
        self._widgets.flush()
        self._measurer.end_cell()
        self._monitor.read_device()
        self._finished, self._unrepaired = finished, self._unrepaired or bool(finished.failure)
        self._monitor.busy.clear()
        if self._monitor.work != work_before:
            self._monitor.send_vitals()
        self._outbox.finish(finished)

    def _repeat_end(self) -> None:
        if not self._monitor.busy.is_set():
            self._outbox.send_ahead(self._finished)

    def _unanswered(self) -> list[Event]:
        if self._monitor.busy.is_set() or self._outbox.cell is not None:
            return [prompt] if (prompt := self._prompts.open) else []
        return [self._finished]

    def _interrupt(self, request: requests.Interrupt) -> None:
        self._interrupts.request(request.cell, request.force)  # first, so that a held rank stops where it is
        self._pause.release()
        tracker.wake()

    def _close_groups(self, request: requests.CloseGroups) -> None:
        self._unrepaired = True
        self._groups.close(request.names)

    def _acknowledge(self, _: requests.Acknowledge) -> None:
        self._unrepaired = False

    def _reopen(self, request: requests.Reopen) -> None:
        world.reopen(request.generation)
        self._groups.adopt_all()

    def _terminate(self) -> None:
        self._monitor.termination.proceed()
        self._monitor.send_vitals()

    def _exit(self) -> None:
        # Exit handlers close the user's files and runs. The interpreter's own shutdown takes a second,
        # and MPI's would wait for a dead rank.
        atexit._run_exitfuncs()
        os._exit(0)
