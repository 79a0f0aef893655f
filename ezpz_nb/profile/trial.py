"""Running a user's model once, to measure it, without changing it or talking to other ranks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ezpz_nb.compat.kinds import is_dtensor, is_fsdp
from ezpz_nb.dist.devices import ACCELERATORS
from ezpz_nb.protocol.errors import UsageError


def unwrap(model: Any) -> Any:
    """The module inside DDP, DeepSpeed's engine or torch.compile."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    wrappers = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "OptimizedModule")
    while any(kind.__name__ in wrappers for kind in type(model).__mro__):
        is_compiled = "OptimizedModule" in type(model).__name__
        model = next(model.children()) if is_compiled else model.module
    return model


def _is_shape(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(size, int) and size > 0 for size in value)


def example_input(model: Any, input_shape: Sequence[int]) -> Any:
    """Zeros of the type that the model's first layer takes."""
    import torch

    if not _is_shape(input_shape):
        raise UsageError(
            f"input_shape must be a batch's shape, such as (32, 3, 224, 224), not {input_shape!r}."
        )
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            dtype = None
            if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
                dtype = torch.long
            elif weight.is_floating_point():
                dtype = weight.dtype
            return torch.zeros(tuple(input_shape), dtype=dtype, device=weight.device)
    return torch.zeros(tuple(input_shape))


@contextlib.contextmanager
def harmless_run(model: Any, input_shape: Sequence[int]) -> Iterator[Any]:
    """Yields an input. Afterwards the buffers, such as batch norm's, and the random state are as before."""
    import torch

    if any(map(is_fsdp, model.modules())) or any(map(is_dtensor, model.parameters())):
        raise UsageError("A sharded model runs only with all its ranks: measure it before you wrap it.")
    example = example_input(model, input_shape)
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
    accelerators = [device for device in devices if device.type in ACCELERATORS]
    try:
        with torch.random.fork_rng(
            accelerators, device_type=accelerators[0].type if accelerators else "cuda"
        ):
            yield example
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        raise UsageError(
            f"The model does not run on one input of shape {tuple(input_shape)}: {error}"
        ) from error
    finally:
        for buffer, before in saved:
            buffer.data.copy_(before)
