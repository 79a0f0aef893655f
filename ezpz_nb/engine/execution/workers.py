"""Lets worker processes that are spawned, not forked, use classes and functions defined in cells."""

from __future__ import annotations

import pickle
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def _by_value(pickler: Any, item: Any) -> Any:
    # A spawned process has an empty __main__, so a reference into it would lead nowhere.
    if isinstance(item, (type, FunctionType)) and item.__module__ == "__main__" and get_spawning_popen():
        return pickle.loads, (cloudpickle.dumps(item),)
    return NotImplemented


def send_cell_code_to_workers() -> None:
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign,assignment]
