"""Brings the shards of a model's tensors together on rank 0, one tensor at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ezpz_nb import frameworks
from ezpz_nb.backends import modules
from ezpz_nb.backends.tensor_files import whole_copy
from ezpz_nb.dist import placement, wire
from ezpz_nb.frameworks.fsdp1 import is_flattened
from ezpz_nb.frameworks.unwrapping import plain_copy
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.shards import assemble
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.views import regions


class WholeTensors:
    """`plain` is a copy of the model without its wrappers, and `state` is the `state_dict` of that.

    In both, a tensor on the meta device stands for each sharded one.
    """

    def __init__(self, model: nn.Module) -> None:
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of a sharded tensor
        self._sources: dict[int, Any] = {}  # by the id of a stand-in
        self.plain = plain_copy(model, self._stand_in)
        self.state: dict[str, Any] = self.plain.state_dict(keep_vars=True)
        self.needs_all_ranks = any(frameworks.shard_of(each).is_split for each in self._sources.values())

    def _stand_in(self, source: Any) -> torch.Tensor:
        if isinstance(source, torch.Tensor):
            if is_flattened(source):
                modules.refuse_inner_module()
            adapter = frameworks.tensor_of(source)
            if not (adapter and adapter.is_sharded):
                return source
        if id(source) not in self._stand_ins:
            shard = frameworks.shard_of(source)
            stand_in = torch.empty(shard.shape, dtype=shard.local.dtype, device="meta")
            self._stand_ins[id(source)] = stand_in
            self._sources[id(stand_in)] = source
        return self._stand_ins[id(source)]

    def is_sharded(self, name: str) -> bool:
        return id(self.state[name]) in self._sources

    def gather(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Collective if the model is split: return these tensors on rank 0's CPU. Tied ones stay tied."""
        tensors = {id(self.state[name]): self.state[name] for name in names}
        sources = {key: self._sources[key] for key in tensors if key in self._sources}
        own = [frameworks.shard_of(source).region() for source in sources.values()]
        by_rank = wire.gather_objects(own) if self.needs_all_ranks else [own]
        is_receiver = not self.needs_all_ranks or placement.current().rank == 0
        whole = {key: _gather(source, held) for (key, source), held in zip(sources.items(), zip(*by_rank))}
        if not is_receiver:
            return {}
        whole.update({key: each.detach().cpu() for key, each in tensors.items() if key not in sources})
        return {name: whole[id(self.state[name])] for name in names}

    def filled(self, gathered: dict[str, torch.Tensor]) -> nn.Module:
        """Return another plain copy, which has the gathered tensors in place of their stand-ins."""
        whole = {id(self.state[name]): each for name, each in gathered.items() if self.is_sharded(name)}
        return plain_copy(self.plain, lambda tensor: whole.get(id(tensor), tensor))


def _gather(source: Any, held: tuple[Any, ...]) -> Any:
    """`held` has each rank's region. Of several ranks with the same one, the first sends it."""
    if any(region["start"] is None for region in held):  # only torch knows how such a DTensor fits together
        whole = whole_copy(source)
        return whole if placement.current().rank == 0 else None
    shard = frameworks.shard_of(source)
    senders: dict[regions.Block, int] = {}
    for rank, region in enumerate(held):
        if math.prod(region["size"]):
            block = tuple((start, start + size) for start, size in zip(region["start"], region["size"]))
            senders.setdefault(block, rank)
    parts = _receive(shard.local, held, list(senders.values())) if len(held) > 1 else {0: shard.local}
    if len(held) > 1 and placement.current().rank > 0:
        return None
    assembly = assemble(shard.shape, dtype_name(shard.local), shard.flat, senders)
    if assembly.missing and assembly.tensor.numel():
        raise UsageError("The ranks do not hold all of the model between them: pass the same model on each.")
    for block, rank in senders.items():
        assembly.put(block, parts[rank].detach())
    return assembly.tensor


def _receive(local: torch.Tensor, held: tuple[Any, ...], senders: list[int]) -> dict[int, torch.Tensor]:
    """Collective: return the part of each sender on rank 0. Parts travel as bytes, so any dtype will do."""
    rank, device = dist.get_rank(), wire.wire_device()
    others = [sender for sender in senders if sender != 0]
    if not others:
        return {0: local}
    sending, receiving = [0] * len(held), [0] * len(held)
    message = torch.empty(0, dtype=torch.uint8, device=device)
    if rank in others:
        message = local.detach().to(device).contiguous().view(-1).view(torch.uint8)
        sending[0] = len(message)
    for sender in others if rank == 0 else ():
        receiving[sender] = math.prod(held[sender]["size"]) * local.element_size()
    received = torch.empty(sum(receiving), dtype=torch.uint8, device=device)
    dist.all_to_all_single(received, message, receiving, sending)
    if rank > 0:
        return {}
    pieces = received.split(receiving)
    return {0: local, **{each: pieces[each].view(local.dtype).view(held[each]["size"]) for each in others}}
