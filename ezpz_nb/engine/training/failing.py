"""Keeps a fault in watching the training from ending the training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ezpz_nb.history.notices import explain, warn_once


def never_raises(method: Callable[..., None]) -> Callable[..., None]:
    """The user's objects are read here, and an error of a device comes up again in the user's own code."""

    @functools.wraps(method)
    def guarded(*arguments: Any, **options: Any) -> None:
        try:
            method(*arguments, **options)
        except Exception as error:
            warn_once(f"Training goes on, but its chart may lack values: {explain(error)}", method)

    return guarded
