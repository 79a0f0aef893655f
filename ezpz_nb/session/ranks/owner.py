"""The owner is the one thread that changes the state of clusters. Other threads hand their work to it.

Stop is a KeyboardInterrupt in the notebook's thread. That thread only hands work over and waits, so Stop can
end the wait but never leaves the work half done.
"""

from __future__ import annotations

import asyncio
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Value = TypeVar("Value")


class Owner:
    """Work begins in the order in which it was handed over."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        self.loop = loop
        self.thread = thread
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop itself holds only weak references to them

    def start(self, work: Coroutine[Any, Any, Value]) -> queue.SimpleQueue[asyncio.Task[Value]]:
        """Return at once, with a queue on which the finished task will arrive."""
        # A Future's lock would stay held if Stop came while this thread had it. A SimpleQueue has none.
        finished: queue.SimpleQueue[asyncio.Task[Value]] = queue.SimpleQueue()

        def begin() -> None:
            task = self.loop.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(finished.put)

        self.loop.call_soon_threadsafe(begin)
        return finished

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        outcome = self.start(_caught(work)).get().result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]

    def post(self, function: Callable[[], object]) -> None:
        self.start(_called(function))

    def call(self, function: Callable[[], Value]) -> Value:
        return self.run(_called(function))


async def _caught(work: Coroutine[Any, Any, Value]) -> tuple[Value] | Exception:
    """Return an error, and do not raise it: after Stop, asyncio would print it under some later cell."""
    try:
        return (await work,)
    except Exception as error:
        return error


async def _called(function: Callable[[], Value]) -> Value:
    return function()


def shared_owner() -> Owner:
    return _owner_in(os.getpid())  # a forked process has none of its parent's threads


@functools.cache
def _owner_in(pid: int) -> Owner:
    loop = asyncio.SelectorEventLoop()
    thread = threading.Thread(target=loop.run_forever, name="ezpz_nb owner", daemon=True)
    thread.start()
    return Owner(loop, thread)
