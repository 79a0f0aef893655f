"""Lets worker processes that are spawned, not forked, use classes and functions defined in cells.

The arguments with which a process starts are pickled by value. In a queue, a function or class is pickled
as a reference, because the reader may be a forked worker, which has the code and its globals already.
A worker that lacks the code asks the rank for it, once for each cell.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing import current_process, spawn
from multiprocessing.connection import Client, Listener
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ezpz_nb.engine.execution import worker_code
from ezpz_nb.engine.execution.worker_code import CELLS, scopes
from ezpz_nb.state import classes
from ezpz_nb.state.code import is_from_cells, look_up
from ezpz_nb.state.pickling import reduce_torch_object


class _Reference(NamedTuple):
    token: str
    qualname: str
    is_class: bool
    address: Any
    cell: int


class _CodeServer:
    """Runs on the rank, and sends a function or class to a worker that asks for it."""

    def __init__(self, cell_number: Callable[[], int]) -> None:
        self.pid = os.getpid()
        self.cell_number = cell_number
        self.items: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._listener: Listener | None = None

    def refer_to(self, item: Any) -> _Reference:
        with self._lock:
            if self._listener is None or not os.path.exists(self._listener.address):
                self._listener = Listener(backlog=128, authkey=current_process().authkey)
                threading.Thread(
                    target=self._serve, args=(self._listener,), name="code server", daemon=True
                ).start()
            token = worker_code.token_of(item)
            self.items[token] = item
        return _Reference(token, item.__qualname__, isinstance(item, type), self._listener.address, _cell())

    def _serve(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(Exception), listener.accept() as worker:  # a worker may die at any time
                worker.send(self._answer(*worker.recv()))

    def _answer(self, token: str, cell: int) -> bytes | str:
        """Return the pickled item, or a string that says why it cannot be sent."""
        try:
            item = self.items.get(token)
            return "it has been defined again" if item is None else worker_code.dumps(item, cell)
        except Exception as error:
            return str(error) or type(error).__name__


_server: _CodeServer | None = None  # on a rank, and in its forks
_fetched: dict[str, tuple[_Reference, Any]] = {}  # in a worker, by token


def _cell() -> int:
    return _server.cell_number() if _server else 0


def _reduce(pickler: Any, item: Any) -> Any:
    """Pickle a function or class from a cell. NotImplemented leaves it to pickle, which sends its name."""
    if not is_from_cells(item):
        return reduce_torch_object(item)
    is_named = worker_code.is_named(item)
    is_rank = _server is not None and _server.pid == os.getpid()
    if is_named and _server and vars(sys.modules["__main__"]) is not scopes[CELLS]:
        return NotImplemented  # under %run, a worker imports the script, as it does anywhere
    if get_spawning_popen() or (is_rank and not is_named):
        return _load, (worker_code.dumps(item, _cell()),)
    if is_rank and _server:
        try:
            return _resolve, tuple(_server.refer_to(item))
        except OSError:  # the socket could not be opened, but forked workers still find the item by name
            return NotImplemented
    # This is a worker, which may be sending back an instance of a class that it got from the rank.
    is_received_class = isinstance(item, type) and classes.origin_of(item).received is not None
    if is_received_class and not (_server and is_named):
        return _own_class, (classes.origin_of(item).token, item.__qualname__)
    return NotImplemented


def _load(data: bytes) -> Any:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
    return worker_code.loads(data)


def _own_class(token: str, qualname: str) -> Any:
    """Find the class of a worker's result. On the rank, its name may since refer to something else."""
    cls = classes.find(token) or look_up(vars(sys.modules["__main__"]), qualname)
    if cls is None:
        raise pickle.UnpicklingError(f"This process does not have the class `{qualname}` that a worker sent.")
    return cls


def _resolve(*fields: Any) -> Any:
    reference = _Reference(*fields)
    if _server and (item := look_up(scopes[CELLS], reference.qualname)) is not None:
        return item
    if reference.token not in _fetched or _fetched[reference.token][0].cell != reference.cell:
        try:
            _fetched[reference.token] = (reference, _fetch(reference))
        except Exception as error:
            reason = f"`{reference.qualname}` cannot be sent to a worker: {error}"
            if reference.is_class:
                raise pickle.UnpicklingError(reason) from None
            # Raising here would end the worker and hang its pool, so the function raises when it is called.
            return functools.partial(_refuse, reason)
    return _fetched[reference.token][1]


def _fetch(reference: _Reference) -> Any:
    with Client(reference.address, authkey=current_process().authkey) as rank:
        rank.send((reference.token, reference.cell))
        answer = rank.recv()
    if isinstance(answer, str):
        raise pickle.PicklingError(answer)
    return _load(answer)


def _refuse(reason: str, /, *_: Any, **__: Any) -> None:
    raise pickle.PicklingError(reason)


def _follow_main() -> None:
    """Make multiprocessing use the current __main__, which IPython replaces for %run and then empties."""
    prepare = spawn.get_preparation_data

    def prepare_anew(name: str) -> Any:
        # A worker that has imported a script names its classes by __mp_main__.
        main = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(main).setdefault("__spec__", None)
        data = prepare(name)
        if vars(main) is scopes[CELLS]:  # a worker that imported an exported notebook would run all its cells
            data.pop("init_main_from_path", None)
            data.pop("init_main_from_name", None)
        return data

    spawn.get_preparation_data = prepare_anew


def send_cell_code_to_workers(cell_number: Callable[[], int]) -> None:
    global _server
    _server = _CodeServer(cell_number)
    scopes[CELLS] = vars(sys.modules["__main__"])
    _follow_main()
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
