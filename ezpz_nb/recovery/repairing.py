"""Carries out the kernel's decisions after a fault: it resets models, and copies state between ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.dist.collectives import gather_objects
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.lookup import untracked_models
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.requests import ResetModels, Resync
from ezpz_nb.recovery import gradients, parts, pending
from ezpz_nb.recovery.copying import Copier, NotCopied
from ezpz_nb.recovery.names import Names
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.survey import Surveyor
from ezpz_nb.state.checksums import digest_state

_WRAP_AGAIN = "Its parameters are intact: copy its state_dict() into a newly wrapped model."


def reset(surveyor: Surveyor, request: ResetModels) -> list[str]:
    """Make models forget their half-done iteration. Return what the user should know."""
    resetter = _Resetter(Names(surveyor.namespace))
    found = surveyor.parts(resetter.names)
    for key, part in sorted(found.items()):  # a reset may use collectives, so all ranks go in one order
        if type(part) is parts.Replica:
            part.adapter.after_fault()
            if key in request.keys:
                resetter.reset_replica(part)
            pending.watch(part.item, was_reset=key in request.keys)
    if request.all_others:
        resetter.reset_all_but_replicas()
    for key in found.keys() & request.stale:
        gradients.mark_stale(found[key].parameters())
    if request.stale:
        for model in registry.living(parts.Model):
            if model.adapter.takes_gradients_in_forward:
                gradients.drop_before_forward(model.item)
    return resetter.notes


class _Resetter:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.notes: list[str] = []

    def reset_replica(self, replica: parts.Replica) -> None:
        model, optimizer = replica.adapter, registry.optimizer_of(replica.item)
        has_updated = optimizer is not None and optimizer.updates > 0
        if not self._attempt(model.item, lambda: model.reset_replica(has_updated), model.first_method):
            model.retire()

    def reset_all_but_replicas(self) -> None:
        for scaler in registry.living(parts.Scaler):
            self._attempt(scaler.item, scaler.reset, "scale")
        tracked = [part.adapter for part in registry.models() if not isinstance(part, parts.Replica)]
        for model in [*tracked, *untracked_models(self.names.modules.values())]:
            if model.is_accumulating():
                self.notes.append(
                    f"{self.names.of(model.item)} has dropped the batches since its last update."
                )
            self._attempt(model.item, model.reset, model.first_method)

    def _attempt(self, item: Any, reset: Callable[[], bool], first_method: str) -> bool:
        """If the reset fails, the object refuses to begin another iteration, which would be wrong."""
        try:
            if reset():
                return True
            cause = ""
        except Exception as error:  # a private name may have the same spelling and another meaning
            cause = f" ({type(error).__name__}: {error})"
        remedy = _WRAP_AGAIN if first_method == "forward" else "Make it again."
        note = f"Recovery cannot make {self.names.of(item)} forget its half-done iteration{cause}. {remedy}"
        self.notes.append(note)
        setattr(item, first_method, functools.partial(refuse, note))
        return False


def refuse(text: str, *_: Any, **__: Any) -> NoReturn:
    raise EzpzError(text)


def resync(surveyor: Surveyor, request: Resync) -> None:
    """Every member of the request's group takes part in the broadcast, even one that is not to be changed."""
    group = c10d.groups().get(request.group)
    if group is None:
        return
    copier = Copier(request.source, group, request.secret.encode())
    with contextlib.suppress(NotCopied):  # the next survey finds that the ranks still differ, and says so
        if dist.get_rank() not in (request.source, *request.targets):
            # It keeps nothing, but must divide the tensors among the broadcasts as the source does.
            copier.receive(None, torch.device("meta"))
            return
        part = surveyor.parts(Names(surveyor.namespace))[request.key]
        parameters = part.parameters()
        part.copy(copier, parameters[0].device if parameters else own_device())
        if isinstance(part, parts.Optimizer):
            registry.note_update(part)


def resync_in_script(parameters: list[torch.Tensor], optimizer: Any, source: int, group: Any) -> bool:
    """Collective: if the replicas differ, copy that of the rank `source`. Return whether they did."""
    both = [parts.Weights(parameters), parts.Optimizer(optimizer)]
    digests = gather_objects(digest_state([part.state() for part in both]), group)
    if len(set(digests)) == 1:
        return False
    for part in both:
        part.copy(Copier(source, group), own_device())
    return True
