"""The changes that a half-done iteration has made. Snapshots store these classes and their fields by name."""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.dist import randomness
from ezpz_nb.state import code
from ezpz_nb.state.walking import is_a, is_atom


class Missing:
    """The value of a name that is not set."""


def is_same(one: Any, other: Any) -> bool:
    """A snapshot brings numbers and text back as equal objects, and not as the same ones."""
    if one is other:
        return True
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) is type(other) and is_atom(one) and (one == other or (one != one and other != other))


@dataclass
class Change:
    owner: Any
    before: Any
    after: Any

    def undo(self) -> None:
        self.put(self.before, self.after)

    def redo(self) -> None:
        self.put(self.after, self.before)

    def put(self, value: Any, replaced: Any) -> None:
        raise NotImplementedError


@dataclass
class EntryChange(Change):
    """Of a variable, an attribute or an item. A value that the user has set since is left as it is."""

    key: Any

    def put(self, value: Any, replaced: Any) -> None:
        owner = self.owner
        if type(owner) is types.CellType:
            if value is not Missing and is_same((*code.cell_contents(owner), Missing)[0], replaced):
                owner.cell_contents = value
            return
        entries = owner if is_a(owner, dict) else vars(owner)
        if is_same(entries.get(self.key, Missing), replaced):
            if value is Missing:
                del entries[self.key]
            else:
                entries[self.key] = value


@dataclass
class ItemsChange(Change):
    """Of the items of a list from `start` on, or of all items of a set or a deque."""

    start: int

    def put(self, value: Any, replaced: Any) -> None:
        owner = self.owner
        if len(owner) != self.start + len(replaced):
            return
        if is_a(owner, list):
            owner[self.start :] = value
        else:
            owner.clear()
            (owner.update if is_a(owner, set) else owner.extend)(value)


class ValuesChange(Change):
    """Of tensors, whose values lie end to end in one flat tensor."""

    def put(self, value: Any, replaced: Any) -> None:
        with torch.inference_mode():
            for tensor, part in zip(self.owner, value.split([each.numel() for each in self.owner])):
                tensor.copy_(part.view(tensor.shape))


class ArrayChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        self.owner[...] = value


class GeneratorChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        randomness.set_state_of(self.owner, value)


class ModesChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        for module, is_training in zip(self.owner, value):
            module.training = is_training


class StateChange(Change):
    def put(self, value: Any, replaced: Any) -> None:
        self.owner.load_state_dict(value)


class OrderChange(Change):
    """A replica has learnt the order of its gradients. Its first backward pass sums them in another."""

    def put(self, value: Any, replaced: Any) -> None:
        adapter = frameworks.model_of(self.owner)
        assert isinstance(adapter, frameworks.ReplicaAdapter)
        adapter.set_gradient_order(value)
