"""The state of this rank's random generators."""

from __future__ import annotations

import random
from typing import Any

from ezpz_nb.dist import devices


def get_state() -> dict[str, Any]:
    """Return the state of Python's, NumPy's and torch's generators, and that of this rank's accelerator."""
    import numpy
    import torch

    # Plain lists, so that a pickle from one version of NumPy opens on another.
    from_numpy = _arrays_to_lists(numpy.random.get_state(legacy=False))
    state = {"python": random.getstate(), "numpy": from_numpy, "cpu": torch.get_rng_state()}
    device = devices.own_device()
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(*_device_arguments(device))
    return state


def set_state(state: dict[str, Any]) -> None:
    """Restore what `get_state` returned. An accelerator of another type than the saved one is left alone."""
    import numpy
    import torch

    random.setstate(state["python"])
    kind = state["numpy"]["bit_generator"]
    if kind != numpy.random.get_state(legacy=False)["bit_generator"]:
        numpy.random.set_bit_generator(getattr(numpy.random, kind)())  # type: ignore[attr-defined]
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    device = devices.own_device()
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type].cpu(), *_device_arguments(device))


def _device_arguments(device: Any) -> tuple[Any, ...]:
    # There is only one mps device, and torch 2.1 takes no argument for it.
    return () if device.type == "mps" else (device,)


def _arrays_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays_to_lists(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
