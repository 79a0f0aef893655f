"""The life of the default process group."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import sys
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ezpz_nb.compat import fsdp2
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.dist import cores, devices, mesh, mpi, placement, rendezvous
from ezpz_nb.dist.launcher import read_launch
from ezpz_nb.dist.options import DEFAULT_TIMEOUT
from ezpz_nb.job.launch.environment import drop_foreign_task
from ezpz_nb.protocol.errors import EzpzError


@dataclass
class _State:
    # The store outlives cleanup(): reopening its port would race with peers that are still connected.
    meeting: rendezvous.Meeting | None = None
    timeout: float = DEFAULT_TIMEOUT
    openings: int = 0
    held: bool = False
    key: str = ""
    scripts: int = 0  # that `%run` is running
    hidden: Any = None  # the default group, while a script takes it to be destroyed
    faults: int = 0
    opened: tuple[weakref.ref[Any], Any] | None = None  # the latest default group made here, and its store
    watchers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    loaders: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


_state = _State()


def start(port: int | None, timeout: float) -> None:
    """Make sure that this rank has a placement, a device and a default group."""
    import torch.distributed as dist

    show_group()
    fsdp2.refuse_gloo_where_it_is_wrong()
    if _state.meeting is None or placement.settled() is None:
        if dist.is_initialized():
            store = default_store()
            meeting = rendezvous.meet_in_group(store, dist.get_rank(), dist.get_world_size(), timeout)
        else:
            meeting = rendezvous.meet(port, timeout)
        _state.meeting = meeting
        _clean_up_at_exit()
    meeting = _state.meeting
    if placement.settled() is None or not placement.current().device:
        placement.settle(devices.claim_device(meeting.placement))
        cores.limit_threads(meeting.node_masks)
    _export(meeting)  # first, since backends choose their device by LOCAL_RANK
    if not dist.is_initialized():
        _state.timeout = timeout
        _open(f"opening{_state.openings}")
        _state.openings += 1


def place_without_group() -> None:
    """Collective under MPI: measure the placement for a framework other than torch."""
    comm = mpi.connect(read_launch(os.environ))
    if comm is not None:
        placement.settle(rendezvous.place_by_mpi(comm)[0])
        _clean_up_at_exit()


def hold(key: str = "") -> None:
    """Say that the notebook's engine owns the default group, so that `cleanup()` leaves it alone.

    `key` is the cluster's own for `signing_key`.
    """
    _state.held, _state.key = True, key


def is_held() -> bool:
    return _state.held


@contextlib.contextmanager
def in_script() -> Iterator[None]:
    """For the time in which `%run` runs a script on a notebook's rank."""
    _state.scripts += 1
    try:
        yield
    finally:
        _state.scripts -= 1
        show_group()


def hide_group() -> None:
    """Have the rest of a script find no default group. Later cells and earlier models still need it."""
    if _state.scripts and placement.has_group():
        group = sys.modules["torch.distributed"].group
        _state.hidden = group.WORLD
        group.WORLD = None


def show_group() -> bool:
    """Return whether it was hidden."""
    if _state.hidden is None:
        return False
    sys.modules["torch.distributed"].group.WORLD = _state.hidden
    _state.hidden = None
    return True


@contextlib.contextmanager
def group_shown() -> Iterator[None]:
    """For the engine's own work in the middle of a script."""
    was_hidden = show_group()
    try:
        yield
    finally:
        if was_hidden:
            hide_group()


def reopen(generation: int) -> None:
    """Collective: make the default group and the mesh again. Every call needs a new `generation`."""
    import torch.distributed as dist

    if _state.meeting is None:
        raise EzpzError("There is no world to reopen: call setup_torch first.")
    held, _state.held = _state.held, False
    if dist.is_initialized():  # only some of the ranks destroyed theirs
        dist.destroy_process_group()
    _open(f"generation{generation}")
    _state.held = held
    # Ranks may differ in how often a cell made them open the group.
    _state.openings = (generation + 1) << 32
    mesh.rebuild()


def watch_faults(watcher: Any) -> None:
    """Call `watcher.after_fault()` after each failed cell, for as long as the watcher lives."""
    _state.watchers.add(watcher)


