"""One stand-in's answers to the kernel's requests.

A cell is plain Python with `rank`, `world_size` and `print`. It may end in one of these calls:

- `sleep()` lasts until Stop.
- `chatter(text)` does too, and twice a second prints a line with that text and redraws a bar.
- `barrier()` is never joined by some peer, and so lasts until the groups are closed.
- `die()`
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from benchmarks.stand_ins import replies
from ezpz_nb import transfer
from ezpz_nb.protocol import events, requests
from ezpz_nb.protocol.collective_counts import NEW_GROUP

_RANKS_A_HOST = 8
_FIRST_PID = 1 << 23  # above any real one
_STALLED_SECONDS, _LINE_SECONDS = 3.0, 0.5
_IN_NO_LOOP: Any = dict.fromkeys(("is_in_loop", "is_held_elsewhere", "is_in_other_loop"), False)
_WHERE = "In[1], line 1"
_compiled = functools.lru_cache(maxsize=1)(functools.partial(compile, filename="<cell>", mode="exec"))
_NOTHING_TO_DO = (
    *(requests.BeginMetrics, requests.NoteCell, requests.Abandon, requests.OpenGate, requests.NoteFault),
    *(requests.Acknowledge, requests.Release, requests.EndLook),
)


class _Waits(BaseException):
    """Leaves the cell's code, and the rank in the named call."""


def _wait_in(call: str) -> None:
    raise _Waits(call)


