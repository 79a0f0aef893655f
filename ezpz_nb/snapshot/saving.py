"""A rank's side of a save. It pickles and hashes first, so that the kernel can share out the writing."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.compat.abilities import RECOVER
from ezpz_nb.dist import placement, randomness
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import Contents
from ezpz_nb.recovery import gradients, records
from ezpz_nb.recovery.parts import team_of
from ezpz_nb.snapshot import blobs, catalogue, folders, process
from ezpz_nb.snapshot.replicas import Replicas
from ezpz_nb.snapshot.unsaved import holds_unsaved_tensors
from ezpz_nb.snapshot.variables import Packer
from ezpz_nb.system.files import create_private

RANDOM = "random generators"  # no variable can have this name


def known_groups() -> dict[str, Any]:
    if RECOVER.on:
        return c10d.groups()
    return {"0@0": dist.group.WORLD} if dist.is_initialized() else {}


class Save:
    def __init__(
        self,
        namespace: dict[str, Any],
        values: Mapping[str, Any],
        code: Collection[str],
        with_gradients: bool,
        progress: Callable[[int], object],
    ) -> None:
        """`code` names the values that are the same on all ranks. `progress` takes bytes, and may raise."""
        self._progress, groups = progress, known_groups()
        packer = Packer(namespace, groups, lambda tensor: with_gradients and not gradients.is_stale(tensor))
        packer.pack({**values, RANDOM: randomness.get_state()})
        self.failed, pickled = packer.failed, packer.pickled
        objects = [each for variable in pickled.values() for each in variable.objects]
        replicas = Replicas()
        shards = {name: replicas.add(variable.objects) for name, variable in pickled.items()}
        self._shards = frozenset[int]().union(*shards.values())

        def equal_on(name: str) -> str:
            with contextlib.suppress(Exception):  # an object whose constructor never ran is equal to none
                return format_ranks(team_of() if name in code else replicas.team(values.get(name)))
            return ""

        self._blobs: dict[str, Any] = {}
        used = {number for variable in pickled.values() for number in variable.storages}
        storages = {key: entry for key, entry in packer.storages.items() if entry[0] in used}
        self._index: dict[str, Any] = {
            "variables": {
                name: {
                    "body": self._add(variable.body),
                    "buffers": [*map(self._add, variable.buffers)],
                    "attributes": variable.attributes,
                    "needs": sorted(variable.needs),
                    "equal_on": equal_on(name),
                    "has_tensors": bool(variable.storages),
                    "has_shards": bool(shards[name]),
                }
                for name, variable in pickled.items()
            },
            "storages": {number: [self._add(each), each.device.type] for number, each in storages.values()},
            "groups": {
                key: [dist.get_process_group_ranks(groups[key]), dist.get_backend(groups[key])]
                for variable in pickled.values()
                for key in variable.groups
            },
            "tensors": catalogue.list_tensors(
                {n: v for n, v in values.items() if n in pickled}, storages, objects
            ),
            "parts": records.describe(packer.references),
            "code": sorted(code),
            "failed": packer.failed,
            "lost_tensors": [
                name
                for name in packer.failed
                if holds_unsaved_tensors(values.get(name), packer.references, namespace)
            ],
            "process": process.get_settings(),
        }

    def contents(self, step: int | None, position: int | None) -> Contents:
        updates = max((part["updates"] for part in self._index["parts"]), default=0)
        variables = self._index["variables"]
        return {
            "blobs": {key: blobs.size_of(blob) for key, blob in self._blobs.items()},
            "equal_on": {name: each["equal_on"] for name, each in variables.items() if name != RANDOM},
            "failed": self.failed,
            "lost_tensors": self._index["lost_tensors"],
            "shards": format_ranks(self._shards),
            "step": (updates or None) if step is None else step,
            "position": position,
            "versions": [torch.__version__, platform.python_version()],
        }

    def write(self, folder: Path, places: Mapping[str, list[int]]) -> dict[str, int]:
        """`places` has each blob's writer, offset and number of holders. Return the sizes of the files."""
        rank = placement.current().rank
        if not folder.is_dir():
            raise EzpzError(
                f"{folder.parent} is not on a file system that this host shares: give a path that is."
            )
        index = {
            key: [writer, offset, blobs.size_of(self._blobs[key]), key]
            for key, (writer, offset, _) in places.items()
        }
        own = sorted((key for key in places if places[key][0] == rank), key=lambda key: places[key][1])
        names = (folders.data_file(rank), folders.index_file(rank))
        try:
            with create_private(folder / names[0]) as file:
                for key in own:
                    index[key][3] = blobs.hash_of(
                        self._blobs[key], lambda data: self._progress(file.write(data))
                    )
                    if index[key][3] != key and places[key][2] > 1:
                        raise EzpzError(
                            "a tensor changed while it was written: end what changes it, and save again."
                        )
                _flush(file)
            with create_private(folder / names[1]) as file:
                file.write(json.dumps({**self._index, "places": index}).encode())
                _flush(file)
        except OSError as error:
            raise EzpzError(
                f"cannot write to {folder.parent}: {error.strerror}. Give another path."
            ) from None
        return {name: (folder / name).stat().st_size for name in names}

    def _add(self, blob: Any) -> str:
        key = blobs.hash_of(blob, lambda _: self._progress(0))
        self._blobs.setdefault(key, blob)
        return key


def _flush(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())
