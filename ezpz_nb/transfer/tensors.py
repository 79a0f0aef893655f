"""How a push or a pull packs torch's objects: on the CPU, whole, and out of their frameworks' wrappers.

Importing this module imports torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import pickling
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.frameworks import FlatParameter, unwrapping
from ezpz_nb.state import rebuilding, tensors, torch_objects
from ezpz_nb.state.walking import is_a
from ezpz_nb.transfer.memory import View, is_small_view


class TensorRules:
    def __init__(self, variables: Iterable[Any], make_whole: Callable[[str, Any], Any]) -> None:
        """`variables` are all the sender's. `make_whole` gives what is to stand for a sharded tensor."""
        self.name = ""  # of the variable that is being packed
        self._variables, self._make_whole = list(variables), make_whole

    @cached_property
    def _parameters(self) -> frameworks.Parameters:
        return frameworks.Parameters(self._variables)

    def as_the_user_knows_it(self, value: Any) -> Any:
        """A slice of a flat parameter, or a dict of some, is sent as the parameter that it stands for."""
        if type(value) is dict and any(map(self._is_flat_slice, value.values())):
            return {key: self.as_the_user_knows_it(each) for key, each in value.items()}
        return self._parameters.behind(value) if self._is_flat_slice(value) else value

    def _is_flat_slice(self, value: Any) -> bool:
        return is_a(value, torch.Tensor) and is_a(self._parameters.behind(value), FlatParameter)

    def reduce_object(self, value: Any) -> Any:
        if is_a(value, FlatParameter):
            return torch.nn.Parameter, (self._make_whole(self.name, value), value.trained.requires_grad)
        if is_a(value, torch.nn.Module):
            return unwrapping.reduce_module(value, self._parameters)
        return frameworks.reduce_for_transfer(value)

    def reduce_tensor(self, tensor: Any) -> Any:
        if torch_objects.is_lazy(tensor):
            return torch_objects.reduce_lazy(
                tensor, torch.device("meta" if tensor.device.type == "meta" else "cpu")
            )
        shard = self._parameters.behind(tensor)
        if shard is not tensor and is_a(shard, torch.Tensor):
            return rebuilding.same, (shard,)  # the gathered copy may be rounded, or out of date
        if tensors.is_awaited(tensor):
            return torch_objects.reduce_to_values(tensor, tensor.wait().detach(), {}, {})
        if frameworks.is_in_managed_memory(tensor):  # its attributes would not be true of a copy
            return torch_objects.reduce_to_values(tensor, View(tensor), {}, {})
        adapter = frameworks.tensor_of(tensor)
        hooks = unwrapping.users_hooks(torch_objects.hooks_of(tensor))
        if adapter:  # its attributes are the framework's, and stay behind
            values = self._make_whole(self.name, tensor) if adapter.is_sharded else View(tensor)
            return torch_objects.reduce_to_values(tensor, values, {}, hooks)
        if tensor.device.type not in ("cpu", "meta"):
            is_subclass = torch_objects.is_parameter_subclass(tensor)
            detached = torch_objects.plain_values(tensor) if is_subclass else tensor.detach()
            values = View(detached) if tensors.is_plain(detached) else detached.cpu()
        elif type(tensor) is torch.Tensor and tensors.is_plain(tensor) and is_small_view(tensor):
            values = View(tensor)
        else:
            return torch_objects.reduce_with_hooks(tensor, hooks)
        return torch_objects.reduce_to_values(tensor, values, pickling.attributes_of(tensor), hooks)


def identity_of_shard(source: Any) -> Any:
    """Return a key that is equal for two tensors if they are the same part of the same whole."""
    shard = frameworks.shard_of(source)
    if shard.flat:  # empty slices of one flat shard cannot be told apart by their memory
        return id(source)
    local = shard.local
    memory = (storage_key(local.untyped_storage()), local.storage_offset(), local.stride())
    return (*memory, shard.shape, local.dtype, shard.placement)
