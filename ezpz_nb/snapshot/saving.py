"""A rank's side of a save. It pickles and hashes first, so that the kernel can divide the writing."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.compat.abilities import RECOVER
from ezpz_nb.dist import randomness
from ezpz_nb.dist.devices import uses_accelerator
from ezpz_nb.frameworks import all_ranks
from ezpz_nb.history import resuming
from ezpz_nb.loops import resizing
from ezpz_nb.loops.points import Point
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import CutOffCell, PointOffer, SaveContents
from ezpz_nb.protocol.requests import BlobPlace
from ezpz_nb.recovery import gradients, records
from ezpz_nb.snapshot import blobs, paths, process
from ezpz_nb.snapshot.catalogue import Catalogue
from ezpz_nb.snapshot.folders import RANDOM
from ezpz_nb.snapshot.inventory import Inventory, Locals
from ezpz_nb.snapshot.sharing import Sharing
from ezpz_nb.snapshot.unsaved import holds_unsaved_tensors
from ezpz_nb.snapshot.variables import NamespacePickler
from ezpz_nb.snapshot.watching import Agreement, Watch
from ezpz_nb.snapshot.writing import Writing
from ezpz_nb.state.tensors import as_byte_tensor


def known_groups() -> dict[str, Any]:
    if RECOVER.on:
        return c10d.groups()
    return {"0@0": dist.group.WORLD} if dist.is_initialized() else {}


def _is_pinned(storage: Any) -> bool:
    return storage.device.type == "cpu" and uses_accelerator() and as_byte_tensor(storage).is_pinned()


@dataclass
class SavedPlace:
    """A cell that was cut off or is running, for `%ezpz_resume` to go on with after a restore."""

    cell: CutOffCell
    has_trained: bool
    point: Point | None = None
    scopes: Sequence[
        dict[str, Any]
    ] = ()  # the globals of its script, which come back as the cells' variables


@dataclass
class Context:
    """What a rank knows besides its variables."""

    watch: Watch | None = None
    frames: Locals = field(default_factory=dict)
    absent: Collection[int] = ()  # the ranks that cannot answer
    place: SavedPlace | None = None


class Save:
    def __init__(
        self,
        namespace: dict[str, Any],
        values: Mapping[str, Any],
        code: Collection[str],
        with_gradients: bool,
        progress: Callable[[int], object],
        context: Context | None = None,
    ) -> None:
        """`code` names the values that are equal on all ranks. `progress` gets sizes, and may raise."""
        self._progress = progress
        self._blobs: dict[str, tuple[Any, str]] = {}  # each with the hashes of its pieces
        context = context or Context()
        groups = known_groups()
        pickler = NamespacePickler(
            namespace, groups, lambda each: with_gradients and not gradients.is_stale(each)
        )
        place = context.place
        pickler.scopes += place.scopes if place else ()
        pickler.pickle_all({**values, RANDOM: randomness.get_state()})
        place_index = _pickle_place(place, pickler) if place else None
        if place and place.point and place_index:
            place_index.update(self._add_for_any_size(place.point, values))
        self._cut_off = place.cell if place else None
        pickled = pickler.pickled
        unsaved = {name: (reason, values.get(name)) for name, reason in pickler.failed.items()}
        unsaved.update(pickler.left_out)
        self.failed = {name: reason for name, (reason, _) in unsaved.items()}

        used = {number for variable in pickled.values() for number in variable.storages}
        storages = {key: entry for key, entry in pickler.storages.items() if entry[0] in used}
        found = Inventory(values, context.frames)
        catalogue = Catalogue(found, storages)
        watch = context.watch
        catalogue.add_plain(
            {**values, **_locals_by_name(context.frames)}, watch.plain_places() if watch else {}
        )
        trained = watch.trained if watch else {}
        catalogue.add_trained(
            values,
            {
                (*paths.of_variable(name), *path): each
                for name in trained
                for path, each in trained[name].items()
            },
        )
        hashes = {number: self._add(each) for number, each in storages.values()}

        self._sharing = sharing = Sharing(pickled, values, dict.fromkeys(code, all_ranks()))
        for rank in context.absent:
            sharing.add_absent(rank, watch.agreement_with(rank, values) if watch else Agreement())
        self._digests = catalogue.digests(hashes, sharing.is_replica)
        self._index: dict[str, Any] = {
            "variables": {
                name: {
                    "body": self._add(variable.body),
                    "buffers": [*map(self._add, variable.buffers)],
                    "attributes": variable.attributes,
                    "needs": sorted(variable.needs),
                    "has_tensors": bool(variable.storages),
                    **sharing.describe(name),
                }
                for name, variable in pickled.items()
            },
            "for_absent": sharing.for_absent,
            "storages": {number: [hashes[number], each.device.type] for number, each in storages.values()},
            "pinned": [number for number, each in storages.values() if _is_pinned(each)],
            "groups": {
                key: [dist.get_process_group_ranks(groups[key]), dist.get_backend(groups[key])]
                for variable in pickled.values()
                for key in variable.groups
            },
            **catalogue.index,
            "histories": self._add_histories(found),
            "changed_by_training": {name: list(places.items()) for name, places in trained.items()},
            "made_in": dict(watch.made_in) if watch else {},
            "parts": records.describe(pickler.references),
            "code": sorted(code),
            "cut_off": place_index,
            "failed": self.failed,
            "lost_tensors": [
                name
                for name, (_, value) in unsaved.items()
                if holds_unsaved_tensors(value, pickler.references, namespace)
            ],
            "process": process.get_settings(),
        }

    def _add_for_any_size(self, point: Point, values: Mapping[str, Any]) -> dict[str, str]:
        try:
            return {"for_any_size": self._add(memoryview(resizing.dump(point, values)))}
        except Exception as error:
            return {"not_for_any_size": str(error)}

    def _add_histories(self, found: Inventory) -> dict[str, Any]:
        described = {}
        for history in found.histories:
            with contextlib.suppress(Exception):  # a loaded run has nothing to go on with
                body = self._add(memoryview(resuming.dump_run(history.item)))
                described[history.name] = {"names": history.names, "body": body}
        return described

    def contents(
        self, step: int | None, position: int | None, offer: PointOffer | None = None
    ) -> SaveContents:
        if step is None:
            counts = [each["counts"] for each in self._index["optimizers"].values() if each["counts"]]
            step = max((each["updates"] for each in (*self._index["parts"], *counts)), default=0) or None
        variables = self._index["variables"]
        return {
            "blobs": {key: blobs.size_of(blob) for key, (blob, _) in self._blobs.items()},
            "equal_on": {name: each["equal_on"] for name, each in variables.items() if name != RANDOM},
            "failed": self.failed,
            "lost_tensors": self._index["lost_tensors"],
            "shards": format_ranks(self._sharing.shard_ranks),
            "replica_of": self._sharing.replica_of,
            "digests": self._digests,
            "step": step,
            "position": position,
            "versions": [torch.__version__, platform.python_version()],
            "cut_off": self._cut_off,
            "offer": offer,
            "work": 0,
            "free_memory": 0,
        }

    def place(self, places: Mapping[str, BlobPlace]) -> Writing:
        return Writing(self._index, self._blobs, places, self._progress)

    def _add(self, blob: Any) -> str:
        key, pieces = blobs.hash_of(blob, lambda _: self._progress(0))
        self._blobs.setdefault(key, (blob, pieces))
        return key


def _pickle_place(place: SavedPlace, pickler: NamespacePickler) -> dict[str, Any]:
    """Pickle the point's parts after the variables. Return what the index says of it."""
    parts = place.point.parts() if place.point else {}
    pickler.pickle_all(parts)
    failed = {label: pickler.failed.pop(label) for label in parts if label in pickler.failed}
    if place.point:
        reopened = {
            f"{each.name} in {each.function[0]}()" for each in place.point.open_files if each.function
        }
        labels = place.point.labels_of_variables()
        pickler.failed.update({label: why for label, why in failed.items() if label in labels - reopened})
        place.cell["problem"] = place.cell["problem"] or place.point.why_incomplete(pickler.pickled, failed)
    return {**place.cell, "has_trained": place.has_trained, "parts": list(parts), "failed": failed}


def _locals_by_name(frames: Locals) -> dict[str, Any]:
    return {f"{function}.{name}": value for function, own in frames.items() for name, value in own.items()}
