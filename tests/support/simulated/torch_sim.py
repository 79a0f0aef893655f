"""The module `torch.sim`. It has only what torch itself asks of a device's module, and the tests' controls."""

import contextlib
import functools
import os
import sys
from types import SimpleNamespace

import _torch_sim as native
import torch
import torch.distributed as dist

# What the tests control and read.
waits = native.waits  # how often the calling thread has waited for a device
set_memory_limit = native.set_memory_limit
fail = native.fail  # from now on every operator raises, as after a device-side assert


def touched():
    """The devices on which CUDA would have opened a context in this process."""
    return [index for index in range(device_count()) if native.is_touched(index)]


def is_available():
    return True


def is_initialized():
    return bool(touched())


def _is_in_bad_fork():
    return False


def device_count():
    return native.DEVICE_COUNT


def current_device():
    return torch.accelerator.current_device_index()


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


@contextlib.contextmanager
def device(chosen):
    previous = current_device()
    set_device(chosen)
    try:
        yield
    finally:
        native.go_back_to_device(previous)


def get_device_properties(device=None):
    return SimpleNamespace(name="Simulated accelerator", total_memory=native.memory_limit())


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("sim", _index(device)), priority=priority)

    @property
    def priority(self):
        return -(self.stream_id % 2)


Event = functools.partial(torch.Event, "sim")


def current_stream(device=None):
    found = torch.accelerator.current_stream(_index(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


@contextlib.contextmanager
def stream(chosen):
    """As with CUDA, leaving the block makes the earlier device current again, which opens its context."""
    previous, replaced = current_stream(), current_stream(chosen.device)
    torch.accelerator.set_stream(chosen)
    try:
        yield
    finally:
        torch.accelerator.set_stream(replaced)
        torch.accelerator.set_stream(previous)


class SIMGraph:
    """It has the methods of a CUDA graph, and captures and replays nothing."""

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


def manual_seed_all(seed):
    for index in range(device_count()):
        native.default_generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return native.default_generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    native.default_generator(_index(device)).set_state(state)


_backends = []  # torch holds only the C++ part of each


class Backend(native.Backend):
    """It has NCCL's name and interface, so that recovery aborts and rebuilds it as it does NCCL.

    With SIM_UNKNOWN_BACKEND set it gives its own name, as another vendor's backend would.
    """

    options = None  # in place of the base class's property

    def __init__(self, store, rank, size, options):
        super().__init__(dist.ProcessGroupGloo(store, rank, size, options._timeout))
        self.options = options
        _backends.append(self)

    def name(self):
        return super().name() if os.environ.get("SIM_UNKNOWN_BACKEND") else "nccl"

    def get_error(self):
        return SimpleNamespace(name="TIMEOUT" if self.has_timed_out() else "SUCCESS")


def _new_backend(store, rank, size, timeout):
    return Backend(store, rank, size, SimpleNamespace(_timeout=timeout))


def register():
    """`import torch` calls this, through the entry point `torch.backends`."""
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend("simccl", _new_backend, devices=["sim"])
