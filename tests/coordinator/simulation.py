"""Ranks in this process, behind the real transport's interface, and a clock that skips ahead.

Requests and events go through the real encoding, with seeded delays, in order for each rank. The ranks share
one process group, which behaves as gloo's does, and one model, whose weights are a number.

A cell is Python that may await `sleep(s)`, `block(s)` (ignores Stop), `hold_gil(s)` (answers no request),
`all_reduce()` and `input(text)`, and call `step()`, `print(text)` and `die()`.
"""

import ast
import asyncio
import functools
import json
import random
import selectors
from collections import deque

from ezpz_nb.protocol import events, requests
from ezpz_nb.protocol.collective_counts import NEW_GROUP
from ezpz_nb.protocol.errors import EzpzError

GROUP = "0@0"
STALLED_SECONDS = 3.5
IN_NO_LOOP = dict.fromkeys(("is_in_loop", "is_held_elsewhere", "is_in_other_loop"), False)


def part_view(**fields):
    texts = dict.fromkeys(("optimizer", "behind", "structure", "digest", "baseline"), "")
    flags = dict.fromkeys(("is_sharded", "mid_update", "changed", "gradients", "mid_iteration"), False)
    names = {"name": "`optimizer`", "role": "optimizer", "model": "`model`", "ranks": "0-1", "group": GROUP}
    return {**texts, **flags, **names, "updates": 0, "samples": ["", ""], **fields}


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep, this one moves its clock."""

    def __init__(self):
        self.clock = 0.0
        selector = selectors.SelectSelector()
        super().__init__(selector)
        selector.select = self._skip

    def time(self):
        return self.clock

    def _skip(self, timeout):
        assert timeout is not None and timeout < 80_000, "everything waits for ever"
        self.clock += timeout + 1e-6
        return []


class Stop(BaseException):
    """KeyboardInterrupt itself would end the event loop."""


class ConnectionClosed(RuntimeError):
    pass


@functools.cache
def compiled(source):
    return compile(f"{source}\nawait sleep(0)", "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


class Lane:
    """Runs callbacks after random delays, in the order in which they were given."""

    def __init__(self, world):
        self.world = world
        self.last = 0.0  # when the latest callback is due
        self.blocked_until = 0.0

    def put(self, callback, *arguments):
        loop = self.world.loop
        self.last = max(self.last + 1e-7, loop.time() + self.world.delay(), self.blocked_until)
        loop.call_at(self.last, callback, *arguments)


class Rank:
    def __init__(self, world, rank):
        self.world = world
        self.rank = rank
        self.requests_lane = Lane(world)
        self.events_lane = Lane(world)
        self.jobs = deque()  # requests that wait for the end of the cell
        self.alive = True
        self.busy = False
        self.closed = False  # whether its process group has been closed
        self.interrupted = False
        self.unrepaired = False
        self.cell = 0  # the latest that it has heard of
        self.ran = 0  # the latest that it was asked to run
        self.trained_in = 0
        self.weights = 0
        self.steps = 0
        self.begun = []  # for each collective that it has begun, the cell
        self.call = ""
        self.answers = {}
        self.finished = events.Finished(0)
        self.task = None
        self.names = {
            name: getattr(self, name)
            for name in ("rank", "sleep", "block", "hold_gil", "all_reduce", "input", "step", "print", "die")
        }
        quick = [
            requests.Hello.handled_by(self.hello),
            requests.SendVitals.handled_by(lambda _: self.send(events.Vitals(10**8, 0, False))),
            requests.Stack.handled_by(lambda _: [self.call] if self.call else []),
            requests.BeginMetrics.handled_by(lambda r: setattr(self, "cell", r.cell)),
            requests.Run.handled_by(self.accept),
            requests.Interrupt.handled_by(self.interrupt),
            requests.Answer.handled_by(lambda r: self.answers.update({r.key: r.text})),
            requests.RepeatEnd.handled_by(lambda _: None if self.busy else self.send(self.finished)),
            requests.Resume.handled_by(self.resume),
            requests.Shown.handled_by(lambda _: None),
            requests.CollectMetrics.handled_by(lambda _: None),
            requests.Probe.handled_by(self.probe),
            requests.CloseGroups.handled_by(self.close_groups),
            requests.HoldAtTop.handled_by(lambda _: IN_NO_LOOP),
            requests.ListPoints.handled_by(lambda _: {"has_looped": False, "has_trained": False}),
            requests.ChoosePoint.handled_by(lambda _: None),
            requests.Release.handled_by(lambda _: None),
            requests.NoteCell.handled_by(lambda _: None),
            requests.Abandon.handled_by(lambda _: None),
            requests.OpenGate.handled_by(lambda _: None),
            requests.Acknowledge.handled_by(lambda _: setattr(self, "unrepaired", False)),
        ]
        self.when_idle = dict(
            [
                requests.Exit.handled_by(lambda _: self.die("exited with status 0")),
                requests.RebuildGroups.handled_by(self.rebuild),
                requests.Survey.handled_by(self.survey),
                requests.ResetModels.handled_by(lambda _: []),
                requests.NoteFault.handled_by(lambda _: None),
                requests.Resync.handled_by(self.resync),
            ]
        )
        self.handlers = {**dict(quick), **self.when_idle}

    def receive(self, message):
        self.world.heard.append((self.rank, message["operation"]))
        if self.busy and message["operation"] in self.when_idle:
            self.jobs.append(message)
        elif self.alive:
            self.events_lane.blocked_until = self.world.loop.time() + self.world.slow.get(
                message["operation"], 0
            )
            if reply := requests.answer(self.rank, self.handlers, message):
                self.events_lane.put(self.world.arrive, reply)
            self.world.wake_sleepers()

    def send(self, event):
        if self.alive:
            self.events_lane.put(self.world.arrive, events.encode(self.rank, [event]))

    def interrupt(self, request):
        if request.cell == self.ran:
            self.interrupted = True

    def close_groups(self, _):
        self.closed = True
        self.unrepaired = True

    def hello(self, _):
        return {
            "version": events.VERSION,
            "host": "node",
            "pid": 100 + self.rank,
            "device": "cpu",
            "torch": "2",
            "backend": "gloo",
            "memory": [0, 0],
            "output": "",
            "recovers": True,
            "limits": [],
            "cell": self.cell,
            "ran": self.ran,
            "run": "",
            "busy": self.busy,
            "failed": bool(self.finished.failure),
            "unrepaired": self.unrepaired,
            "unseen": False,
            "timeout": None,
            "elapsed": 0,
        }

    def resume(self, _):
        self.send(events.Resuming(self.ran, 0))
        if not self.busy:
            self.send(self.finished)

    def probe(self, _):
        return {
            "counts": {NEW_GROUP: 1, GROUP: len(self.begun)},
            "call": self.call,
            "refusal": self.world.refusal,
            "where": "line 1",
            "traffic": 0,
            "at_rest": 0.0 if self.rank < 2 else None,
            "asynchronous": False,
            "unsettled": False,
            "updating": False,
        }

    def rebuild(self, _):
        if any(peer.call == "all_reduce" for peer in self.world.ranks):
            raise EzpzError("a group was rebuilt while a rank was in it")
        self.closed = False
        self.begun = []

    def survey(self, request):
        view = part_view(ranks=f"0-{len(self.world.ranks) - 1}", updates=self.steps, changed=bool(self.steps))
        if request.compare:
            view.update(digest=str(self.weights), baseline=str(self.weights - self.steps))
            view.update(samples=[str(self.weights - 1), str(self.weights)])
        return {
            "cell": self.trained_in,
            "raised": False,
            "loaders": {},
            "mid_iteration": False,
            "parts": {"optimizer": view},
        }

    def resync(self, request):
        source = self.world.ranks[request.source]
        self.weights = source.weights
        self.steps = source.steps

    def accept(self, request):
        assert not self.busy, "a cell was sent to a rank that is still in another"
        self.cell = self.ran = request.cell
        self.busy = True
        self.interrupted = False
        if not request.awaits_repair:
            self.steps = 0
            self.trained_in = request.cell
        self.task = self.world.loop.create_task(self.run(request))

    async def run(self, request):
        failure = None
        before = len(self.begun)
        try:
            await eval(compiled(request.source), self.names)
        except (Exception, Stop) as error:
            kind = {Stop: "interrupt", ConnectionClosed: "communication"}.get(type(error), "error")
            name = "KeyboardInterrupt" if kind == "interrupt" else type(error).__name__
            failure = events.Failure(kind, name, str(error), "line 1")
            self.send(events.Raised(request.cell, f"{name}: {error}" if kind == "error" else ""))
            await asyncio.sleep(self.world.delay())
        self.finished = events.Finished(
            request.cell, failure, active=bool(self.steps) or len(self.begun) > before
        )
        self.busy = False
        if failure:
            self.unrepaired = True
        self.send(self.finished)
        while self.jobs:
            self.receive(self.jobs.popleft())

    async def wait(self, condition, call="", seconds=10**4):
        self.call = call
        loop = self.world.loop
        began = loop.time()
        deadline = began + seconds
        timers = [loop.call_at(deadline, self.world.wake_sleepers)]
        if call:
            timers.append(loop.call_later(STALLED_SECONDS, self.send, events.Vitals(0, 0, stalled=True)))
        try:
            while not condition() and loop.time() < deadline - 1e-6:
                future = loop.create_future()
                self.world.sleepers.append(future)
                await future
        finally:
            self.call = ""
            for timer in timers:
                timer.cancel()
            if call and loop.time() > began + STALLED_SECONDS:
                self.send(events.Vitals(0, 0, stalled=False))

    def check(self):
        if self.interrupted:
            self.interrupted = False
            raise Stop

    async def sleep(self, seconds):
        await self.wait(lambda: self.interrupted, seconds=seconds)
        self.check()

    async def block(self, seconds):
        await self.wait(lambda: False, "MPI recv", seconds)
        self.check()

    async def hold_gil(self, seconds):
        self.requests_lane.blocked_until = self.world.loop.time() + seconds
        await self.wait(lambda: False, seconds=seconds)
        self.check()

    async def all_reduce(self):
        self.check()
        peers = self.world.ranks
        place = len(self.begun)
        self.begun.append(self.ran)
        self.world.wake_sleepers()

        def broken():
            return any(peer.closed or (not peer.alive and self.world.sockets_close) for peer in peers)

        await self.wait(lambda: broken() or all(len(peer.begun) > place for peer in peers), "all_reduce")
        if broken():
            raise ConnectionClosed("Connection closed by peer")
        if len({peer.begun[place] for peer in peers}) > 1:
            self.world.mismatches.append((self.rank, self.ran))
        self.check()

    async def input(self, text):
        key = f"{self.ran}:{text}"
        self.send(events.Prompt(self.ran, key, "input", text))
        await self.wait(lambda: self.interrupted or key in self.answers)
        self.check()
        return self.answers[key]

    def step(self):
        self.weights += 1
        self.steps += 1

    def print(self, text):
        self.send(events.Text(self.ran, "stdout", f"{text}\n"))

    def die(self, cause="was killed by SIGKILL"):
        if self.alive:
            self.alive = False
            if self.task:
                self.task.cancel()
            self.world.wake_sleepers()
            # The news comes through the launcher's log, and may overtake the rank's last events.
            self.world.loop.call_later(20 * self.world.delay(), self.world.announce, self.rank, cause)


class World:
    """The ranks. They outlive a kernel, and each kernel reaches them through a Transport of its own."""

    def __init__(self, loop, size, seed=0, longest_delay=0.03):
        self.loop = loop
        self.random = random.Random(seed)
        self.longest_delay = longest_delay
        self.sockets_close = self.random.random() < 0.5  # they do not when a host vanishes
        self.refusal = ""  # why groups cannot be closed
        self.slow = {}  # seconds, by operation
        self.deliver = None
        self.deaths = {}  # causes, by rank
        self.sleepers = []
        self.heard = []  # every request, as its rank and operation
        self.mismatches = []  # the collectives that ranks entered from different cells
        self.ranks = [Rank(self, rank) for rank in range(size)]

    def delay(self):
        return self.longest_delay * self.random.random() ** 4

    def wake_sleepers(self):
        sleepers, self.sleepers = self.sleepers, []
        for future in sleepers:
            if not future.done():
                future.set_result(None)

    def arrive(self, data):
        if self.deliver:
            self.deliver(*events.decode(data))

    def announce(self, rank, cause):
        self.deaths[rank] = cause
        if self.deliver:
            self.deliver(rank, [events.Died(cause)])


class InProcessTransport:
    address = None

    def __init__(self, world, directory):
        self.world = world
        self.directory = directory
        self.open = True

    def listen(self, deliver):
        self.world.deliver = deliver
        for rank, cause in self.world.deaths.items():
            self.world.announce(rank, cause)

    def send(self, ranks, message):
        if not self.open:
            return
        for number in ranks:
            rank = self.world.ranks[number]
            rank.requests_lane.put(rank.receive, json.loads(json.dumps(message)))

    def job_end(self):
        return None

    def next_job(self):
        return "Get a new job."

    def job_ending(self, deaths):
        return ""

    def report(self):
        return "no launcher"

    def hold_fork_server(self):
        return None

    def end(self):
        for rank in self.world.ranks:
            self.world.loop.call_soon_threadsafe(rank.die)

    def close(self):
        self.open = False
        self.world.deliver = None