def watch_loaders(positions: Any) -> None:
    """Like `watch_faults`, for an object with `describe()` and `after_fault(agreed)`."""
    _state.loaders.add(positions)


def loader_positions() -> dict[str, list[str]]:
    """Return where this rank's loaders stand, by names that they have on every rank."""
    found: dict[str, list[str]] = {}
    for name, position in sorted(entry for each in list(_state.loaders) for entry in each.describe().items()):
        found.setdefault(name, []).append(position)
    return found


def note_fault(agreed: Collection[str] = ()) -> None:
    """The engine calls this on every rank after a cell failed on any: they stopped at different places.

    `agreed` names the loaders that stand at the same place on all ranks even so.
    """
    _state.faults += 1
    for watcher in list(_state.watchers):
        watcher.after_fault()
    for positions in list(_state.loaders):
        positions.after_fault(agreed)


def count_faults(restored: int | None = None) -> int:
    """How many faults have been noted, which is the same on all ranks. A snapshot carries it over."""
    if restored is not None:
        _state.faults = restored
    return _state.faults


def default_store() -> Any:
    """The store of the default group, whoever made that."""
    import torch.distributed as dist

    if _state.opened and _state.opened[0]() is (_state.hidden or dist.group.WORLD):
        return _state.opened[1]
    from ezpz_nb.compat import c10d

    return c10d.default_store()


def signing_key() -> bytes:
    """Return the key with which ranks sign what they pickle for each other."""
    if key := _state.key or (_state.meeting and _state.meeting.key):
        return key.encode()
    # Under torchrun, or with a group of the user's own, the ranks share nothing but its store.
    from ezpz_nb.compat.store import compare_set

    return compare_set(default_store(), "ezpz_nb/key", "", secrets.token_hex()).encode()


def store_address() -> tuple[str, int] | None:
    """Where a thread can open a TCPStore client of its own; None before set-up, or with no TCP store."""
    return _state.meeting.address if _state.meeting else None


def timeout() -> timedelta:
    """How long a collective may wait."""
    return timedelta(seconds=_state.timeout)


def stop() -> None:
    """Destroy the process groups, unless the engine holds them."""
    if _state.held:
        hide_group()
    else:
        _destroy()


def _destroy() -> None:
    mesh.forget()
    if placement.has_group():
        sys.modules["torch.distributed"].destroy_process_group()


def _open(name: str) -> None:
    import torch.distributed as dist

    assert _state.meeting is not None
    place, backend = placement.current(), devices.get_torch_backend()
    devices.require_backend(backend)
    store = dist.PrefixStore(f"ezpz_nb/{rendezvous.attempt()}/{name}", _state.meeting.store)
    # nccl2, which "nccl" means from torch 2.15, would otherwise guess its device.
    binds = "nccl2" in backend or ("nccl" in backend and torch_version() >= (2, 15))
    device: dict[str, Any] = {"device_id": devices.own_device()} if binds and "cuda" in place.device else {}
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout(), **device
    )
    _state.opened = weakref.ref(dist.group.WORLD), store
    # Rank 0 serves the store, so it must not reach the end of a short script while peers still connect.
    if store.add("joined", 1) == place.world_size:
        store.set("all joined", "")
    if place.rank == 0:
        store.wait(["all joined"])


def _export(meeting: rendezvous.Meeting) -> None:
    place = meeting.placement
    os.environ.update(
        RANK=str(place.rank),
        LOCAL_RANK=str(place.local_rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_WORLD_SIZE=str(place.local_world_size),
    )
    if read_launch(os.environ).name != "srun" and place.world_size > 1:
        drop_foreign_task(os.environ, place.rank, place.world_size)
    if meeting.address:
        os.environ.update(MASTER_ADDR=meeting.address[0], MASTER_PORT=str(meeting.address[1]))


def _clean_up_at_exit() -> None:
    atexit.unregister(_at_exit)
    atexit.register(_at_exit, os.getpid())


def _at_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    interactive = _state.held or hasattr(sys, "ps1")
    if hasattr(sys, "last_value") and not interactive:
        mpi.abort_at_exit()
        if placement.has_group() and sys.modules["torch.distributed"].get_backend() != "gloo":
            return  # destroying an accelerator's group waits for work that will never end
    _state.held = False
    _destroy()
