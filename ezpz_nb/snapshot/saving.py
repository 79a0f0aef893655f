"""A rank's side of a save. It pickles and hashes first, so that the kernel can divide the writing."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.compat.abilities import RECOVER
from ezpz_nb.dist import placement, randomness
from ezpz_nb.dist.devices import uses_accelerator
from ezpz_nb.frameworks import all_ranks
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import SaveContents
from ezpz_nb.recovery import gradients, records
from ezpz_nb.snapshot import blobs, catalogue, folders, process
from ezpz_nb.snapshot.replicas import Replicas
from ezpz_nb.snapshot.unsaved import holds_unsaved_tensors
from ezpz_nb.snapshot.variables import NamespacePickler
from ezpz_nb.state.folders import flush
from ezpz_nb.state.tensors import as_byte_tensor
from ezpz_nb.system.files import create_private

RANDOM = "random generators"  # no variable can have this name


def known_groups() -> dict[str, Any]:
    if RECOVER.on:
        return c10d.groups()
    return {"0@0": dist.group.WORLD} if dist.is_initialized() else {}


def _is_pinned(storage: Any) -> bool:
    return storage.device.type == "cpu" and uses_accelerator() and as_byte_tensor(storage).is_pinned()


class Save:
    def __init__(
        self,
        namespace: dict[str, Any],
        values: Mapping[str, Any],
        code: Collection[str],
        with_gradients: bool,
        progress: Callable[[int], object],
    ) -> None:
        """`code` names the values that are equal on all ranks. `progress` gets sizes, and may raise."""
        self._progress = progress
        groups = known_groups()
        pickler = NamespacePickler(
            namespace, groups, lambda each: with_gradients and not gradients.is_stale(each)
        )
        pickler.pickle_all({**values, RANDOM: randomness.get_state()})
        self.failed, pickled = pickler.failed, pickler.pickled
        objects = [each for variable in pickled.values() for each in variable.objects]
        replicas = Replicas()
        shards = {name: replicas.add(variable.objects) for name, variable in pickled.items()}
        self._shards = frozenset[int]().union(*shards.values())

        def equal_on(name: str) -> str:
            with contextlib.suppress(Exception):  # an object whose constructor never ran is equal to none
                return format_ranks(all_ranks() if name in code else replicas.equal_on(values.get(name)))
            return ""

        self._blobs: dict[str, Any] = {}
        used = {number for variable in pickled.values() for number in variable.storages}
        storages = {key: entry for key, entry in pickler.storages.items() if entry[0] in used}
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
            "pinned": [number for number, each in storages.values() if _is_pinned(each)],
            "groups": {
                key: [dist.get_process_group_ranks(groups[key]), dist.get_backend(groups[key])]
                for variable in pickled.values()
                for key in variable.groups
            },
            "tensors": catalogue.list_tensors(
                {name: value for name, value in values.items() if name in pickled}, storages, objects
            ),
            "parts": records.describe(pickler.references),
            "code": sorted(code),
            "failed": pickler.failed,
            "lost_tensors": [
                name
                for name in pickler.failed
                if holds_unsaved_tensors(values.get(name), pickler.references, namespace)
            ],
            "process": process.get_settings(),
        }

    def contents(self, step: int | None, position: int | None) -> SaveContents:
        if step is None:
            step = max((part["updates"] for part in self._index["parts"]), default=0) or None
        variables = self._index["variables"]
        return {
            "blobs": {key: blobs.size_of(blob) for key, blob in self._blobs.items()},
            "equal_on": {name: each["equal_on"] for name, each in variables.items() if name != RANDOM},
            "failed": self.failed,
            "lost_tensors": self._index["lost_tensors"],
            "shards": format_ranks(self._shards),
            "step": step,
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
        own = sorted(
            (offset, key, holders) for key, (writer, offset, holders) in places.items() if writer == rank
        )
        data_file, index_file = folder / folders.data_file(rank), folder / folders.index_file(rank)
        try:
            with create_private(data_file) as file:
                for offset, key, holders in own:
                    blob = self._blobs[key]
                    written_hash = blobs.hash_of(blob, lambda chunk: self._progress(file.write(chunk)))
                    if written_hash != key and holders > 1:  # the other ranks expect the earlier bytes
                        raise EzpzError(
                            "a tensor changed while it was written: end what changes it, and save again."
                        )
                    index[key] = [rank, offset, blobs.size_of(blob), written_hash]
            with create_private(index_file) as file:
                file.write(json.dumps({**self._index, "places": index}).encode())
            flush(data_file)
            flush(index_file)
        except OSError as error:
            raise EzpzError(
                f"cannot write to {folder.parent}: {error.strerror}. Give another path."
            ) from None
        return {file.name: file.stat().st_size for file in (data_file, index_file)}

    def _add(self, blob: Any) -> str:
        key = blobs.hash_of(blob, lambda _: self._progress(0))
        self._blobs.setdefault(key, blob)
        return key
