"""`distributed_history=True`: the mean and spread over the ranks, from one collective."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from ezpz_nb.dist import all_reduce
from ezpz_nb.history.values import format_line, read_device_values

_MAX_METRICS = 255  # every rank pads to this length, because an all_reduce of unequal sizes aborts
_COUNTERS = ("step", "iter", "epoch")


def line_with_spreads(metrics: dict[str, Any], places: int | None = None) -> str:
    """Return `loss=0.0512(±0.003)`. If the ranks passed different keys, return this rank's own line."""
    read_device_values([metrics])
    keys = sorted(key for key in metrics if key.rpartition("/")[2] not in _COUNTERS)[:_MAX_METRICS]
    # A hash of the keys goes before the values. Its sum and its sum of squares show whether all ranks agree.
    keys_hash = zlib.crc32(ascii(keys).encode()) % 2**16
    own = np.zeros(_MAX_METRICS + 1)
    own[: len(keys) + 1] = [keys_hash, *(metrics[key] for key in keys)]
    with np.errstate(all="ignore"):
        total = all_reduce(np.concatenate([[1.0], own, own * own]))
        world_size = total[0]
        sums, squares = total[1:].reshape(2, -1)
        keys_agree = sums[0] == world_size * keys_hash and squares[0] == world_size * keys_hash**2
        if world_size == 1 or not keys_agree:
            return format_line(metrics, places=places)
        means = sums[1:] / world_size
        variances = squares[1:] / world_size - means**2
        is_rounding_error = variances < 1e-14 * means**2
        spreads = np.sqrt(np.where(is_rounding_error, 0, variances))
    averaged = {**metrics, **dict(zip(keys, means.tolist()))}
    return format_line(averaged, dict(zip(keys, spreads.tolist())), places)
