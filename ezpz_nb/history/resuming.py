"""How a snapshot pickles a History, so that it goes on in the same run. No rank waits for another."""

from __future__ import annotations

import inspect
import io
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.history import run as default
from ezpz_nb.history import sinks
from ezpz_nb.history.notices import warn
from ezpz_nb.history.pipeline.live_run import RunOptions, SavedRun
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.history.pipeline.stream import Stream
from ezpz_nb.history.run import History
from ezpz_nb.history.sinks.tracker import Tracker
from ezpz_nb.history.steps import Steps
from ezpz_nb.state import pickling


@dataclass(frozen=True)
class _SavedStream:
    key: str
    name: str | None
    rank: int
    shared: bool
    run: SavedRun | None  # set on the rank that writes the run's file
    rows: bytes  # on any other rank, its own rows
    sinks: list[Any]


def reduce(history: History) -> tuple[Any, ...]:
    """The value for a pickler's `reducer_override`."""
    attributes = dict(vars(history))
    for name, slot in inspect.getmembers(type(history), inspect.ismemberdescriptor):
        if not name.startswith("__") and hasattr(history, name):
            attributes[name] = slot.__get__(history)
    stream = attributes.pop("_stream", None)  # a loaded run has none
    saved = None
    if stream is not None:
        saved = _save(stream, attributes.pop("tracker", None))
    # The attributes go in the state and not in the arguments, as one of them or a sink may refer back to
    # the History. The last item is the function that pickle calls to set the state.
    return _blank, (type(history),), (attributes, saved), None, None, _restore


def dump_run(history: History) -> bytes:
    """Pickle only what another History needs to go on in the same run. None of it belongs to torch."""
    _, _, (attributes, saved), *_ = reduce(history)
    file = io.BytesIO()
    pickling.Pickler(file).dump(({name: attributes[name] for name in ("_steps", "config")}, saved))
    return file.getvalue()


def load_run(data: bytes | bytearray) -> Any:
    return pickling.load(io.BytesIO(data))


def go_on(history: History, run: Any) -> None:
    """Have a new History go on in the run that `load_run` gave, in place of its own."""
    history.tracker.finish()
    _restore(history, run)


def _for_this_rank(saved: _SavedStream, config: Any) -> _SavedStream:
    """There may be more ranks now, or this one may have got a dead rank's History from a peer."""
    if saved.rank != service.rank:
        run = None
        if service.rank == 0:
            warn("Only the rank that died knew this History's file, so it goes on in a new one.")
            run = SavedRun(saved.name, 1, RunOptions(config=config), None, None)
        key = saved.key if saved.shared else f"{saved.key.rpartition(':')[0]}:{service.rank}"
        saved = _SavedStream(key, saved.name, service.rank, saved.shared, run, b"", [])
    if saved.run and saved.shared:
        return replace(saved, run=replace(saved.run, world_size=service.world_size))
    return saved


def _save(stream: Stream, tracker: Tracker | None) -> _SavedStream:
    service.flush()
    key = service.with_cluster(stream.key)
    if stream.resuming:
        in_use = stream.own_sinks
    elif tracker is not None:
        in_use = tracker.sinks
    else:
        in_use = []
    with service.gatherer.lock:  # another rank's rows may be creating the file
        run = stream.run.save() if stream.run else None
    saved_sinks = [sinks.for_snapshot(sink) for sink in in_use]
    return _SavedStream(key, stream.name, stream.rank, stream.shared, run, stream.stored_rows(), saved_sinks)


def _blank(kind: type[History]) -> History:
    return object.__new__(kind)


def _restore(history: History, state: tuple[dict[str, Any], _SavedStream | None]) -> None:
    attributes, saved = state
    if "_next_step" in attributes:  # snapshots of version 1 have one count for all metrics
        attributes["_steps"] = Steps(attributes.pop("_next_step"))
    for name, value in attributes.items():
        object.__setattr__(history, name, value)
    if saved is None:
        return
    service.start()
    saved = _for_this_rank(saved, attributes.get("config"))
    key = service.without_cluster(saved.key)
    run = service.gatherer.resume(key, saved.run) if saved.run else None
    stream = Stream(key, saved.name, saved.rank, saved.shared, run)
    stream.resuming = True
    stream.own_sinks = saved.sinks
    stream.config = attributes.get("config")
    stream.store_rows(saved.rows)
    if run is not None and run.tracker is None and saved.sinks:
        service.gatherer.attach(run, Tracker(saved.sinks, run.world_size))
        service.hook_exit()
    history._stream = service.serve(stream)
    default.living[id(history)] = history
    if run is not None and run.tracker is not None:
        history.tracker = run.tracker
    else:
        history.tracker = Tracker([], 1)
