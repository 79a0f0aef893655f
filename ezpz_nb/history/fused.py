"""`distributed_history=True`: the mean and spread over the ranks, from one collective."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from ezpz_nb.dist import all_reduce
from ezpz_nb.history.values import format_line, read_device_values

_SLOTS = 255  # the same size on every rank: an all_reduce of unequal sizes aborts the process
_COUNTERS = ("step", "iter", "epoch")


def line_with_spreads(metrics: dict[str, Any], places: int | None = None) -> str:
    """Return `loss=0.0512(±0.003)`. If the ranks passed different keys, return this rank's own line."""
    read_device_values([metrics])
    keys = sorted(key for key in metrics if key.rpartition("/")[2] not in _COUNTERS)[:_SLOTS]
    fingerprint = zlib.crc32(ascii(keys).encode()) % 2**16
    own = np.zeros(_SLOTS + 1)
    own[: len(keys) + 1] = [fingerprint, *(metrics[key] for key in keys)]
    with np.errstate(all="ignore"):
        total = all_reduce(np.concatenate([[1.0], own, own * own]))
        ranks, (sums, squares) = total[0], total[1:].reshape(2, -1)
        if ranks == 1 or sums[0] != ranks * fingerprint or squares[0] != ranks * fingerprint**2:
            return format_line(metrics, places=places)
        means = sums[1:] / ranks
        variances = squares[1:] / ranks - means**2
        spreads = np.sqrt(np.where(variances < 1e-14 * means**2, 0, variances))  # less is rounding
    return format_line(
        {**metrics, **dict(zip(keys, means.tolist()))}, dict(zip(keys, spreads.tolist())), places
    )
