"""A rank's side of a restore. Variables are loaded aside, and set only when all ranks have theirs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.dist import placement, randomness, world
from ezpz_nb.dist.devices import own_device, uses_accelerator
from ezpz_nb.frameworks import ranks_of
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import LeftOut, Restored
from ezpz_nb.recovery import records
from ezpz_nb.snapshot import blobs, folders, process, variables
from ezpz_nb.snapshot.saving import RANDOM, known_groups
from ezpz_nb.snapshot.variables import WHOLE
from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.walking import attributes_of, is_a

GroupSpec = tuple[str, list[int], str]  # its key when it was saved, its members, and its backend


class _Source:
    """The variables that one rank saved."""

    def __init__(self, snapshot: folders.Snapshot, rank: int, progress: Callable[[int], object]) -> None:
        self.cluster, self._lacks_shards = snapshot.cluster, snapshot.lacks_shards
        self.index = folders.read_json(snapshot.folder / folders.index_file(rank))
        self.objects: dict[str, dict[int, Any]] = {}
        self.failed: dict[str, str] = {}
        self._reader = blobs.Reader(snapshot.folder, progress)
        self._storages: dict[int, Any] = {}

    def load(
        self, names: Iterable[str], namespace: dict[str, Any], groups: Mapping[str, Any]
    ) -> dict[str, Any]:
        def look_up(kind: str, key: Any = None, index: int = WHOLE) -> Any:
            if kind == "storage":
                return self._storage(key)
            if kind == "group":
                if key not in groups or groups[key] == dist.GroupMember.NON_GROUP_MEMBER:
                    raise TypeError("it holds a process group of other ranks")
                return groups[key]
            if kind == "shared":
                if index not in self.objects.get(key, ()):
                    what = f"`{key}`" if index == WHOLE else f"a part of `{key}`"
                    raise TypeError(f"it holds {what}, which it cannot have back")
                return self.objects[key][index]
            return namespace

        saved, wanted = self.index["variables"], set(names)
        needed = set(wanted)
        for name in reversed(saved):  # each variable comes after those that it needs
            if name in needed and name not in self.objects:
                needed.update(saved[name]["needs"])
        # A cell's own `__setstate__` or `__hash__` may read globals, so new names are set in the meantime.
        lent = []
        try:
            for name in saved:
                if name not in needed or name in self.objects:
                    continue
                self._load_one(name, look_up)
                if name in self.objects and name not in namespace:
                    namespace[name] = self.objects[name][WHOLE]
                    lent.append(name)
        finally:
            for name in lent:
                namespace.pop(name, None)
        return {name: self.objects[name][WHOLE] for name in saved if name in wanted and name in self.objects}

    def _load_one(self, name: str, look_up: Callable[..., Any]) -> None:
        saved, places = self.index["variables"][name], self.index["places"]
        if self._lacks_shards and saved["has_shards"]:
            self.failed[name] = "some of its shards went with a dead rank"
            return
        try:
            body, *buffers = (self._reader.data(places[key]) for key in (saved["body"], *saved["buffers"]))
            self.objects[name] = variables.unpickle(body, buffers, look_up)
        except blobs.Damaged:
            raise
        except (Exception, SystemExit) as error:
            self.failed[name] = variables.explain(error)

    def substitute(self, values: Mapping[str, Any]) -> None:
        """Have the variables that hold one of these, or one of its attributes, get the newer one."""
        for name, value in values.items():
            places = self.index["variables"].get(name, {}).get("attributes", {})
            newer = attributes_of(value)
            self.objects[name] = {int(index): newer[key] for index, key in places.items() if key in newer}
            self.objects[name][WHOLE] = value

    def with_holders(self, names: Iterable[str]) -> set[str]:
        """Add the variables that hold any of these, or a part of one."""
        found = set(names)
        for name, saved in self.index["variables"].items():  # each comes after those that it holds
            if not found.isdisjoint(saved["needs"]):
                found.add(name)
        return found

    @functools.cached_property
    def _pinned(self) -> set[int]:
        """The numbers of the storages to pin. Only a rank with an accelerator can pin memory."""
        return set(self.index.get("pinned", ())) if uses_accelerator() else set()

    def _storage(self, number: int) -> Any:
        if number not in self._storages:
            key, kind = self.index["storages"][str(number)]
            device = torch.device("cpu") if kind == "cpu" else own_device()
            pinned = number in self._pinned
            self._storages[number] = self._reader.storage(self.index["places"][key], device, pinned)
        return self._storages[number]


class Restore:
    def __init__(self, path: Path, earlier: Path | None, progress: Callable[[int], object]) -> None:
        """`earlier` is the snapshot from which a rank that was dead takes what no peer can give it."""
        if not (path / folders.MANIFEST).is_file():
            raise EzpzError(f"{path} is not on a file system that this host shares: copy it to one that is.")
        snapshot = folders.read(path)
        self._rank = placement.current().rank
        self.step, self._size = snapshot.step, snapshot.ranks
        # A rank that was dead has no files in the snapshot. It reads a peer's, and its own earlier ones.
        self._peer = snapshot.stand_ins.get(str(self._rank))
        self._main = _Source(snapshot, self._rank if self._peer is None else self._peer, progress)
        self._own = None
        if earlier and self._peer is not None:
            earlier_snapshot = folders.read(earlier)
            if str(self._rank) not in earlier_snapshot.stand_ins:
                self._own = _Source(earlier_snapshot, self._rank, progress)
        self._sources = [self._own, self._main] if self._own else [self._main]
        self.code: list[str] = self._main.index["code"]
        self._values: dict[str, Any] = {}
        self._class_changes: list[tuple[type, dict[str, Any]]] = []
        self._records_of = functools.cache(functools.partial(_read_records, snapshot))

    def missing_groups(self) -> list[GroupSpec]:
        present = known_groups()
        return [
            (key, members, backend)
            for key, (members, backend) in self._main.index["groups"].items()
            if self._rank in members and (key not in present or ranks_of(present[key]) != set(members))
        ]

    def load(self, namespace: dict[str, Any], new_groups: Iterable[GroupSpec]) -> Restored:
        """Collective, if there are groups to make."""
        # Loading overwrites the attributes of a class from a cell that this process has already. That is
        # undone here, and done again at the commit.
        classes = [each for each in list(namespace.values()) if is_a(each, type) and is_from_cells(each)]
        before = [(each, dict(vars(each))) for each in classes]
        try:
            return self._load(namespace, new_groups)
        finally:
            self._class_changes = [(each, dict(vars(each))) for each in classes]
            _set_attributes(before)

    def _load(self, namespace: dict[str, Any], new_groups: Iterable[GroupSpec]) -> Restored:
        groups = known_groups()
        for key, members, backend in new_groups:
            # A group that used the old default group's backend, such as NCCL, uses the new default group's.
            groups[key] = dist.new_group(members, world.timeout(), backend if backend == "gloo" else None)
        main, own = self._main, self._own
        saved = main.index["variables"]
        process.prepare(main.index["process"])
        names = [name for name in saved if self._peer is None or self._is_equal(saved[name]["equal_on"])]
        self._values = main.load(names, namespace, groups)
        failed = {name: why for name, why in main.failed.items() if name in names}
        older: dict[str, Any] = {}
        if own:
            own.substitute(self._values)
            older = own.load(own.index["variables"].keys() - self._values, namespace, groups)
            self._values.update(older)
        if self._peer is None:
            lost_tensors = main.index.get("lost_tensors", [])
            return {
                "unsaved": main.index["failed"],
                "lost_tensors": lost_tensors,
                "failed": failed,
                "older": [],
                "lost": [],
            }
        known = dict.fromkeys((*saved, *main.index["failed"], *(own.failed if own else ())))
        lost = [name for name in known if name not in self._values and name not in failed]
        return {"unsaved": {}, "lost_tensors": [], "failed": failed, "older": list(older), "lost": lost}

    def leave_out(self, names: Collection[str], namespace: dict[str, Any]) -> LeftOut:
        """Drop variables that some rank cannot have back, and those that hold them."""
        found = self._main.with_holders(names)
        found = self._own.with_holders(found) if self._own else found
        for name in found:
            self._values.pop(name, None)
            for source in self._sources:
                source.objects.pop(name, None)
        index = self._main.index
        saved = [index["variables"][name] for name in found & index["variables"].keys()]
        return {
            "names": sorted(found),
            "in_use": sorted(found & namespace.keys()),
            "has_tensors": any(each.get("has_tensors", True) for each in saved)
            or not found.isdisjoint(index.get("lost_tensors", ())),
        }

    def commit(self, namespace: dict[str, Any], keeps_parallel_sizes: bool = False) -> None:
        random = self._values.pop(RANDOM, None)
        namespace.update(self._values)  # first, so that an error below cannot leave one rank without them
        _set_attributes(self._class_changes)
        for source in self._sources:
            is_older = source is self._own
            records.restore(source.index["parts"], source.objects, source.cluster, is_older, self._records_of)
        settings = self._main.index["process"]
        process.set_settings({**settings, "layout": None} if keeps_parallel_sizes else settings)
        if random:
            randomness.set_state(random)

    def _is_equal(self, ranks: str) -> bool:
        return bool(ranks) and self._rank in parse_ranks(ranks, self._size)


def _read_records(snapshot: folders.Snapshot, rank: int) -> list[records.Record]:
    saver = snapshot.stand_ins.get(str(rank), rank)
    return folders.read_json(snapshot.folder / folders.index_file(saver))["parts"]


def _set_attributes(classes: Iterable[tuple[type, dict[str, Any]]]) -> None:
    for kind, attributes in classes:
        for name, value in attributes.items():
            if vars(kind).get(name) is not value:
                with contextlib.suppress(AttributeError):  # an enum's members cannot be set
                    setattr(kind, name, value)
