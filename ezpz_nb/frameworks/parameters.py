"""A model's modules and parameters as the user knows them, and not as a framework has wrapped them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ezpz_nb.frameworks.base import FlatParameter, Slot
from ezpz_nb.frameworks.lookup import model_of, optimizer_of
from ezpz_nb.state.walking import is_a


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that its `state_dict` leaves out."""
    return vars(module).get("_non_persistent_buffers_set", set())


def is_constructed(module: nn.Module) -> bool:
    return "training" in vars(module) or is_a(module, ScriptModule)


def named_modules(module: nn.Module, path: str = "", with_repeats: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield each module with its path. A wrapper comes first, and has the path of the module that it wraps.

    With `with_repeats`, a module that its parent has under several names comes under each.
    """
    yield path, module
    model = model_of(module)
    children = module._modules.items() if with_repeats else nn.Module.named_children(module)
    for name, child in children:
        if child is not None:
            is_wrapped = model is not None and name == model.inner_name
            yield from named_modules(child, path if is_wrapped else join(path, name), with_repeats)


class Parameters:
    """Knows the parameters of some models whose own tensors do not show how they are sharded."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._flat: dict[int, dict[str, FlatParameter]] = {}  # by the id of a module, and the name in it
        self._joined: set[int] = set()
        self._by_trained: dict[int, list[FlatParameter]] = {}
        # These are by id, and each entry holds its object, so that no other object gets that id.
        self._behind: dict[int, tuple[Any, Any]] = {}
        self._seen: dict[int, nn.Module] = {}
        for value in values:
            self.add(value)

    def add(self, value: Any) -> None:
        """Any value that is no module is passed over."""
        if not is_a(value, nn.Module) or id(value) in self._seen or "training" not in vars(value):
            return
        self._seen[id(value)] = value
        if (model := model_of(value)) and model.is_built():
            for parameter in model.flat_parameters():
                self._add_flat(parameter)
            for gathered, shard in model.gathered_parameters():
                self._behind[id(gathered)] = (gathered, shard)
        for child in nn.Module.children(value):
            self.add(child)

    def _add_flat(self, parameter: FlatParameter) -> None:
        self._by_trained.setdefault(id(parameter.trained), []).append(parameter)
        shown = [getattr(module, name, None) for module, name in parameter.places]
        if parameter.trained is not parameter.joined:
            shown.append(parameter.trained)
        for tensor in shown:
            if tensor is not None:
                self._behind[id(tensor)] = (tensor, parameter)
        for module, name in parameter.places:
            self._flat.setdefault(id(module), {})[name] = parameter
        if parameter.joined is not None:
            self._joined.add(id(parameter.joined))

    def behind(self, tensor: Any) -> Any:
        """Return the FlatParameter or the sharded tensor for which a tensor stands, or else the tensor."""
        return self._behind[id(tensor)][1] if id(tensor) in self._behind else tensor

    def slots(self, optimizer: Any) -> list[Slot]:
        """Say where an optimizer has the state of each of the user's parameters. See `OptimizerAdapter`."""
        adapter = optimizer_of(optimizer)
        if adapter and (slots := adapter.slots()) is not None:
            return slots
        found = []
        for number, group in enumerate(optimizer.param_groups):
            for trained in group["params"]:
                if slices := self._by_trained.get(id(trained)):
                    found += [Slot(each, number, trained, each) for each in slices]
                else:
                    found.append(Slot(trained, number, trained))
        return found

    def of_module(self, module: nn.Module) -> dict[str, Any]:
        """Return a module's own parameters by name, without those of its children."""
        own: dict[str, Any] = dict(self._flat.get(id(module), {}))
        for name, parameter in nn.Module.named_parameters(module, recurse=False, remove_duplicate=False):
            if id(parameter) not in self._joined:
                own.setdefault(name, self.behind(parameter))
        return own

    def unflatten(self, module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any] | None:
        """Return a module's attributes with the user's parameters in place of flat ones, if it has any."""
        flat = self._flat.get(id(module), {})
        registered = attributes.get("_parameters", {})
        if not flat and self._joined.isdisjoint(map(id, [*attributes.values(), *registered.values()])):
            return None
        parameters = dict(flat)
        for name, parameter in registered.items():
            if id(parameter) not in self._joined:
                parameters.setdefault(name, parameter)
        others = {
            name: each
            for name, each in attributes.items()
            if name not in flat and id(each) not in self._joined
        }
        return {**others, "_parameters": parameters}
