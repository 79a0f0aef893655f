"""Creates, rebuilds and destroys the default process group, and tells backends and loaders of faults."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ezpz_nb.compat import gloo_fsdp, gloo_threads
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.dist import cores, devices, mesh, mpi, placement, rendezvous
from ezpz_nb.dist.launcher import read_launcher_info
from ezpz_nb.dist.options import DEFAULT_TIMEOUT
from ezpz_nb.job.launch.environment import drop_foreign_task
from ezpz_nb.protocol.errors import EzpzError


@dataclass
class _WorldState:
    # This outlives cleanup(), because reopening the store's port would race with peers still connected to it.
    joined: rendezvous.Rendezvous | None = None
    timeout: float = DEFAULT_TIMEOUT
    groups_opened: int = 0  # gives each new default group a fresh prefix in the store
    held: bool = False  # see `hold`
    key: str = ""  # see `hold`
    running_scripts: int = 0  # how many scripts `%run` is in the middle of
    hidden_group: Any = None  # the default group, after such a script has asked to destroy it
    faults: int = 0
    # The latest default group that this module created, and its store.
    latest_group: tuple[weakref.ref[Any], Any] | None = None
    watchers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    loaders: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


_state = _WorldState()


def start(port: int | None, timeout: float) -> None:
    """Make sure that this rank has a placement, a device and a default group."""
    import torch.distributed as dist

    show_group()
    gloo_fsdp.refuse_gloo_where_it_is_wrong()
    if _state.joined is None or placement.measured() is None:
        if dist.is_initialized():
            store = default_store()
            joined = rendezvous.join_existing_group(store, dist.get_rank(), dist.get_world_size(), timeout)
        else:
            joined = rendezvous.join(port, timeout)
        _state.joined = joined
        _clean_up_at_exit()
    joined = _state.joined
    if placement.measured() is None or not placement.current().device:
        placement.set_measured(devices.claim_device(joined.placement))
        cores.limit_threads(joined.node_masks)
    _export_variables(joined)  # first, since backends choose their device by LOCAL_RANK
    if not dist.is_initialized():
        _state.timeout = timeout
        _init_default_group(f"opening{_state.groups_opened}")
        _state.groups_opened += 1


def place_without_group() -> None:
    """Collective under MPI: measure the placement for a framework other than torch."""
    comm = mpi.connect(read_launcher_info(os.environ))
    if comm is not None:
        placement.set_measured(rendezvous.place_by_mpi(comm)[0])
        _clean_up_at_exit()


def hold(key: str = "") -> None:
    """Mark the default group as owned by the notebook's engine, so that `cleanup()` does not destroy it.

    `key` is the cluster's secret, which `signing_key` then returns.
    """
    _state.held = True
    _state.key = key


def release() -> None:
    """Undo `hold`."""
    _state.held = False


def is_held() -> bool:
    return _state.held


@contextlib.contextmanager
def in_script() -> Iterator[None]:
    """Wraps a script that `%run` runs on a notebook's rank. Afterwards, a hidden group is shown again."""
    _state.running_scripts += 1
    try:
        yield
    finally:
        _state.running_scripts -= 1
        show_group()


def hide_group() -> None:
    """Make the default group look destroyed to the rest of a script. Later cells still need it."""
    if _state.running_scripts and placement.has_group():
        group = sys.modules["torch.distributed"].group
        _state.hidden_group = group.WORLD
        group.WORLD = None


def show_group() -> bool:
    """Undo `hide_group`, and return whether the group was hidden."""
    if _state.hidden_group is None:
        return False
    sys.modules["torch.distributed"].group.WORLD = _state.hidden_group
    _state.hidden_group = None
    return True


@contextlib.contextmanager
def group_shown() -> Iterator[None]:
    """Show a hidden group for a while, so that the engine can use it in the middle of a script."""
    was_hidden = show_group()
    try:
        yield
    finally:
        if was_hidden:
            hide_group()


def reopen(generation: int) -> None:
    """Collective: make the default group and the mesh again. Every call needs a new `generation`."""
    import torch.distributed as dist

    if _state.joined is None:
        raise EzpzError("There is no world to reopen: call setup_torch first.")
    held = _state.held
    _state.held = False
    if dist.is_initialized():  # only some of the ranks destroyed theirs
        dist.destroy_process_group()
    _init_default_group(f"generation{generation}")
    _state.held = held
    # Cells may have opened more groups on some ranks than on others, so restart from a common, unused number.
    _state.groups_opened = (generation + 1) << 32
    mesh.rebuild()


def watch_faults(watcher: Any) -> None:
    """Call `watcher.after_fault()` after each failed cell, for as long as the watcher lives."""
    _state.watchers.add(watcher)


