"""Lets worker processes that are spawned, not forked, use classes and functions defined in cells.

What a process is started with goes by value. A queue does not tell who reads it, and a forked worker must
not pay for globals that it has already. So there a function or class goes as a reference, and a worker that
lacks it asks the rank, once for each cell.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
import weakref
from multiprocessing import current_process, spawn
from multiprocessing.connection import Client, Listener
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ezpz_nb.engine.execution import worker_code
from ezpz_nb.engine.execution.worker_code import CELLS, scopes
from ezpz_nb.transfer import classes
from ezpz_nb.transfer.fingerprints import look_up


class _Reference(NamedTuple):
    token: str
    qualname: str
    is_class: bool
    address: Any
    cell: int


class _Lender:
    """The rank's side."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._listener: Listener | None = None

    def refer_to(self, item: Any) -> _Reference:
        with self._lock:
            if self._listener is None or not os.path.exists(self._listener.address):
                self._listener = Listener(backlog=128, authkey=current_process().authkey)
                threading.Thread(
                    target=self._serve, args=(self._listener,), name="lender", daemon=True
                ).start()
            token = worker_code.token_of(item)
            self.lent[token] = item
        return _Reference(token, item.__qualname__, isinstance(item, type), self._listener.address, _cell())

    def _serve(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(Exception), listener.accept() as worker:  # it may be ended at any time
                worker.send(self._answer(*worker.recv()))

    def _answer(self, token: str, cell: int) -> bytes | str:
        try:
            item = self.lent.get(token)
            return "it has been defined again" if item is None else worker_code.dumps(item, cell)
        except Exception as error:
            return str(error) or type(error).__name__


_lender: _Lender | None = None  # on a rank, and in its forks
_borrowed: dict[str, tuple[_Reference, Any]] = {}  # in a worker, by token


def _cell() -> int:
    return sys.modules["IPython"].get_ipython().execution_count if _lender else 0


def _reduce(pickler: Any, item: Any) -> Any:
    if not worker_code.is_from_cells(item):
        return NotImplemented
    named, is_rank = worker_code.is_named(item), _lender is not None and _lender.pid == os.getpid()
    if named and _lender and vars(sys.modules["__main__"]) is not scopes[CELLS]:
        return NotImplemented  # under %run, a worker imports the script, as it does anywhere
    if get_spawning_popen() or (is_rank and not named):
        return _load, (worker_code.dumps(item, _cell()),)
    if is_rank and _lender:
        with contextlib.suppress(OSError):  # with no socket, forked workers still find it by name
            return _resolve, tuple(_lender.refer_to(item))
    elif isinstance(item, type) and classes.origin_of(item).received is not None and not (_lender and named):
        return _own_class, (classes.origin_of(item).token, item.__qualname__)
    return NotImplemented


def _load(data: bytes) -> Any:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
    return worker_code.loads(data)


def _own_class(token: str, qualname: str) -> Any:
    """For a worker's result, whose class may have lost its name on the rank."""
    cls = classes.find(token) or look_up(vars(sys.modules["__main__"]), qualname)
    if cls is None:
        raise pickle.UnpicklingError(f"This process does not have the class `{qualname}` that a worker sent.")
    return cls


def _resolve(*fields: Any) -> Any:
    reference = _Reference(*fields)
    if _lender and (item := look_up(scopes[CELLS], reference.qualname)) is not None:
        return item
    if reference.token not in _borrowed or _borrowed[reference.token][0].cell != reference.cell:
        try:
            _borrowed[reference.token] = (reference, _borrow(reference))
        except Exception as error:
            reason = f"`{reference.qualname}` cannot be sent to a worker: {error}"
            if reference.is_class:
                raise pickle.UnpicklingError(reason) from None
            return functools.partial(_refuse, reason)  # an error here would end the worker, and hang its pool
    return _borrowed[reference.token][1]


def _borrow(reference: _Reference) -> Any:
    with Client(reference.address, authkey=current_process().authkey) as rank:
        rank.send((reference.token, reference.cell))
        answer = rank.recv()
    if isinstance(answer, str):
        raise pickle.PicklingError(answer)
    return _load(answer)


def _refuse(reason: str, /, *_: Any, **__: Any) -> None:
    raise pickle.PicklingError(reason)


def _follow_main() -> None:
    """multiprocessing takes __main__ for a fixed script, but IPython swaps it for %run and empties it."""
    prepare = spawn.get_preparation_data

    def prepare_anew(name: str) -> Any:
        # A worker that has imported a script names its classes by __mp_main__.
        main = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(main).setdefault("__spec__", None)
        return prepare(name)

    spawn.get_preparation_data = prepare_anew


def send_cell_code_to_workers() -> None:
    global _lender
    _lender, scopes[CELLS] = _Lender(), vars(sys.modules["__main__"])
    _follow_main()
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
