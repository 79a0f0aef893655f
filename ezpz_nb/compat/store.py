"""An atomic compare-and-set in torch's key-value store, which is safe on every release."""

from __future__ import annotations

import time
from typing import Any

from ezpz_nb.compat.abilities import torch_version

# Older releases build the result of Store.compare_set without the GIL, which can crash the process.
_IS_SAFE = torch_version() >= (2, 5)
_LOCK_SECONDS = 30.0


def compare_set(store: Any, key: str, expected: str, desired: str) -> str:
    """Set `key` if it holds `expected`, and return what it holds now. A missing key holds ""."""
    if _IS_SAFE:
        return store.compare_set(key, expected, desired).decode()
    lock = f"{key}/lock"
    deadline = time.monotonic() + _LOCK_SECONDS
    while store.add(lock, 1) != 1:
        if time.monotonic() > deadline:
            raise TimeoutError("A rank died or froze while it held a lock in the process group's store.")
        time.sleep(0.001)
    try:
        if (value := peek(store, key)) != expected:
            return value
        store.set(key, desired)
        return desired
    finally:
        store.set(lock, "0")


def peek(store: Any, key: str) -> str:
    """Return the value of `key`, or "" if it is missing. `store.get` would wait for it."""
    if _IS_SAFE:
        # This takes one round trip and changes nothing. For a missing key, it returns the expected "?".
        return store.compare_set(key, "?", "?").decode().replace("?", "")
    store.append(key, "")
    return store.get(key).decode()
