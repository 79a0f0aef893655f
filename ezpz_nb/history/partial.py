"""A logged DTensor of which each rank has only a part, such as a sum over shards or a gradient's norm.

The parts meet in the job's store. A collective would do harm if not every rank logged the value: it would
be paired with whichever collective the other ranks enter next.
"""

from __future__ import annotations

import contextlib
import math
import struct
import threading
import time
import zlib
from typing import Any

from ezpz_nb.dist import rendezvous, world
from ezpz_nb.history.notices import warn_once
from ezpz_nb.protocol.errors import UsageError

_PART = struct.Struct("<qd")  # the rank's place among those that have parts, and its part
_PATIENCE_SECONDS = 5.0
_REDUCTIONS = {
    "sum": "sum",
    "avg": "mean",
    "max": "max",
    "min": "min",
    "product": "prod",
}  # torch's, and NumPy's
_unanswered: set[str] = set()  # the metrics for whose other parts this rank has waited in vain
_latest: dict[int, dict[str, tuple[float, int]]] = {}  # the running cell's: each metric's step and pass


class PartialValue:
    def __init__(self, name: str, tensor: Any) -> None:
        mesh, placements, coordinate = (
            tensor.device_mesh,
            tensor.placements,
            tensor.device_mesh.get_coordinate(),
        )
        self._name = name
        self._reductions = [_reduction(name, each) for each in placements if not each.is_replicate()]
        # Ranks at other places along a replicated dimension have the same parts again.
        ranks = mesh.mesh[
            tuple(at if each.is_replicate() else slice(None) for each, at in zip(placements, coordinate))
        ]
        self._shape, members = tuple(ranks.shape), ranks.flatten().tolist()
        self._team = zlib.crc32(repr(members).encode())
        own = tensor.detach().to_local().sum().item()  # a shard may be empty
        self._own = _PART.pack(members.index(mesh.get_rank()), own)
        self._store, self._key = world.default_store(), ""
        self._value: float | None = None
        self._reading = threading.Lock()  # the line that `update` returns may ask while the packer does
        self._deadline = time.monotonic() + _PATIENCE_SECONDS

    def share(self, cell: int, run: str, step: int) -> None:
        """Parts belong together if they have the cell, the run, the step and the pass in common."""
        if cell not in _latest:
            _latest.clear()
        metric = f"{cell}/{self._team}/{run!a}/{self._name!a}"
        earlier, passes = _latest.setdefault(cell, {}).get(metric, (-math.inf, 0))
        passes += step <= earlier
        _latest[cell][metric] = step, passes
        self._key = f"ezpz_nb/parts/{rendezvous.attempt()}/{metric}/{passes}/{step}"
        with contextlib.suppress(RuntimeError):  # the store's host has died, which others report
            self._store.append(self._key, self._own)

    def whole(self) -> float | None:
        """Return None if the other parts do not come."""
        with self._reading, contextlib.suppress(RuntimeError):
            while self._value is None and not self._read():
                if self._name in _unanswered or time.monotonic() > self._deadline:
                    _unanswered.add(self._name)
                    warn_once(
                        f"{self._name!r} is a partial DTensor, and is left out where not every rank logs its "
                        "part. Log it on all ranks, or call its full_tensor() on all ranks and log that."
                    )
                    break
                time.sleep(0.002)
        return self._value

    def _read(self) -> bool:
        import numpy as np  # not at the top, which every script that logs would wait for

        size = math.prod(self._shape)
        parts = dict(_PART.iter_unpack(self._store.get(self._key)))
        if len(parts) < size:
            return False
        values = np.array([parts[place] for place in range(size)]).reshape(self._shape)
        for reduce in reversed(self._reductions):
            values = reduce(values, axis=-1)
        self._value = float(values)
        _unanswered.discard(self._name)
        if self._store.add(f"{self._key}/read", 1) == size:
            for key in (self._key, f"{self._key}/read"):
                self._store.delete_key(key)
        return True


def _reduction(name: str, placement: Any) -> Any:
    import numpy as np

    if not placement.is_partial():  # of a tensor with one value, one rank has it and the others have nothing
        return np.sum
    if power := getattr(placement, "norm_type", None):
        return lambda values, axis: np.linalg.norm(values, 2 if power == "fro" else float(power), axis)
    if placement.reduce_op not in _REDUCTIONS or hasattr(placement, "mask_buffer"):
        raise UsageError(f"Cannot log {name!r}, a DTensor that is {placement}: log its full_tensor().")
    return getattr(np, _REDUCTIONS[placement.reduce_op])
