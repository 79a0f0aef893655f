"""Repeats the last calls of a sharded model, on a rank whose loop has one batch fewer than the others'."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Call = tuple[Callable[..., Any], Any, Any]  # a function, its arguments and its keywords
_recordings: dict[int, list[Call]] = {}  # by the id of the model


class Recording:
    """The calls of a model from now until `stop`."""

    def __init__(self, model: Any) -> None:
        self._key = id(model)
        self._calls = _recordings[self._key] = []
        self._hook = model.register_forward_pre_hook(record_forward, with_kwargs=True, prepend=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def stop(self) -> None:
        self._hook.remove()
        if _recordings.get(self._key) is self._calls:
            del _recordings[self._key]

    def repeat(self) -> None:
        with without_gradients():
            for function, args, kwargs in self._calls:
                function(*args, **kwargs)


def record_forward(model: Any, args: Any, kwargs: Any) -> None:
    if id(model) in _recordings:
        _recordings[id(model)].append((model, args, dict(kwargs)))


@contextmanager
def as_one_call(model: Any, call: Call) -> Iterator[None]:
    """Record a call of another method, and not the forward passes that it makes."""
    calls = _recordings.get(id(model), [])
    length = len(calls)
    yield
    calls[length:] = [call]


@contextmanager
def without_gradients() -> Iterator[None]:
    """This leaves inference mode, since what FSDP allocates in it cannot be used for training afterwards."""
    with torch.inference_mode(False), torch.no_grad():
        yield
