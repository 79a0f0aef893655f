"""Answers the kernel's requests on one rank."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ezpz_nb
from ezpz_nb.dist import get_placement, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.engine import limits, stacks
from ezpz_nb.engine.connection import Channel
from ezpz_nb.engine.execution import failures, introspection
from ezpz_nb.engine.execution.cells import CellRunner
from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.execution.pausing import Pause
from ezpz_nb.engine.execution.prompts import Prompts
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.engine.execution.text_bars import use_text_bars
from ezpz_nb.engine.execution.workers import send_cell_code_to_workers
from ezpz_nb.engine.groups import traffic
from ezpz_nb.engine.groups.device_queue import DeviceQueue
from ezpz_nb.engine.groups.tracking import Groups, Unwatched
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.engine.monitor import Monitor
from ezpz_nb.engine.training.registry import Census
from ezpz_nb.engine.training.replicas import Replicas
from ezpz_nb.engine.variables import Variables
from ezpz_nb.history import cell as metrics
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import VERSION, Failure, Finished, Metrics, Reply
from ezpz_nb.protocol.ranks import parse_ranks

Handler = Callable[..., Any]


class Agent:
    def __init__(self, folder: Path, settings: dict[str, Any], log: int) -> None:
        place = get_placement()
        self._device = torch.device(place.device)
        self._interrupts = interrupts = Interrupts()
        self._shell = shell = ZMQRankShell.create(folder, interrupts)
        channel = Channel(folder, place.rank, shell, log)
        self._outbox = shell.outbox = outbox = Outbox(place.rank, channel.send)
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
        watched = Groups(interrupts, settings["check_collectives"]) if self._recovers else None
        self._groups = groups = watched or Unwatched()
        self._device_queue = device_queue = DeviceQueue(self._device, groups)
        self._census = Census()
        if watched:
            device_queue.guard_steps()  # first, so that a step which it refuses is not counted as begun
            self._census.watch()
        self._runner = CellRunner(shell, outbox, groups, device_queue, self._census.steps)
        self._monitor = Monitor(outbox, groups, device_queue, self._device, place.world_size)
        self._prompts = Prompts(outbox, interrupts)
        self._pause = Pause(interrupts, self._serve_one)
        replicas = Replicas(self._census, shell.user_ns)
        variables = Variables(shell.user_ns, standard, os.environ.get("EZPZ_NB_INTERFACE"))
        shell.post_mortem = lambda: self._prompts.post_mortem(self._runner.last_error)  # type: ignore[attr-defined]
        send_cell_code_to_workers()
        use_text_bars()
        metrics.connect(lambda payload: outbox.send_ahead(Metrics(self._cell, payload)))
        metrics.set_step_hook(self._on_step)

        self._cell = 0  # the latest that this rank was told of
        self._finished: Finished | None = None
        self._heard = True  # whether a kernel has seen to the recovery from it
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # These answer at once, even during a cell, and so must be quick.
        self._on_control_thread: dict[str, Handler] = {
            "hello": self._hello,
            "run": self._accept_cell,
            "begin_metrics": self._begin_metrics,
            "repeat_end": self._repeat_end,
            "interrupt": self._interrupt,
            "probe": self._probe,
            "memory": self._monitor.memory,
            "stack": lambda: [stacks.describe(*entry) for entry in stacks.main_frames()],
            "has": lambda name: name in shell.user_ns,
            "close_groups": groups.close,
            "answer": self._prompts.answer,
            "hold": self._pause.hold_at,
            "release": self._pause.release,
        }
        self._on_side_thread: dict[str, Handler] = {"collect_metrics": self._collect_metrics}
        # These wait until the rank is idle, or held at a step.
        self._on_main_thread: dict[str, Handler] = {
            "reopen": self._reopen,
            "survey": replicas.survey,
            "reset": replicas.reset,
            "note_fault": world.note_fault,
            "align": replicas.align,
            "offer": variables.offer,
            "list_shards": variables.list_shards,
            "help_gather": variables.help_gather,
            "stage": variables.stage,
            "commit": variables.commit,
            "discard": variables.discard,
            "complete": partial(introspection.complete, shell),
            "inspect": partial(introspection.inspect, shell),
            "exit": self._exit,
        }
        if watched:
            self._on_control_thread["open_gate"] = watched.reopen_gate
            self._on_main_thread["rebuild"] = watched.rebuild
        channel.listen(self._dispatch)

    def serve(self) -> None:
        while True:
            self._jobs.get()()
            self._monitor.read_device()

    def _on_step(self, step: int) -> None:
        if threading.current_thread() is threading.main_thread():
            self._monitor.read_device(at_most_every=1.0)
        self._pause.on_step(step)

    def _serve_one(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty), self._interrupts.postponed():
            self._jobs.get(timeout=timeout)()

    def _dispatch(self, request: dict[str, Any]) -> None:
        name = request["operation"]
        if name in self._on_control_thread:
            self._answer(self._on_control_thread[name], request)
        elif name in self._on_side_thread:
            threading.Thread(target=self._answer, args=(self._on_side_thread[name], request)).start()
        else:
            self._jobs.put(partial(self._answer, self._on_main_thread[name], request))

    def _answer(self, handler: Handler, request: dict[str, Any]) -> None:
        try:
            reply = Reply(request["id"], handler(**request["arguments"]))
        except EzpzError as error:
            reply = Reply(request["id"], error=str(error))
        except BaseException as error:  # user code runs in some handlers, and must not end the rank
            reply = Reply(request["id"], error="".join(traceback.format_exception_only(type(error), error)))
        if reply.request:
            self._outbox.send_ahead(reply)
        elif reply.error:  # nobody waits for the answer
            notice(f"{request['operation']} failed: {reply.error.strip()}")

    def _hello(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "device": str(self._device),
            "backend": torch.distributed.get_backend() if torch.distributed.is_initialized() else "",
            "memory": self._monitor.memory(),
            "output": self._startup_output,
            "recovers": self._recovers,
            "limits": self._limits,
            "cell": self._cell,
            "busy": self._monitor.busy.is_set(),
            "unheard": bool(self._finished and self._finished.failure and not self._heard),
            "ran_cell": self._finished.cell if self._finished else 0,
        }

    def _begin_metrics(self, cell: int, ranks: str) -> None:
        self._cell = cell
        metrics.begin(cell, parse_ranks(ranks, get_placement().world_size))

    def _accept_cell(self, cell: int, **details: Any) -> None:
        self._cell = cell
        self._interrupts.begin(cell)
        self._pause.begin()
        self._monitor.busy.set()
        self._jobs.put(partial(self._run_cell, cell, **details))

    def _run_cell(self, cell: int, ranks: str, cwd: str, path: list[str], **details: Any) -> None:
        self._outbox.cell = cell
        self._census.begin(cell)
        self._prompts.begin()
        try:
            self._runner.follow_notebook(cwd, path)
            self._begin_metrics(cell, ranks)
            finished = self._runner.run(cell, **details)
        except BaseException as error:  # a fault of ours must not cost the rank's variables either
            hint = failures.hook_hint(error)
            failure = Failure("error", type(error).__name__, str(error), "", traceback.format_exc() + hint)
            finished = Finished(cell, {}, failure, active=True)
        self._interrupts.end()
        self._monitor.read_device()
        self._finished, self._heard = finished, False
        self._monitor.busy.clear()
        self._outbox.finish(finished)

    def _repeat_end(self, cell: int) -> None:
        if self._finished and self._finished.cell == cell:
            self._outbox.send_ahead(self._finished)

    def _interrupt(self, cell: int) -> None:
        self._pause.release()
        self._interrupts.request(cell)

    def _probe(self) -> dict[str, Any]:
        self._heard = True
        return {
            **self._monitor.probe(),
            "traffic": traffic.bytes_received(),
            "asynchronous": self._groups.any_asynchronous(),
            "refusal": self._groups.refusal(),
            "unsettled": self._device_queue.is_unsettled(),
        }

    def _collect_metrics(self, receipts: dict[str, int], timeout: float) -> None:
        metrics.collect({int(rank): receipt for rank, receipt in receipts.items()}, timeout)

    def _reopen(self, generation: int) -> None:
        world.reopen(generation)
        self._groups.adopt_all()

    def _exit(self) -> None:
        # Exit handlers close the user's files and runs. The interpreter's own shutdown takes a second,
        # and MPI's would wait for a dead rank.
        atexit._run_exitfuncs()
        os._exit(0)
