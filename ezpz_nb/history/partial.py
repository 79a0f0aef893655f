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

_PART = struct.Struct("<qd")  # the rank's index among the ranks that have parts, and its part
_PATIENCE_SECONDS = 5.0
_NUMPY_REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}
_timed_out: set[str] = set()  # metrics whose other parts did not come last time, and are not waited for
# Each metric's latest step and the number of its pass, by cell. Only the running cell has an entry.
_latest: dict[int, dict[str, tuple[float, int]]] = {}


class PartialValue:
    """This rank's part of a logged value. `share` posts it, and `whole` combines all ranks' parts."""

    def __init__(self, name: str, tensor: Any) -> None:
        mesh = tensor.device_mesh
        self._name = name
        self._reductions = [_reduction(name, each) for each in tensor.placements if not each.is_replicate()]
        # Along a replicated dimension the other ranks have the same parts, so they are left out.
        index = tuple(
            coordinate if placement.is_replicate() else slice(None)
            for placement, coordinate in zip(tensor.placements, mesh.get_coordinate())
        )
        submesh = mesh.mesh[index]
        ranks = submesh.flatten().tolist()
        self._shape = tuple(submesh.shape)
        self._ranks_hash = zlib.crc32(repr(ranks).encode())
        own_part = tensor.detach().to_local().sum().item()  # sum(), because a shard may be empty
        self._own = _PART.pack(ranks.index(mesh.get_rank()), own_part)
        self._store = world.default_store()
        self._key = ""
        self._value: float | None = None
        # The packer's thread reads the value, and so does any thread that prints the line from `update`.
        self._reading = threading.Lock()
        self._deadline = time.monotonic() + _PATIENCE_SECONDS

    def share(self, cell: int, run: str, step: int) -> None:
        """Post this rank's part. Parts belong together if they have the same cell, run, pass and step."""
        if cell not in _latest:
            _latest.clear()
        metric = f"{cell}/{self._ranks_hash}/{run!a}/{self._name!a}"
        previous_step, pass_number = _latest.setdefault(cell, {}).get(metric, (-math.inf, 0))
        if step <= previous_step:
            pass_number += 1
        _latest[cell][metric] = step, pass_number
        self._key = f"ezpz_nb/parts/{rendezvous.attempt()}/{metric}/{pass_number}/{step}"
        with contextlib.suppress(RuntimeError):  # the store's host has died, which is reported elsewhere
            self._store.append(self._key, self._own)

    def whole(self) -> float | None:
        """Return None if the other parts do not come."""
        with self._reading, contextlib.suppress(RuntimeError):
            while self._value is None and not self._read():
                if self._name in _timed_out or time.monotonic() > self._deadline:
                    _timed_out.add(self._name)
                    warn_once(
                        f"{self._name!r} is a partial DTensor, and is left out where not every rank logs its "
                        "part. Log it on all ranks, or call its full_tensor() on all ranks and log that."
                    )
                    break
                time.sleep(0.002)
        return self._value

    def _read(self) -> bool:
        """Combine the parts if all have been posted, and return whether they have."""
        import numpy as np  # here, so that a script that logs does not wait for the import

        size = math.prod(self._shape)
        parts = dict(_PART.iter_unpack(self._store.get(self._key)))
        if len(parts) < size:
            return False
        values = np.array([parts[index] for index in range(size)]).reshape(self._shape)
        for reduce in reversed(self._reductions):
            values = reduce(values, axis=-1)
        self._value = float(values)
        _timed_out.discard(self._name)
        is_last_reader = self._store.add(f"{self._key}/read", 1) == size
        if is_last_reader:
            for key in (self._key, f"{self._key}/read"):
                self._store.delete_key(key)
        return True


def _reduction(name: str, placement: Any) -> Any:
    """Return the NumPy function that combines the parts along a mesh dimension with this placement."""
    import numpy as np

    if not placement.is_partial():  # a sharded scalar: one rank has the value, and the others post 0
        return np.sum
    if norm_type := getattr(placement, "norm_type", None):
        order = 2 if norm_type == "fro" else float(norm_type)
        return lambda values, axis: np.linalg.norm(values, order, axis)
    if placement.reduce_op not in _NUMPY_REDUCTIONS or hasattr(placement, "mask_buffer"):
        raise UsageError(f"Cannot log {name!r}, a DTensor that is {placement}: log its full_tensor().")
    return getattr(np, _NUMPY_REDUCTIONS[placement.reduce_op])
