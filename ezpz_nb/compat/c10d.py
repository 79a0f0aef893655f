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
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from ezpz_nb.compat.abilities import ADOPT_GROUP, REBUILD, RECOVER, SHARE_DEVICE, torch_name, torch_version
from ezpz_nb.protocol.errors import EzpzError

# A group registers each backend under a one-byte type, and no type can be used twice.
_FIRST_FREE_TYPE = 7
_LAST_TYPE = 255
_UNUSED_TAG = 0x0E2B2
_ABORT_SECONDS = 30
_NCCL = ("nccl", "nccl2")
_ACCELERATED = (*_NCCL, "xccl")
_COPIED_OPTIONS = ("is_high_priority_stream", "config", "lazy_init", "global_ranks_in_group", "group_name")
# If either is set, gloo identifies a device's connections by rank alone, so two backends cannot share it.
_FORBID_SHARED_DEVICE = ("TORCH_GLOO_LAZY_INIT", "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER")
# A shared device crashes if a backend times out while it connects, and the peer then connects after all.
_MIN_TIMEOUT_TO_SHARE = timedelta(minutes=1)


@dataclass
class _Replaced:
    """What is known of a group whose backends have been replaced."""

    next_type: int
    # The gloo backends through which ranks compare their collectives, when that is switched on.
    checkers: list[Any]


# These groups are never freed: that would wait for the threads of their old backends, which may be stuck.
_replaced: dict[Any, _Replaced] = {}
_COLLECTIVES = ("allreduce", "allgather", "barrier", "broadcast", "gather", "reduce")
_MODULES_OF_COLLECTIVES = (internals.__name__, "torch.distributed.c10d_logger")
added_by_closing: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # operations, by group


def groups() -> dict[str, Any]:
    """Return this rank's groups, oldest first, by a name that all their members and no other ranks use."""
    world = internals._world
    found = {}
    for group, name in list(world.pg_names.items()):
        if members := world.pg_group_ranks.get(group):
            found[_unique_name(name, members)] = group
    return found


def name_of(group: Any) -> str:
    """Return the group's name in `groups`, or "" if it has none there."""
    return next((name for name, each in groups().items() if each is group), "")


def _unique_name(name: str, members: Iterable[int]) -> str:
    return f"{name}@{min(members)}"


def group_count() -> int:
    return internals._world.group_count


def set_group_count(count: int) -> None:
    internals._world.group_count = count


def default_store() -> Any:
    ADOPT_GROUP.require()
    return internals._get_default_store()


def _backends(group: Any) -> dict[str, tuple[Any, list[torch.device]]]:
    """Return each of the group's backends with the devices that it serves, by the backend's name."""
    found: dict[str, tuple[Any, list[torch.device]]] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        found.setdefault(backend.name().lower(), (backend, []))[1].append(device)
    return found


def why_uncounted(group: Any, at_least: int = 0) -> str:
    """Say why recovery cannot count this group's operations, or return "" if it can."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if operations_begun(group) >= at_least:
            return ""
    return f"{torch_name()} does not count the operations of a {dist.get_backend(group)} group"


def why_unclosable(group: Any) -> str:
    """Say why a rank that waits in this group cannot be freed, or return "" if it can."""
    for kind, (backend, _) in _backends(group).items():
        # From torch 2.6 every backend has an abort(), but only NCCL's is known to do something.
        if kind == "gloo" or (kind in _NCCL and hasattr(backend, "abort")):
            continue
        hint = " (2.6 can)" if kind in _NCCL else ""
        return f"{torch_name()} cannot abort {kind} collectives{hint}"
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
    """Create the group's communicators now. All members must call this.

    Otherwise the first collective would create them, and wait for its peers where it cannot be aborted.
    """
    for kind, (backend, devices) in sorted(_backends(group).items()):
        if kind in _ACCELERATED and group.size() > 1:
            backend.allreduce([torch.zeros(1, device=devices[0].type)]).wait()


def connects_pairs(group: Any, tensor: torch.Tensor) -> bool:
    """Whether sending `tensor` needs a communicator for the two ranks, which their first message creates."""
    return (
        not tensor.is_cpu
        and not {"gloo", "nccl2"}.issuperset(_backends(group))
        and group not in internals._world.pg_coalesce_state
        and getattr(group, "bound_device_id", None) is None
    )


def _checkers(group: Any) -> list[Any]:
    return _replaced[group].checkers if group in _replaced else []


def operations_begun(group: Any) -> int:
    counted = _checkers(group) or [backend for backend, _ in _backends(group).values()]
    return sum(backend._get_sequence_number_for_group() for backend in counted)


def close(chosen: list[Any]) -> None:
    """Make every pending and later operation of these groups raise. Check `why_unclosable` first."""
    accelerated = []
    for group in chosen:
        for kind, (backend, _) in _backends(group).items():
            if kind == "gloo":
                _close_gloo(backend, None if _checkers(group) else group)
            else:
                accelerated.append(backend)
        for checker in _checkers(group):
            _close_gloo(checker, group)
    if accelerated:
        _abort_together(accelerated)


def _close_gloo(backend: Any, counting_group: Any) -> None:
    # gloo ignores abort(), but closes all of a group's connections when a receive times out.
    # Each network interface has its own connections, and the tag selects the interface.
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    for peer, offset in itertools.product(range(backend.size()), range(len(interfaces))):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                with _counted_as_closing(backend, counting_group):
                    receiving = backend.recv([torch.empty(1)], peer, _UNUSED_TAG + offset)
                receiving.wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _counted_as_closing(backend: Any, group: Any) -> Iterator[None]:
    """Later versions of torch count a receive among the group's operations."""
    before = backend._get_sequence_number_for_group()
    try:
        yield
    finally:
        if group is not None and backend._get_sequence_number_for_group() > before:
            added_by_closing[group] = added_by_closing.get(group, 0) + 1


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
        and backend.options._timeout >= _MIN_TIMEOUT_TO_SHARE
        and all(os.environ.get(name, "0") == "0" for name in _FORBID_SHARED_DEVICE)
    )


