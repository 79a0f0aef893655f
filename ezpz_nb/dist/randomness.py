"""The state of this rank's random generators."""

from __future__ import annotations

import ctypes
import io
import pickle
import random
from typing import Any

from ezpz_nb.dist import devices

_MT19937_BYTES = 625 * 4  # its 624 words, and its position among them
_latest_of_numpy: tuple[bytes, dict[str, Any]] = (b"", {})


def get_state(portable: bool = True, with_device: bool = True) -> dict[str, Any]:
    """Return the state of Python's, NumPy's and torch's generators, and that of this rank's accelerator.

    A pickle of a `portable` state opens on any version of NumPy. The other kind is quicker to get.
    """
    import torch

    from_numpy = _numpy_state()
    if portable:
        from_numpy = _arrays_to_lists(from_numpy)
    state = {"python": random.getstate(), "numpy": from_numpy, "cpu": torch.get_rng_state()}
    if with_device and (device := devices.own_device()).type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(*_device_arguments(device))
    return state


def _numpy_state() -> dict[str, Any]:
    """NumPy is slow to copy its state, so the latest copy is reused while the generator's memory is equal."""
    global _latest_of_numpy
    import numpy

    generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not numpy.random.MT19937:
        return numpy.random.get_state(legacy=False)
    memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    earlier, state = _latest_of_numpy
    if memory != earlier or state["has_gauss"]:  # a spare normal number is kept outside that memory
        state = numpy.random.get_state(legacy=False)
        _latest_of_numpy = memory, state
    return state


def set_state(state: dict[str, Any], with_device: bool = True) -> None:
    """Restore what `get_state` returned. An accelerator of another type than the saved one is left alone."""
    import numpy
    import torch

    random.setstate(state["python"])
    kind = state["numpy"]["bit_generator"]
    if kind != numpy.random.get_state(legacy=False)["bit_generator"]:
        numpy.random.set_bit_generator(getattr(numpy.random, kind)())  # type: ignore[attr-defined]
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    if with_device and (device := devices.own_device()).type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type].cpu(), *_device_arguments(device))


def is_generator(value: Any) -> bool:
    """Whether it is a random generator of Python, NumPy or torch that has a state of its own."""
    import numpy
    import torch

    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def to_bytes(states: Any) -> bytes:
    """Pickle random states so that equal ones give equal bytes, which torch's own pickles do not."""
    file = io.BytesIO()
    pickler = _StatePickler(file)
    pickler.fast = True  # with a memo, the bytes would depend on which objects are the same
    pickler.dump(states)
    return file.getvalue()


class _StatePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _device_arguments(device: Any) -> tuple[Any, ...]:
    # There is only one mps device, and torch 2.1 takes no argument for it.
    return () if device.type == "mps" else (device,)


def _arrays_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays_to_lists(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
