"""The private parts of torch.distributed that counting and repair need.

A broken group is never destroyed, because DDP, FSDP and DeviceMesh objects hold on to it. Its backend
is closed, and a new backend is put inside it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from ezpz_nb.compat.abilities import ADOPT_GROUP, REBUILD, RECOVER, SHARE_DEVICE, torch_name, torch_version
from ezpz_nb.protocol.errors import EzpzError

# A group keeps each backend under a one-byte type that cannot be used twice.
_FIRST_FREE_TYPE, _LAST_TYPE = 7, 255
_UNUSED_TAG = 0x0E2B2
_ABORT_SECONDS = 30
_NCCL = ("nccl", "nccl2")
_ACCELERATED = (*_NCCL, "xccl")
_KEPT_OPTIONS = ("is_high_priority_stream", "config", "lazy_init", "global_ranks_in_group", "group_name")
# With either, gloo tells a device's connections apart by rank alone, so two backends would mix theirs up.
_ONE_BACKEND_A_DEVICE = ("TORCH_GLOO_LAZY_INIT", "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER")
# If connecting times out and the peer comes after all, a device that has outlived its backend crashes.
_LEAST_TIMEOUT_TO_SHARE = timedelta(minutes=1)


@dataclass
class _Replaced:
    next_type: int
    # The gloo backends through which ranks compare their collectives, when that is switched on.
    checkers: list[Any]


# Holds each group for good: freeing one waits for its old backends' workers, which may be stuck.
_replaced: dict[Any, _Replaced] = {}


def groups() -> dict[str, Any]:
    """Return this rank's groups by a name that all members, and only they, share; oldest first."""
    world = internals._world
    return {
        f"{name}@{min(members)}": group
        for group, name in list(world.pg_names.items())
        if (members := world.pg_group_ranks.get(group))
    }


def group_count() -> int:
    return internals._world.group_count


def set_group_count(count: int) -> None:
    internals._world.group_count = count


def default_store() -> Any:
    ADOPT_GROUP.require()
    return internals._get_default_store()


def _backends(group: Any) -> dict[str, tuple[Any, list[torch.device]]]:
    found: dict[str, tuple[Any, list[torch.device]]] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        found.setdefault(backend.name().lower(), (backend, []))[1].append(device)
    return found


