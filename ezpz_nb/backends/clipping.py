"""Gradient clipping that is right for plain, sharded and tensor-parallel parameters, in any mixture."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist.collectives import wire_device
from ezpz_nb.state.tensors import local


@torch.no_grad()
def clip_by_value(parameters: Iterable[torch.nn.Parameter], limit: float) -> None:
    for gradient in _gradients(parameters):
        _values(gradient).clamp_(-limit, limit)


@torch.no_grad()
def clip_by_norm(parameters: Iterable[torch.nn.Parameter], limit: float, stages: Any = None) -> torch.Tensor:
    """Scale the gradients to a joint 2-norm of at most `limit`, and return the norm that they had.

    `stages` is the pipeline group, whose ranks hold the rest of the model.
    """
    by_groups: dict[tuple[Any, ...], list[torch.Tensor]] = {}
    for gradient in _gradients(parameters):
        by_groups.setdefault(_split_over(gradient), []).append(_values(gradient))
    square: Any = torch.zeros(())
    for groups, pieces in by_groups.items():
        norms = [torch.linalg.vector_norm(_widened(piece)).to(pieces[0].device) for piece in pieces]
        square = square + _summed(torch.stack(norms).square().sum(), groups)
    norm = _summed(square, () if stages is None else (stages,)).sqrt()
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    for pieces in by_groups.values():
        for piece in pieces:
            piece.mul_(factor.to(piece.device))
    return norm


def _gradients(parameters: Iterable[Any]) -> list[Any]:
    found = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
        elif is_dtensor(gradient) and gradient.placements != parameter.placements:
            parameter.grad = gradient.redistribute(placements=parameter.placements)
        found.append(parameter.grad)
    return found


def _values(gradient: Any) -> torch.Tensor:
    return gradient.values() if gradient.is_sparse else local(gradient)


def _widened(piece: torch.Tensor) -> torch.Tensor:
    return piece.float() if piece.element_size() < 4 else piece


def _split_over(gradient: Any) -> tuple[Any, ...]:
    """The groups whose ranks hold the other parts of this gradient."""
    if not is_dtensor(gradient):
        return ()
    placements = enumerate(gradient.placements)
    return tuple(gradient.device_mesh.get_group(axis) for axis, how in placements if not how.is_replicate())


def _summed(value: torch.Tensor, groups: tuple[Any, ...]) -> torch.Tensor:
    for group in groups:
        value = value.to(wire_device(group), copy=True)
        dist.all_reduce(value, group=group)
    return value
