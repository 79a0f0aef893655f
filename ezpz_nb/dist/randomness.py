"""The state of this rank's random generators."""

from __future__ import annotations

import random
from typing import Any

from ezpz_nb.dist import devices


def get_state() -> dict[str, Any]:
    """The state of Python's, NumPy's and torch's generators. This rank's accelerator's is under its type."""
    import numpy
    import torch

    # Plain lists, so that a pickle from one version of NumPy opens on another.
    from_numpy = _plain(numpy.random.get_state(legacy=False))
    state = {"python": random.getstate(), "numpy": from_numpy, "cpu": torch.get_rng_state()}
    device = devices.own_device()
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(*_which(device))
    return state


def set_state(state: dict[str, Any]) -> None:
    """Go on from `get_state()`, perhaps on another device. One of another type keeps its own state."""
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
        getattr(torch, device.type).set_rng_state(state[device.type].cpu(), *_which(device))


def _which(device: Any) -> tuple[Any, ...]:
    return () if device.type == "mps" else (device,)  # there is one, and torch 2.1 takes no argument for it


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
