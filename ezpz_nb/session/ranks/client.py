"""Sends requests to the ranks of one launch, and takes in what they send. It runs on the owner's thread."""

from __future__ import annotations

import asyncio
import math
import threading
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol
from weakref import WeakValueDictionary

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import (
    Closing,
    Died,
    Event,
    Finished,
    Reply,
    Vitals,
    Warned,
    WidgetMessage,
    WidgetText,
)
from ezpz_nb.protocol.ranks import group_ranks, name_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.protocol.requests import (
    CloseGroups,
    Hello,
    Interrupt,
    Message,
    RepeatEnd,
    Request,
    Terminate,
    Value,
)
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.fork_servers import HeldServer
from ezpz_nb.session.ranks.owner import Owner
from ezpz_nb.session.ranks.state import Beating, ClusterState, Member, Silent, Transitions

Deliver = Callable[[int, Sequence[Event]], object]
_ENDING_SECONDS = 10.0
UNTIL_STOPPED = math.inf  # for a wait that the user can end


class Transport(Protocol):
    """Carries messages to and from ranks: processes behind a controller, or simulated ones in tests."""

    directory: Path  # for logs
    address: str | None  # None if the kernel and all ranks share a host

    def listen(self, deliver: Deliver) -> None:
        """Pass on each rank's events, in order, from any thread. A death is an event too."""

    def send(self, ranks: Iterable[int], message: Message) -> None: ...

    def job_end(self) -> float | None:
        """Return when the job's time runs out. The scheduler may take seconds to answer."""

    def job_ending(self, deaths: int) -> str:
        """Given how many ranks are dead, return a message if the job has ended, or else an empty string."""

    def next_job(self) -> str:
        """Say how to go on after the job has ended."""

    def report(self) -> str:
        """Return what the launcher has written."""

    def end(self) -> None:
        """End every process. It blocks, so it is not for the owner's thread."""

    def hold_fork_server(self) -> HeldServer | None:
        """Have `end` leave this host's fork server running, for as long as the result is not released."""

    def close(self) -> None: ...


class Listener(Protocol):
    def take(self, rank: int, event: Event) -> None: ...


class Replies(Generic[Value]):
    """The replies to one request, as they come in. A rank's death counts as its error."""

    def __init__(self, ranks: Ranks, asked: Iterable[int]) -> None:
        self.waiting = set(asked)
        self.values: dict[int, Value] = {}
        self.errors: dict[int, str] = {}
        self._ranks = ranks

    def settle(self, rank: int, value: Any = None, error: str | None = None) -> None:
        if rank in self.waiting:
            self.waiting.remove(rank)
            if error is None:
                self.values[rank] = value
            else:
                self.errors[rank] = error

    def settle_by_death(self, rank: int, death: Died) -> None:
        self.settle(rank, error=f"the process {death.cause}.")

    async def within(self, seconds: float) -> dict[int, Value]:
        """Return the replies that have come after at most `seconds`."""
        await self._ranks.until(lambda: not self.waiting, seconds)
        return dict(sorted(self.values.items()))

    async def all(self, seconds: float) -> dict[int, Value]:
        """Return every rank's reply, or raise. A rank that fails may leave its peers waiting for it."""
        if not await self._ranks.until(lambda: self.errors or not self.waiting, seconds):
            raise EzpzError(f"No answer within {seconds:.0f} s from {name_ranks(self.waiting)}.")
        values = await self.within(0.2)  # so that an error names all the ranks that have it
        if self.errors:
            first = self.errors[min(self.errors)]
            failed = [rank for rank, error in self.errors.items() if error == first]
            raise EzpzError(f"On {name_ranks(failed)}: {first}")
        return values