def watch_loaders(positions: Any) -> None:
    """Like `watch_faults`, for an object with `describe()` and `after_fault(agreed)`."""
    _state.loaders.add(positions)


def loader_positions() -> dict[str, list[str]]:
    """Return the positions of this rank's loaders, under names that are the same on every rank."""
    found: dict[str, list[str]] = {}
    entries = []
    for positions in list(_state.loaders):
        entries += positions.describe().items()
    for name, position in sorted(entries):
        found.setdefault(name, []).append(position)
    return found


def note_fault(agreed: Collection[str] = ()) -> None:
    """Tell watchers and loaders that a cell failed, so the ranks may have stopped at different places.

    The engine calls this on every rank. `agreed` names the loaders whose position is still the same on all.
    """
    _state.faults += 1
    for watcher in list(_state.watchers):
        watcher.after_fault()
    for positions in list(_state.loaders):
        positions.after_fault(agreed)


def undo_fault(keeps_accumulation: bool) -> None:
    """The failed cell goes on, so loaders return to where it left them. So may a half-done accumulation."""
    for watcher in list(_state.watchers):
        watcher.undo_fault(keeps_accumulation)
    for positions in list(_state.loaders):
        positions.undo_fault()


def count_faults(restored: int | None = None) -> int:
    """Return the number of faults so far, which is the same on all ranks. `restored` sets it first."""
    if restored is not None:
        _state.faults = restored
    return _state.faults


def default_store() -> Any:
    """The store of the default group, whoever made that."""
    import torch.distributed as dist

    if _state.latest_group:
        group_ref, store = _state.latest_group
        if group_ref() is (_state.hidden_group or dist.group.WORLD):
            return store
    from ezpz_nb.compat import c10d

    return c10d.default_store()


def signing_key() -> bytes:
    """Return the key with which ranks sign what they pickle for each other."""
    if _state.key:
        return _state.key.encode()
    if _state.joined and _state.joined.key:
        return _state.joined.key.encode()
    # Under torchrun, or with a group of the user's own, the ranks share nothing but its store.
    from ezpz_nb.compat.store import compare_set

    return compare_set(default_store(), "ezpz_nb/key", "", secrets.token_hex()).encode()


def store_address() -> tuple[str, int] | None:
    """Where a thread can open a TCPStore client of its own; None before set-up, or with no TCP store."""
    return _state.joined.address if _state.joined else None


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


def _init_default_group(name: str) -> None:
    import torch.distributed as dist

    assert _state.joined is not None
    place = placement.current()
    backend = devices.get_torch_backend()
    devices.require_backend(backend)
    store = dist.PrefixStore(f"ezpz_nb/{rendezvous.attempt()}/{name}", _state.joined.store)
    # nccl2, which "nccl" means from torch 2.15, would otherwise guess its device.
    is_nccl2 = "nccl2" in backend or ("nccl" in backend and torch_version() >= (2, 15))
    device: dict[str, Any] = {}
    if is_nccl2 and "cuda" in place.device:
        device["device_id"] = devices.own_device()
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout(), **device
    )
    _state.latest_group = weakref.ref(dist.group.WORLD), store
    # The current device is this rank's own, and the warning's advice is for a call that the user never made.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    # Rank 0 serves the store, so it must not reach the end of a short script while peers still connect.
    if store.add("joined", 1) == place.world_size:
        store.set("all joined", "")
    if place.rank == 0:
        store.wait(["all joined"])


def _export_variables(joined: rendezvous.Rendezvous) -> None:
    place = joined.placement
    os.environ.update(
        RANK=str(place.rank),
        LOCAL_RANK=str(place.local_rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_WORLD_SIZE=str(place.local_world_size),
    )
    if read_launcher_info(os.environ).name != "srun" and place.world_size > 1:
        drop_foreign_task(os.environ, place.rank, place.world_size)
    if joined.address:
        os.environ.update(MASTER_ADDR=joined.address[0], MASTER_PORT=str(joined.address[1]))


def _clean_up_at_exit() -> None:
    atexit.unregister(_at_exit)
    atexit.register(_at_exit, os.getpid())


def _at_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    interactive = _state.held or hasattr(sys, "ps1")
    has_failed = hasattr(sys, "last_value")  # Python sets this after an uncaught exception
    if has_failed and not interactive:
        mpi.abort_at_exit()
        if placement.has_group() and sys.modules["torch.distributed"].get_backend() != "gloo":
            return  # destroying an accelerator's group waits for work that will never end
    _state.held = False
    _destroy()
    gloo_threads.wait_for_workers()
