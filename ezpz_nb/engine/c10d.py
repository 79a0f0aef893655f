"""The private parts of torch.distributed that counting and repair need.

A broken group is never destroyed, because DDP, FSDP and DeviceMesh objects hold on to it. Its backend
is closed, and a new backend is put inside it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from ezpz_nb.protocol.errors import EzpzError

# A group keeps each backend under a one-byte type that cannot be used twice.
_FIRST_FREE_TYPE, _LAST_TYPE = 7, 255
_UNUSED_TAG = 0x0E2B2
_ACCELERATED = ("nccl", "xccl")
_BACKEND_CLASSES = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL", "xccl": "ProcessGroupXCCL"}


@dataclass
class _Replaced:
    next_type: int
    # The gloo backends through which ranks compare their collectives, when that is switched on.
    checkers: list[Any]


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
    return internals._get_default_store()


def _backends(group: Any) -> dict[str, tuple[Any, list[torch.device]]]:
    found: dict[str, tuple[Any, list[torch.device]]] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        found.setdefault(backend.name().lower(), (backend, []))[1].append(device)
    return found


def is_asynchronous(group: Any) -> bool:
    """Whether a collective returns before it is done, so that a rank can run past one that fails."""
    return any(kind != "gloo" for kind in _backends(group))


def has_failed(group: Any) -> bool:
    """Whether torch's watchdog has found an error or a time-out in the group's NCCL communicators."""
    nccl, _ = _backends(group).get("nccl", (None, None))
    return hasattr(nccl, "get_error") and nccl.get_error().name != "SUCCESS"  # type: ignore[union-attr]


def connect(group: Any) -> None:
    """Collective: make the communicators now. A first use would wait for its peers where nothing frees it."""
    for kind, (backend, devices) in sorted(_backends(group).items()):
        if kind in _ACCELERATED and group.size() > 1:
            backend.allreduce([torch.zeros(1, device=devices[0].type)]).wait()


def connects_pairs(group: Any, tensor: torch.Tensor) -> bool:
    """Whether this message would travel by a communicator of its two ranks, made for their first."""
    return (
        not tensor.is_cpu
        and is_asynchronous(group)
        and group not in internals._world.pg_coalesce_state
        and getattr(group, "bound_device_id", None) is None
    )


def operations_begun(group: Any) -> int:
    checkers = _replaced[group].checkers if group in _replaced else []
    counted = checkers or [backend for backend, _ in _backends(group).values()]
    try:
        return sum(backend._get_sequence_number_for_group() for backend in counted)
    except (AttributeError, RuntimeError):  # a backend that does not count
        return 0


def close(chosen: list[Any]) -> None:
    """Make every pending and later operation of these groups raise."""
    accelerated = []
    for group in chosen:
        for kind, (backend, _) in _backends(group).items():
            if kind == "gloo":
                _close_gloo(backend)
            else:
                accelerated.append(backend)
        for checker in _replaced[group].checkers if group in _replaced else ():
            _close_gloo(checker)
    _abort_together(accelerated)


def _close_gloo(backend: Any) -> None:
    # gloo ignores abort(), but closes all of a group's connections when a receive times out.
    for peer in range(backend.size()):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _abort_together(backends: list[Any]) -> None:
    for backend in backends:
        if not hasattr(backend, "abort"):
            raise EzpzError(f"torch {torch.__version__} cannot abort a {backend.name()} group")
    # NCCL communicators can deadlock when they are aborted one by one.
    batcher = next((backend for backend in backends if hasattr(backend, "_group_start")), None)
    if batcher:
        batcher._group_start()
    try:
        for backend in reversed(backends):
            backend.abort()
    finally:
        if batcher:
            batcher._group_end()


def _new_backend(kind: str, store: Any, group: Any, old: Any) -> Any:
    factory = getattr(dist, _BACKEND_CLASSES.get(kind, ""), None)
    if factory is None:
        raise EzpzError(f"ezpz_nb cannot rebuild a {kind} group")
    timeout = old.options._timeout
    if kind == "gloo":
        backend = factory(store, group.rank(), group.size(), timeout)
    else:
        options = factory.Options()
        options._timeout = timeout
        if hasattr(old.options, "is_high_priority_stream"):
            options.is_high_priority_stream = old.options.is_high_priority_stream
        _copy_names(old.options, options)
        backend = factory(store, group.rank(), group.size(), options)
    _copy_names(old.options, backend.options)
    return backend


def _copy_names(old: Any, new: Any) -> None:
    for name in ("global_ranks_in_group", "group_name"):
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))


def renew(group: Any, store: Any, checked: bool) -> None:
    """Put new backends in `group`. All members call this, with a store prefix that is new."""
    state = _replaced.setdefault(group, _Replaced(_FIRST_FREE_TYPE, []))
    state.checkers = []
    # The group keeps these in its backend, and DeviceMesh finds a group by its name.
    name, description = internals._world.pg_names[group], getattr(group, "group_desc", None)
    for kind, (old, devices) in sorted(_backends(group).items()):
        if state.next_type > _LAST_TYPE:
            raise EzpzError(f"torch allows {_LAST_TYPE - _FIRST_FREE_TYPE + 1} repairs of one group")
        backend = _new_backend(kind, dist.PrefixStore(kind, store), group, old)
        if checked:
            checker = _new_backend("gloo", dist.PrefixStore(f"{kind}/check", store), group, old)
            state.checkers.append(checker)
            backend = torch._C._distributed_c10d._ProcessGroupWrapper(backend, checker)
        for device in devices:
            group._register_backend(device, dist.ProcessGroup.BackendType(state.next_type), backend)
        state.next_type += 1
    for setter, value in (("_set_group_name", name), ("_set_group_desc", description)):
        if hasattr(group, setter):
            getattr(group, setter)(value)


def around_group_creation(wrapper: Callable[[Callable[[], Any], str, list[int]], Any]) -> None:
    """Call `wrapper(create, name, members)` in place of creating each group that includes this rank."""
    original = internals._new_process_group_helper

    @functools.wraps(original)
    def helper(size: int, rank: int | None, members: list[int], *more: Any, **options: Any) -> Any:
        create = functools.partial(original, size, rank, members, *more, **options)
        if not members or dist.get_rank() not in members:  # no members means a new default group
            return create()
        name = options["group_name"] if "group_name" in options else more[2]
        return wrapper(create, f"{name}@{min(members)}", members)

    internals._new_process_group_helper = helper  # type: ignore[assignment]
