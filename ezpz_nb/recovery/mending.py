"""Carries out the kernel's decisions after a fault: resets and copies."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d, ddp, fsdp2
from ezpz_nb.compat.abilities import RESET_FSDP
from ezpz_nb.dist.collectives import gather_objects
from ezpz_nb.dist.devices import own_device
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.requests import ResetModels, Resync
from ezpz_nb.recovery import deepspeed_private, gradients, parts, pending
from ezpz_nb.recovery.names import Names
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.state import Copier, NotCopied, digest
from ezpz_nb.recovery.survey import Surveyor
from ezpz_nb.recovery.tensors import is_instance

_WRAP_AGAIN = "Its parameters are intact: copy its state_dict() into a newly wrapped model."


def reset(surveyor: Surveyor, request: ResetModels) -> list[str]:
    """Make models forget their half-done iteration. Return what the user should know."""
    names = Names(surveyor.namespace)
    found, notes = surveyor.parts(names), []

    def attempt(item: Any, forget: Callable[[], bool], entry: str = "forward") -> None:
        try:
            if forget():
                return
            cause = ""
        except Exception as error:  # a private name may have kept its spelling and changed its meaning
            cause = f" ({type(error).__name__}: {error})"
        remedy = _WRAP_AGAIN if entry == "forward" else "Make it again."
        notes.append(f"Recovery cannot make {names.of(item)} forget its half-done iteration{cause}. {remedy}")
        if isinstance(item, torch.nn.parallel.DistributedDataParallel):
            ddp.retire(item)
        setattr(item, entry, functools.partial(_refuse, notes[-1]))

    for key, model in sorted(found.items()):  # a reset communicates, so all go in one order
        if type(model) is parts.Replicated:
            ddp.agree_on_syncing(model.item)
            if key in request.keys:
                trainer = registry.trainer_of(model.item)
                attempt(
                    model.item, functools.partial(ddp.reset, model.item, bool(trainer and trainer.updates))
                )
            pending.watch(model.item, was_reset=key in request.keys)
    if request.all_others:
        for engine in registry.living(parts.Engine):
            if deepspeed_private.is_accumulating(engine.item):
                notes.append(f"{names.of(engine.item)} has dropped the batches since its last update.")
        for part in registry.living(parts.Part):
            if not isinstance(part, parts.Replicated):
                attempt(part.item, part.forget_iteration, part.entry)
        sharded = [
            each
            for each in names.modules.values()
            if is_instance(each, "torch.distributed.fsdp", "FSDPModule")
        ]
        for root in fsdp2.roots() if RESET_FSDP.on else sharded:
            attempt(root, functools.partial(fsdp2.forget_iteration, root))
    for key in found.keys() & request.stale:
        gradients.mark_stale(found[key].parameters())
    for wrapper in registry.living(parts.FullySharded) if request.stale else ():
        gradients.drop_before_forward(wrapper.item)
    return notes


def _refuse(text: str, *_: Any, **__: Any) -> NoReturn:
    raise EzpzError(text)


def resync(surveyor: Surveyor, request: Resync) -> None:
    """Every member of the request's group takes part, whether it holds these parts or not."""
    group = c10d.groups().get(request.group)
    if group is None:
        return
    copier, rank = Copier(request.source, group, request.secret.encode()), dist.get_rank()
    with contextlib.suppress(NotCopied):  # the survey that follows finds it still different, and names it
        if rank != request.source and rank not in request.targets:
            copier.receive(None, torch.device("cpu"))
            return
        part = surveyor.parts(Names(surveyor.namespace))[request.key]
        part.copy(copier, next((each.device for each in part.parameters()), own_device()))
        if isinstance(part, parts.Optimizer):
            registry.note_update(part)


def mend_replicas(parameters: list[torch.Tensor], optimizer: Any, source: int, group: Any) -> bool:
    """Collective, for scripts: if the replicas differ, copy those of `source`. Return whether they did."""
    both = [parts.Weights(parameters), parts.Optimizer(optimizer)]
    digests = gather_objects(digest([part.state() for part in both]), group)
    if differ := len(set(digests)) > 1:
        for part in both:
            part.copy(Copier(source, group), own_device())
    return differ
