"""The memory behind tensors. torch is looked up, never imported."""

from __future__ import annotations

import sys
from typing import Any

from ezpz_nb.compat.abilities import SHARE_STORAGE


def storage_of(value: Any) -> tuple[Any, Any] | None:
    """Return the bytes behind a storage and its dtype, or None if `value` is to be pickled as usual."""
    torch = sys.modules["torch"]
    if not SHARE_STORAGE.on:
        return None
    if isinstance(value, torch.storage.TypedStorage):
        return value._untyped_storage, value.dtype
    return (value, None) if isinstance(value, torch.UntypedStorage) else None


def storage_key(storage: Any) -> int:
    return storage._cdata if SHARE_STORAGE.on else storage.data_ptr() or id(storage)


def typed(storage: Any, dtype: Any) -> Any:
    # torch rebuilds tensors from typed storages, whatever it saved.
    torch = sys.modules["torch"]
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype or torch.uint8, _internal=True)