class Ranks:
    """Other threads may read `state`, and reach the rest through `owner`."""

    def __init__(self, owner: Owner, log: EventLog) -> None:
        self.owner = owner
        self.log = log
        self.now = owner.loop.time
        self.change = Transitions(owner.thread, log)
        self.transport: Transport  # set once processes have been launched
        self.inbox: deque[tuple[int, Event]] = deque()  # for the cell that is running
        self.widgets: Listener | None = None  # gets widget messages and deaths, between cells too
        self.exchanging = threading.RLock()  # other threads hold it during work of several requests
        self.alarm = threading.Event()  # set when the ranks are about to end, and when they have
        self._pending: WeakValueDictionary[str, Replies[Any]] = WeakValueDictionary()
        self._waiters: list[asyncio.Event] = []
        self._arrivals: deque[tuple[int, Sequence[Event]]] = deque()
        self._take_is_scheduled = False

    @property
    def state(self) -> ClusterState:
        return self.change.state

    def connect(self, transport: Transport, size: int, members: Sequence[Member] = ()) -> None:
        self.transport = transport
        self.change.connected(size, members)
        transport.listen(self._hand_over)

    def disconnect(self) -> None:
        """End every wait for these ranks."""
        self.change.stopped()
        for rank in self.state.alive:
            self._receive(rank, [Died("was stopped with the cluster")])
        self.transport.close()
        self.alarm.set()

    async def terminate(self) -> None:
        """The last save is over. Let the ranks end that have got SIGTERM, and wait until they have."""
        signalled = self.state.terminating
        self.change.last_save_ended()
        self.tell(signalled, Terminate())
        await self.until(lambda: not set(signalled).intersection(self.state.terminating), _ENDING_SECONDS)

    def tell(self, ranks: Iterable[int], request: Request[None]) -> None:
        self.transport.send(ranks, request.message())

    def ask(self, ranks: Iterable[int], request: Request[Value]) -> Replies[Value]:
        identity, replies = self._expect(ranks)
        self.transport.send(sorted(replies.waiting), request.message(identity))
        return replies

    def ask_each(self, asked: Mapping[int, Request[Value]]) -> Replies[Value]:
        """Like `ask`, with a request of its own for each rank."""
        identity, replies = self._expect(asked)
        requests = {rank: asked[rank] for rank in sorted(replies.waiting)}
        for ranks in group_ranks(requests, id).values():  # a request that ranks share is encoded once
            self.transport.send(ranks, requests[ranks[0]].message(identity))
        return replies

    def _expect(self, ranks: Iterable[int]) -> tuple[str, Replies[Any]]:
        identity = uuid.uuid4().hex
        replies = Replies[Any](self, ranks)
        self._pending[identity] = replies
        for rank, death in self.state.dead.items():
            replies.settle_by_death(rank, death)
        return identity, replies

    async def call(self, ranks: Iterable[int], request: Request[Value], seconds: float) -> dict[int, Value]:
        """Return the replies of all these ranks, or raise."""
        return await self.ask(ranks, request).all(seconds)

    async def poll(self, ranks: Iterable[int], request: Request[Value], seconds: float) -> dict[int, Value]:
        """Return the replies of those that answer in time."""
        return await self.ask(ranks, request).within(seconds)

    async def say_hello(self, seconds: float) -> dict[int, HelloReply]:
        """Send `Hello` until the ranks answer. A request is dropped while a socket is still connecting."""
        hellos: dict[int, HelloReply] = {}
        attempts = deque[Replies[HelloReply]](maxlen=200)
        deadline = self.now() + seconds
        while self.now() < deadline:
            missing = set(self.state.alive) - set(hellos)
            if not missing:
                break
            attempts.append(self.ask(missing, Hello()))
            await attempts[-1].within(0.02 + len(missing) / 500)
            for attempt in attempts:
                hellos.update(attempt.values)
        return dict(sorted(hellos.items()))

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait for a condition that events or `wake` can bring about, and say whether it came in time."""
        deadline = self.now() + seconds
        woken = asyncio.Event()
        timer = self.owner.loop.call_at(deadline, woken.set)
        self._waiters.append(woken)
        holds = bool(condition())
        while not holds and self.now() < deadline - 1e-6:  # a timer may fire that much too early
            await woken.wait()
            woken.clear()
            holds = bool(condition())
        self._waiters.remove(woken)
        timer.cancel()
        return holds

    def wake(self) -> None:
        for woken in self._waiters:
            woken.set()

    def _hand_over(self, rank: int, events: Sequence[Event]) -> None:
        """Queue events, on the transport's thread. Many replies then wake the owner only a few times."""
        self._arrivals.append((rank, events))
        if not self._take_is_scheduled:
            self._take_is_scheduled = True
            self.owner.loop.call_soon_threadsafe(self._take_arrivals)

    def _take_arrivals(self) -> None:
        self._take_is_scheduled = False  # first, so that any later event schedules another call
        for _ in range(len(self._arrivals)):
            rank, events = self._arrivals.popleft()
            try:
                self._receive(rank, events)
            except Exception:  # the later events must still be handled, since one may end a cell
                self.log.add("fault", f"ezpz_nb could not take an event:\n{traceback.format_exc()}", [rank])

    def _receive(self, rank: int, events: Sequence[Event]) -> None:
        self.wake()
        for event in events:
            if isinstance(event, Vitals):
                self.change.vitals_came(rank, event)
                if event.is_terminating:
                    self.alarm.set()
            elif isinstance(event, Closing):
                self.change.closing_began(event.cause)
                self.alarm.set()
            elif isinstance(event, Warned):
                self.change.warned()
            elif isinstance(event, Reply) and event.request:
                if replies := self._pending.get(event.request):
                    replies.settle(rank, event.value, event.error)
            elif isinstance(event, (WidgetMessage, WidgetText)):
                self._tell_widgets(rank, event)
            elif isinstance(event, Beating):
                death = self.state.dead.get(rank)
                if isinstance(death, Silent):
                    self.owner.start(self._take_back(rank, death))
            elif isinstance(event, Died) and rank in self.state.dead:
                # A silent rank has now really died, or has fallen silent again. Any other death is final.
                if isinstance(self.state.dead[rank], Silent):
                    self.change.rank_died(rank, event)
            else:
                self._note(rank, event)

    def _tell_widgets(self, rank: int, event: Event) -> None:
        try:
            if self.widgets:
                self.widgets.take(rank, event)
        except Exception:  # the later events must still be handled, since one may end a cell
            self.log.add("fault", f"ezpz_nb could not show a widget:\n{traceback.format_exc()}", [rank])

    async def _take_back(self, rank: int, silence: Silent) -> None:
        # A cell or a repair that has counted the rank as dead must end before the rank counts as alive.
        await self.until(lambda: not self.state.in_cell and not self.state.repairing, UNTIL_STOPPED)
        if self.state.dead.get(rank) is silence and self.state.phase == "running":
            self.change.rank_returned(rank)
            self.tell([rank], CloseGroups(None))  # its peers will not join a collective that it waits in
            self.tell([rank], RepeatEnd())

    def _note(self, rank: int, event: Event) -> None:
        if isinstance(event, Reply):
            self.log.add("fault", str(event.error), [rank])
        elif isinstance(event, Finished):
            self.change.rank_finished(rank, event.cell)
        elif isinstance(event, Died):
            if isinstance(event, Silent):  # if it wakes, it must not go on with a cell that has failed
                self.tell([rank], Interrupt(self.state.last_cell))
            self.change.rank_died(rank, event)
            for replies in list(self._pending.values()):
                replies.settle_by_death(rank, event)
            self._tell_widgets(rank, event)
        if self.state.in_cell:
            self.inbox.append((rank, event))