def why_uncounted(group: Any, at_least: int = 0) -> str:
    """Say why recovery cannot follow this group's operations; nothing if it can."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if operations_begun(group) >= at_least:
            return ""
    return f"{torch_name()} does not count the operations of a {dist.get_backend(group)} group"


def why_unclosable(group: Any) -> str:
    """Say why a rank that waits in this group cannot be freed; nothing if it can."""
    for kind, (backend, _) in _backends(group).items():
        # From torch 2.6 every backend has an abort, but only NCCL's is known to do something.
        if kind != "gloo" and not (kind in _NCCL and hasattr(backend, "abort")):
            return f"{torch_name()} cannot abort {kind} collectives" + " (2.6 can)" * (kind in _NCCL)
    return ""


def is_asynchronous(group: Any) -> bool:
    """Whether a collective returns before it is done, so that a rank can run past one that fails."""
    return any(kind != "gloo" for kind in _backends(group))


def has_failed(group: Any) -> bool:
    """Whether torch's watchdog has found an error or a time-out in the group's NCCL communicators."""
    return any(
        kind in _NCCL and hasattr(backend, "get_error") and backend.get_error().name != "SUCCESS"
        for kind, (backend, _) in _backends(group).items()
    )


def connect(group: Any) -> None:
    """Collective: make the communicators now. A first use would wait for its peers where nothing frees it."""
    for kind, (backend, devices) in sorted(_backends(group).items()):
        if kind in _ACCELERATED and group.size() > 1:
            backend.allreduce([torch.zeros(1, device=devices[0].type)]).wait()


def connects_pairs(group: Any, tensor: torch.Tensor) -> bool:
    """Whether this message would travel by a communicator of its two ranks, made for their first."""
    return (
        not tensor.is_cpu
        and not {"gloo", "nccl2"}.issuperset(_backends(group))
        and group not in internals._world.pg_coalesce_state
        and getattr(group, "bound_device_id", None) is None
    )


def operations_begun(group: Any) -> int:
    checkers = _replaced[group].checkers if group in _replaced else []
    counted = checkers or [backend for backend, _ in _backends(group).values()]
    return sum(backend._get_sequence_number_for_group() for backend in counted)


def close(chosen: list[Any]) -> None:
    """Make every pending and later operation of these groups raise. `why_unclosable` must pass them."""
    accelerated = []
    for group in chosen:
        for kind, (backend, _) in _backends(group).items():
            if kind == "gloo":
                _close_gloo(backend)
            else:
                accelerated.append(backend)
        for checker in _replaced[group].checkers if group in _replaced else ():
            _close_gloo(checker)
    if accelerated:
        _abort_together(accelerated)


def _close_gloo(backend: Any) -> None:
    # gloo ignores abort(), but closes all of a group's connections when a receive times out.
    # Each interface has its own, and the tag chooses among them.
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    for peer, offset in itertools.product(range(backend.size()), range(len(interfaces))):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG + offset).wait(timedelta(milliseconds=1))


def _abort_together(backends: list[Any]) -> None:
    # One abort can wait for a kernel that only the abort of another communicator ends.
    pool = futures.ThreadPoolExecutor(len(backends), "abort")
    aborts = [pool.submit(backend.abort) for backend in backends]
    pool.shutdown(wait=False)
    if futures.wait(aborts, _ABORT_SECONDS).not_done:
        raise EzpzError(f"NCCL did not abort its communicators within {_ABORT_SECONDS} s")
    for abort in aborts:
        abort.result()


def _can_share_device(backend: Any) -> bool:
    return (
        isinstance(backend, dist.ProcessGroupGloo)
        and backend.options._timeout >= _LEAST_TIMEOUT_TO_SHARE
        and all(os.environ.get(name, "0") == "0" for name in _ONE_BACKEND_A_DEVICE)
    )


@contextlib.contextmanager
def on_default_device() -> Iterator[None]:
    """For making a group of one rank. A gloo device of its own would poll a hundred times a second."""
    is_known = dist.get_backend() == "gloo" and SHARE_DEVICE.on and RECOVER.on and REBUILD.on
    if not is_known or not _can_share_device(default := _backends(dist.group.WORLD)["gloo"][0]):
        yield
        return
    gloo: Any = dist.ProcessGroupGloo
    devices = default.options._devices

    class Sharing(gloo):
        def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            options = gloo._Options()
            options._devices, options._timeout = devices, timeout
            super().__init__(store, rank, size, options)

    internals.ProcessGroupGloo = Sharing  # type: ignore[misc]
    try:
        yield
    finally:
        internals.ProcessGroupGloo = gloo  # type: ignore[misc]
        devices.clear()  # the class lives on, and gloo's threads must end with the groups


def _new_gloo(store: Any, group: Any, old: Any) -> Any:
    # The group never lets go of an old backend. Its options hold its device, with the descriptors and the
    # thread that serve connections, so a backend that is given them opens none of those again.
    options = old.options if _can_share_device(old) else old.options._timeout
    backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), options)
    _copy_options(old.options, backend.options)
    if torch_version() < (2, 2):  # its count would stay 0
        backend._set_sequence_number_for_group()
    return backend


def _new_accelerated(store: Any, group: Any, old: Any) -> Any:
    # Not the old options: those may say to split the communicator from one that has been aborted.
    options = type(old.options)()
    options._timeout = old.options._timeout
    _copy_options(old.options, options)
    device = [group.bound_device_id] if old.name() == "nccl2" and torch_version() >= (2, 15) else []
    return type(old)(store, group.rank(), group.size(), options, *device)


def _copy_options(old: Any, new: Any) -> None:
    for name in _KEPT_OPTIONS:
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))


def renewals_left(group: Any) -> int:
    next_type = _replaced[group].next_type if group in _replaced else _FIRST_FREE_TYPE
    return (_LAST_TYPE + 1 - next_type) // len(_backends(group))


def renew(group: Any, store: Any, checked: bool) -> None:
    """Put new backends in `group`. All members call this, with a store prefix that is new."""
    REBUILD.require()
    if not renewals_left(group):
        raise EzpzError(f"{torch_name()} allows no more repairs of this process group")
    state = _replaced.setdefault(group, _Replaced(_FIRST_FREE_TYPE, []))
    old_checkers, state.checkers = iter(state.checkers), []
    # The group keeps these in its backend, and DeviceMesh finds a group by its name.
    name, description = internals._world.pg_names[group], getattr(group, "group_desc", None)
    for kind, (old, devices) in sorted(_backends(group).items()):
        if kind not in ("gloo", *_ACCELERATED):
            raise EzpzError(f"ezpz_nb cannot rebuild a {kind} group")
        backend = (_new_gloo if kind == "gloo" else _new_accelerated)(
            dist.PrefixStore(kind, store), group, old
        )
        if checked:
            checker = _new_gloo(dist.PrefixStore(f"{kind}/check", store), group, next(old_checkers, old))
            state.checkers.append(checker)
            backend = torch._C._distributed_c10d._ProcessGroupWrapper(backend, checker)
        for device in devices:
            group._register_backend(device, dist.ProcessGroup.BackendType(state.next_type), backend)
        state.next_type += 1
    if torch_version() >= (2, 2):
        group._set_group_name(name)
    if torch_version() >= (2, 4):
        group._set_group_desc(description)


@dataclass(frozen=True)
class NewGroup:
    name: str
    members: list[int]
    # NCCL makes it by splitting the default group's communicator, which takes every rank, member or not.
    splits: bool


def around_group_creation(wrapper: Callable[[Callable[[], Any], NewGroup], Any]) -> None:
    """Call `wrapper(create, new)` in place of creating each group but the default one."""
    original = internals._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def helper(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        members = given["global_ranks_in_group"]
        if not members:
            return pass_on(original, *arguments, **options)
        splits = (
            getattr(dist.group.WORLD, "bound_device_id", None) is not None
            and "nccl" in given["backend"]
            and not getattr(given.get("backend_options"), "lazy_init", False)
        )
        new = NewGroup(f"{given['group_name']}@{min(members)}", members, splits)
        return wrapper(functools.partial(pass_on, original, *arguments, **options), new)

    internals._new_process_group_helper = helper  # type: ignore[assignment]


def pass_on(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call torch on the user's behalf from a hook. In a traceback, this frame says that the hook is sound."""
    return function(*arguments, **options)
