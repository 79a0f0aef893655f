"""The summaries that a rank gives of its variables. No tensor's values are among them."""

from __future__ import annotations

import ast
import hashlib
import json
import math
from collections.abc import Sequence
from typing import TypedDict


class VariableView(TypedDict):
    """One variable, as one rank has it."""

    type: str
    shape: Sequence[int] | None
    devices: Sequence[str]
    bytes: int | None
    text: str  # empty if it is too large to show
    about: str  # in place of that
    digests: dict[str, str]  # by part, of what should be equal on all ranks
    shards: Sequence[str]  # two digests: of which shards it holds, and of their values; empty if none
    unread: str  # why some of it is in no digest
    has_parts: bool  # whether it is worth asking in which of them it differs
    graph: str  # what its autograd graph holds, in words. That is included in `bytes`.


def names_a_part(pattern: str) -> bool:
    """Whether a word after %ezpz_whos is an attribute or an item of a variable, as `cfg.lr` is."""
    try:
        return isinstance(ast.parse(pattern, mode="eval").body, (ast.Attribute, ast.Subscript))
    except (SyntaxError, ValueError):
        return False


class Region(TypedDict):
    """Where a rank's part of a tensor lies in the whole."""

    start: Sequence[int] | None  # None if it has no place of its own, as a partial sum has not
    size: Sequence[int]
    flat: bool  # the whole is counted as one row


class Layout(TypedDict):
    """What a tensor is, and which part of it a rank has. Many of a model's tensors have the same."""

    role: str  # parameter, buffer, state (an optimizer's) or tensor
    stage: int | None  # of a pipeline
    shape: Sequence[int]
    dtype: str
    item_size: int
    placement: str  # empty for a plain tensor
    value: Region | None
    gradient: Region | None
    note: str


class Figures(TypedDict):
    """Each list has an item for each tensor, which is empty or None if its values were not read."""

    digests: list[str]
    norms: list[float | None]
    not_finite: list[int | None]


class Memory(TypedDict):
    """Bytes on the rank's own device."""

    parameters: int
    gradients: int
    optimizer: int
    rest: int
    offloaded: int  # of the first three, and on the host instead


class Details(TypedDict):
    """The bulk of an `ObjectView`, which is the same on all replicas.

    It is in columns, since the kernel reads that of every rank if the model is sharded.
    """

    names: list[str]  # of the tensors
    layouts: list[Layout]  # the distinct ones
    layout_indices: list[int]  # for each tensor
    values: Figures
    gradients: Figures
    modules: dict[str, str]  # classes, by path


class Brief(TypedDict):
    """The rest."""

    type: str
    memory: Memory
    is_state_sharded: bool  # that of its optimizers


class ObjectView(Brief, Details):
    """A model, optimizer, state dict or tensor, as one rank has it."""


def split(view: ObjectView) -> tuple[Brief, str, Details]:
    """In the middle is a digest of the details."""
    details: Details = {
        "names": view["names"],
        "layouts": view["layouts"],
        "layout_indices": view["layout_indices"],
        "values": view["values"],
        "gradients": view["gradients"],
        "modules": view["modules"],
    }
    brief: Brief = {
        "type": view["type"],
        "memory": view["memory"],
        "is_state_sharded": view["is_state_sharded"],
    }
    return brief, hashlib.sha256(json.dumps(details).encode()).hexdigest(), details


class ShardView(Region):
    """One sharded tensor in the variables of a pull."""

    variable: str
    name: str
    shape: Sequence[int]
    dtype: str
    placement: str
    ranks: str  # those that hold it between them


def joint_norm(norms: Sequence[float]) -> float:
    """The norm of a whole, from those of its parts. `hypot` alone lets an infinity hide a NaN."""
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
