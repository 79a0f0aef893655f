"""Running a user's model once, to measure it, without changing it or talking to other ranks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ezpz_nb.dist import accelerator
from ezpz_nb.protocol.errors import UsageError


def unwrap(model: Any) -> Any:
    """Return the module inside any wrappers that leave it whole, such as DDP."""
    import torch

    from ezpz_nb import frameworks

    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    while (wrapper := frameworks.model_of(model)) and wrapper.inner_name and not wrapper.shards_parameters:
        model = wrapper.module()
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

    from ezpz_nb import frameworks

    if frameworks.is_sharded(model):
        raise UsageError("A sharded model runs only with all its ranks: measure it before you wrap it.")
    example = example_input(model, input_shape)
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
    accelerators = [device for device in devices if accelerator.is_accelerator(device.type)]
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