@contextlib.contextmanager
def on_default_device() -> Iterator[None]:
    """Make the groups that the block creates share the default group's gloo device.

    This is for groups of one rank. A device of their own would poll a hundred times a second.
    """
    is_supported = dist.get_backend() == "gloo" and SHARE_DEVICE.on and RECOVER.on and REBUILD.on
    default = _backends(dist.group.WORLD)["gloo"][0] if is_supported else None
    if default is None or not _can_share_device(default):
        yield
        return
    gloo: Any = dist.ProcessGroupGloo
    devices = default.options._devices

    class Sharing(gloo):
        def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            options = gloo._Options()
            options._devices = devices
            options._timeout = timeout
            super().__init__(store, rank, size, options)

    internals.ProcessGroupGloo = Sharing  # type: ignore[misc]
    try:
        yield
    finally:
        internals.ProcessGroupGloo = gloo  # type: ignore[misc]
        devices.clear()  # `Sharing` outlives the groups, and must not hold gloo's threads open


def _new_gloo(store: Any, group: Any, old: Any) -> Any:
    # A group never frees an old backend. Passing on its options reuses its device, so that each repair does
    # not open more descriptors and another thread.
    options = old.options if _can_share_device(old) else old.options._timeout
    backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), options)
    _copy_options(old.options, backend.options)
    if torch_version() < (2, 2):  # without this, the backend would not count its operations
        backend._set_sequence_number_for_group()
    return backend


def _new_accelerated(store: Any, group: Any, old: Any) -> Any:
    # The old options are not reused: they may say to split the communicator from an aborted one.
    options = type(old.options)()
    options._timeout = old.options._timeout
    _copy_options(old.options, options)
    device = [group.bound_device_id] if old.name() == "nccl2" and torch_version() >= (2, 15) else []
    return type(old)(store, group.rank(), group.size(), options, *device)


def _copy_options(old: Any, new: Any) -> None:
    for name in _COPIED_OPTIONS:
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
    old_checkers = iter(state.checkers)
    state.checkers = []
    # The name and description are stored in the backend. DeviceMesh finds a group by its name.
    name = internals._world.pg_names[group]
    description = getattr(group, "group_desc", None)
    for kind, (old, devices) in sorted(_backends(group).items()):
        if kind not in ("gloo", *_ACCELERATED):
            raise EzpzError(f"ezpz_nb cannot rebuild a {kind} group")
        new_backend = _new_gloo if kind == "gloo" else _new_accelerated
        backend = new_backend(dist.PrefixStore(kind, store), group, old)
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
    # Whether NCCL makes it by splitting the default group. Every rank takes part in that, member or not.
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
        new = NewGroup(_unique_name(given["group_name"], members), members, splits)
        return wrapper(functools.partial(pass_on, original, *arguments, **options), new)

    internals._new_process_group_helper = helper  # type: ignore[assignment]


def split_with_new_group() -> None:
    """Make `split_group`, which DeviceMesh uses on a GPU, divide the default group with `new_group`.

    torch's own does not pass through `around_group_creation`, and fails once the group has been repaired.
    """
    original = getattr(internals, "split_group", None)
    if original is None:
        return
    signature = inspect.signature(original)
    can_keep_order = "sort_ranks" in inspect.signature(dist.new_group).parameters
    order = {"sort_ranks": False} if can_keep_order else {}
    # Earlier releases give None to a rank that is in none of the parts.
    no_group = dist.GroupMember.NON_GROUP_MEMBER if "NonGroup" in str(signature.return_annotation) else None

    @functools.wraps(original)
    def split_group(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        parent, parts = given.pop("parent_pg", None), given.pop("split_ranks", None)
        if parent not in (None, dist.group.WORLD) or not parts:
            return pass_on(original, *arguments, **options)
        own = no_group
        for members in parts:
            group = pass_on(dist.new_group, members, **given, **order)
            if dist.get_rank() in members:
                own = group
        return own

    for module in (internals, dist, sys.modules.get("torch.distributed.device_mesh")):
        if getattr(module, "split_group", None) is original:
            module.split_group = split_group  # type: ignore[union-attr]


def after_collectives(hook: Callable[[FrameType], None]) -> None:
    """Once a function such as `dist.all_reduce` has begun its work, call `hook` with its caller's frame."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def collective(*arguments: Any, **options: Any) -> Any:
            work = pass_on(original, *arguments, **options)
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") in _MODULES_OF_COLLECTIVES:
                caller = caller.f_back
            hook(caller)
            return work

        return collective

    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name)))


def pass_on(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call torch from a hook. In a traceback, this frame shows that the hook did not cause the error."""
    return function(*arguments, **options)