class Rank:
    def __init__(
        self, rank: int, size: int, send: Callable[[bytes], None], report: Callable[..., None]
    ) -> None:
        self.rank, self.host, self.pid = rank, f"host-{rank // _RANKS_A_HOST}", _FIRST_PID + rank
        self.is_alive = True
        self._send, self._report = send, functools.partial(report, pid=self.pid, host=self.host)
        self._cell, self._call, self._since, self._begun, self._raised = 0, "", 0.0, 0, False
        self._printed: list[events.Event] = []
        self._names: dict[str, Any] = {"rank": rank, "world_size": size, "print": self._print}
        self._names.update({call: functools.partial(_wait_in, call) for call in ("sleep", "barrier", "die")})
        self._names["chatter"] = self._chatter
        self._text: object = None
        self._lines, self._vitals_at, self._interval = 0, time.monotonic(), events.vitals_interval(size)
        self._offer: transfer.Server | None = None
        self._staging = staging = transfer.Staging(self._names, lambda: "127.0.0.1", lambda: "127.0.0.1")
        self._staging_thread: threading.Thread | None = None
        self._handlers = dict(
            [
                requests.Hello.handled_by(lambda _: self._greeting()),
                requests.SendVitals.handled_by(lambda _: self._send_vitals()),
                requests.Stack.handled_by(lambda _: [_WHERE] * bool(self._call)),
                requests.Exit.handled_by(lambda _: self._die(0)),
                requests.Run.handled_by(self._run),
                requests.Interrupt.handled_by(lambda _: self._end_wait("sleep", "interrupt")),
                requests.CloseGroups.handled_by(lambda _: self._end_wait("barrier", "communication")),
                requests.CollectMetrics.handled_by(lambda _: []),
                requests.Probe.handled_by(lambda _: self._whereabouts()),
                requests.RebuildGroups.handled_by(lambda _: setattr(self, "_begun", 0)),
                requests.Survey.handled_by(
                    lambda r: replies.survey(self._cell, size, self._raised, r.compare)
                ),
                requests.HoldAtTop.handled_by(lambda _: _IN_NO_LOOP),
                requests.ResetModels.handled_by(lambda _: []),
                requests.SendProgress.handled_by(lambda _: {"position": 0, "bytes": 0}),
                requests.ListVariables.handled_by(lambda _: replies.variables(rank)),
                requests.Describe.handled_by(lambda r: self._describe(size, r.expression == "sharded")),
                requests.SendDetails.handled_by(lambda _: vars(self).pop("_details")),
                requests.Offer.handled_by(self._offer_variables),
                requests.Expect.handled_by(staging.expect),
                requests.Stage.handled_by(staging.stage),
                requests.CancelPush.handled_by(lambda _: staging.cancel()),
                requests.Commit.handled_by(lambda _: staging.commit()),
                requests.Discard.handled_by(lambda _: self._discard()),
                *(kind.handled_by(lambda _: None) for kind in _NOTHING_TO_DO),
            ]
        )
        self._report(kind="started", rank=rank, how="a stand-in")
        self._report(kind="loaded")

    def note_registered(self) -> None:
        self._report(kind="serving")

    def take(self, message: requests.Message) -> None:
        if not self.is_alive:
            return
        if message["operation"] == requests.Stage.operation:  # it waits for other ranks of this process
            self._staging_thread = threading.Thread(target=self._answer, args=(message,), daemon=True)
            self._staging_thread.start()
            return
        if message["operation"] == requests.Discard.operation and self._staging_thread:
            self._staging_thread.join()
        self._answer(message)

    def tick(self, now: float) -> None:
        if now > self._vitals_at + self._interval * (1 if self._call else events.IDLE_INTERVALS):
            self._vitals_at = now
            self._send_vitals()
        if self._call and self._text is not None and now > self._since + self._lines * _LINE_SECONDS:
            self._lines += 1
            line = events.Text(self._cell, "stdout", f"step {self._lines} {self._text}\n")
            bar = events.Text(self._cell, "stderr", f"\r{self._lines}/600 [00:01<00:09, 9.{self.rank}it/s]")
            self._tell(line, bar)

    def _send_vitals(self) -> None:
        stalled = self._call == "barrier" and time.monotonic() > self._since + _STALLED_SECONDS
        self._tell(events.Vitals(10**9, 0, stalled))

    def _chatter(self, text: object) -> None:
        self._text, self._lines = text, 0
        _wait_in("sleep")

    def _answer(self, message: requests.Message) -> None:
        if (reply := requests.answer(self.rank, self._handlers, message)) and self.is_alive:
            self._send(reply)

    def _tell(self, *happened: events.Event) -> None:
        if self.is_alive and happened:
            self._send(events.encode(self.rank, happened))

    def _print(self, *values: object) -> None:
        self._printed.append(events.Text(self._cell, "stdout", " ".join(map(str, values)) + "\n"))

    def _run(self, request: requests.Run) -> None:
        self._cell, self._printed, self._raised, self._text = request.cell, [], False, None
        try:
            exec(_compiled(request.source), self._names)
        except _Waits as waits:
            self._tell(*self._printed)
            self._call, self._since = str(waits), time.monotonic()
            self._begun += self._call == "barrier"
            if self._call == "die":
                self._die(-9)
        except Exception as error:
            self._tell(*self._printed)
            self._raised = True
            self._fail(events.Failure("error", type(error).__name__, str(error), _WHERE))
        else:
            self._tell(*self._printed, events.Finished(self._cell))

    def _end_wait(self, call: str, kind: str) -> None:
        if self._call == call:
            self._call = ""
            self._fail(
                events.Failure(kind, "KeyboardInterrupt" if call == "sleep" else "RuntimeError", "", _WHERE)
            )

    def _fail(self, failure: events.Failure) -> None:
        self._tell(events.Raised(self._cell, failure.ename * (failure.kind == "error")))
        self._tell(events.Finished(self._cell, failure, active=True))

    def _die(self, code: int) -> None:
        self.is_alive = False
        self._report(kind="ended", code=code, output=f"The last words of rank {self.rank}." * bool(code))

    def _describe(self, size: int, is_sharded: bool) -> tuple[Any, str]:
        brief, digest, self._details = replies.model(self.rank, size, is_sharded)
        return brief, digest

    def _offer_variables(self, request: requests.Offer) -> Any:
        self._offer = transfer.Server(transfer.pack(self._names, request.names))
        return self._offer.listen(None)

    def _discard(self) -> None:
        offer, self._offer = self._offer, None
        if offer:
            offer.close()
        self._staging.discard()

    def _whereabouts(self) -> dict[str, Any]:
        return {
            "counts": {NEW_GROUP: 2, replies.GROUP: self._begun, f"1@{self.rank}": 0},
            "call": "barrier" * (self._call == "barrier"),
            "where": _WHERE * bool(self._call),
            **{
                "traffic": 0,
                "at_rest": None,
                "asynchronous": False,
                "unsettled": False,
                "updating": False,
                "refusal": "",
            },
        }

    def _greeting(self) -> dict[str, Any]:
        return {
            **{"version": events.VERSION, "host": self.host, "pid": self.pid, "device": "cpu"},
            **{"torch": "none", "python": "", "backend": "stand-ins", "memory": [10**9, 0], "output": ""},
            **{
                "recovers": True,
                "limits": [],
                "cell": self._cell,
                "ran": self._cell,
                "run": "",
                "busy": bool(self._call),
            },
            **{"failed": False, "unrepaired": False, "unseen": False, "timeout": None, "elapsed": 0.0},
        }
