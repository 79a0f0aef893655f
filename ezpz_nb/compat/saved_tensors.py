"""Finds the tensors that an autograd graph keeps alive, without unpacking or recomputing any."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ezpz_nb.compat.abilities import READ_GRAPHS
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.compat.storage import storage_key

MOST_NODES = 100_000  # about half a second's work
_DEPTH = 3  # of the containers and objects in which a hook has packed a tensor
_MOST_ITEMS = 1_000  # of one such container
_RAW_SAVED = re.compile(r"_raw(_saved_\w+)")


def graph_storages(tensor: torch.Tensor, seen: set[Any] | None = None) -> dict[int, torch.UntypedStorage]:
    """Return the storages that the tensor's graph keeps alive, by `storage_key`, except those of parameters.

    Nodes in `seen` are passed over, and the others are added to it. The search ends when it has `MOST_NODES`,
    so one set for many tensors bounds the time for all of them. No backward pass may be running.
    """
    storages = (each.untyped_storage() for each in graph_tensors(tensor, seen))
    return {storage_key(storage): storage for storage in storages}


def graph_tensors(tensor: torch.Tensor, seen: set[Any] | None = None) -> list[torch.Tensor]:
    """Like `graph_storages`, but return the plain tensors, of which several may share a storage."""
    if not READ_GRAPHS.on:
        return []
    found: list[torch.Tensor] = []
    of_parameters: set[int] = set()
    for node in _nodes(tensor.grad_fn, set() if seen is None else seen):
        for held in _tensors_of_node(node):
            parts = plain_parts(held)
            if isinstance(held, torch.nn.Parameter) or isinstance(held._base, torch.nn.Parameter):
                of_parameters.update(storage_key(part.untyped_storage()) for part in parts)
            else:
                found += parts
    return [each for each in found if storage_key(each.untyped_storage()) not in of_parameters]


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """Return the tensors whose storages hold this one's values, such as a DTensor's local tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, torch.Tensor) for part in plain_parts(each)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()] if READ_GRAPHS.on else []
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return [] if is_wrapper or tensor.is_meta or tensor.layout != torch.strided else [tensor]


def shows_packed() -> bool:
    """Whether this torch shows what saved-tensor hooks have packed, such as the inputs of a checkpoint."""
    return hasattr(torch._C._autograd.SavedTensor, "data")


def _nodes(root: Any, seen: set[Any]) -> Iterator[Any]:
    waiting = [root]
    while waiting and len(seen) < MOST_NODES:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[tuple[str, str]]:
    """For each saved tensor of a class of nodes: the attribute that wraps it, and the one that unpacks it."""
    matches = filter(None, map(_RAW_SAVED.fullmatch, dir(kind)))
    is_custom = issubclass(kind, torch.autograd.function.FunctionCtx)
    return [(match[0], "saved_tensors" if is_custom else match[1]) for match in matches]


def _tensors_of_node(node: Any) -> Iterator[torch.Tensor]:
    kind: Any = type(node)
    if kind.__name__ == "AccumulateGrad":
        yield node.variable
    elif isinstance(node, torch.autograd.function.FunctionCtx):  # it may have been given attributes
        yield from _tensors_in(list(vars(node).values()), _DEPTH, in_objects=False)
    for raw, unpacking in _saved_names(kind):
        try:
            saved = getattr(node, raw) if shows_packed() else _unless_packed(node, unpacking)
        except RuntimeError:  # a backward pass has freed it
            continue
        yield from _tensors_in(saved, _DEPTH + 2, in_objects=True)


def _tensors_in(value: Any, depth: int, in_objects: bool) -> Iterator[torch.Tensor]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield value
        return
    inner: list[Any] = []
    if kind is torch._C._autograd.SavedTensor:
        inner = [value.data, *_checkpoint_inputs(value.unpack_hook)]
    elif kind in (list, tuple, dict):
        inner = list(value.values() if kind is dict else value)[:_MOST_ITEMS]
    elif in_objects and kind.__dictoffset__ and not issubclass(kind, (type, torch.nn.Module)):
        with contextlib.suppress(AttributeError):
            inner = list(object.__getattribute__(value, "__dict__").values())
    for each in inner if depth else ():
        yield from _tensors_in(each, depth - 1, in_objects)


def _checkpoint_inputs(unpack_hook: Any) -> list[Any]:
    """A checkpoint that is not reentrant keeps its inputs in a frame, which only its hook refers to."""
    if unpack_hook is None or getattr(unpack_hook, "__module__", "") != "torch.utils.checkpoint":
        return []
    inputs: list[Any] = []
    for cell in getattr(unpack_hook, "__closure__", None) or ():
        if is_kind(cell.cell_contents, "torch.utils.checkpoint", "_CheckpointFrame"):
            frame = vars(cell.cell_contents)
            inputs += frame.get("saved_args") or []
            if (saver := frame.get("input_saver")) is not None and saver.grad_fn is not None:
                inputs += _tensors_of_node(saver.grad_fn)
    return inputs


class _Packed(BaseException):
    pass


def _unless_packed(node: Any, name: str) -> Any:
    """An older torch shows a saved tensor only by unpacking it, so a hook is stopped as it begins."""

    def stop(*_: Any) -> None:
        raise _Packed

    tracer = sys.gettrace()
    try:
        sys.settrace(stop)
        return getattr(node, name)
    except _Packed:
        return None
    finally:
        sys.settrace(tracer)
