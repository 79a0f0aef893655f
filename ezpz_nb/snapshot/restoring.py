"""A rank's side of a restore. Variables are loaded aside, and set only when all ranks have theirs."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.dist import placement, randomness, world
from ezpz_nb.dist.devices import own_device, uses_accelerator
from ezpz_nb.frameworks import ranks_of
from ezpz_nb.loops.points import POINT, Point
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import LeftOut, Restored
from ezpz_nb.recovery import records
from ezpz_nb.snapshot import blobs, folders, paths, process, stand_in, variables
from ezpz_nb.snapshot.folders import RANDOM
from ezpz_nb.snapshot.inventory import Inventory
from ezpz_nb.snapshot.saving import known_groups
from ezpz_nb.snapshot.stand_in import GroupSpec
from ezpz_nb.snapshot.variables import WHOLE
from ezpz_nb.snapshot.watching import Watch
from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.digests import digest
from ezpz_nb.state.walking import attributes_of, is_a, is_ipythons

_OF_EARLIER_JOBS = (
    "_ezpz_bookmark"  # a variable that `submit --requeue` put into snapshots of version 1 and 2
)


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

    def tied_to(self, names: Iterable[str]) -> set[str]:
        """Add the variables that share a parameter or an optimizer with any of these, at any remove."""
        saved = self.index["variables"]
        trained = self.with_holders(
            name for name, each in saved.items() if each.get("is_trained", each.get("has_tensors"))
        )
        ties = [{name, other} for name, each in saved.items() for other in each["needs"] if other in trained]
        found = set(names) & saved.keys()
        while more := {name for tie in ties if tie & found for name in tie} - found:
            found |= more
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


def open_here(path: Path) -> folders.Snapshot:
    if not (path / folders.MANIFEST).is_file():
        raise EzpzError(f"{path} is not on a file system that this host shares: copy it to one that is.")
    return folders.read(path)


class Restore:
    def __init__(self, path: Path, earlier: Path | None, progress: Callable[[int], object]) -> None:
        """`earlier` is the snapshot from which a rank that was dead takes what no peer can give it."""
        snapshot = open_here(path)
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
        self._only: list[str] = []
        self._cut_off = self._main.index.get("cut_off") if self._peer is None else None
        self._problem = (snapshot.cut_off or {}).get("problem", "")  # it may be another rank's
        self._labels = [
            label
            for source in self._sources
            for label in (source.index.get("cut_off") or {}).get("parts", ())
        ]
        self._parts: dict[str, Any] = {}  # of its resume point
        self._for_this_rank = self._main.index.get("for_absent", {}).get(str(self._rank), {})
        self._groups = stand_in.groups_for(snapshot, self._main.index, self._rank)
        self._records_of = functools.cache(functools.partial(_read_records, snapshot))

    def missing_groups(self) -> list[GroupSpec]:
        present = known_groups()
        return [
            (key, members, backend)
            for key, members, backend in self._groups.values()
            if self._rank in members and (key not in present or ranks_of(present[key]) != set(members))
        ]

    def load(
        self, namespace: dict[str, Any], new_groups: Iterable[GroupSpec], only: Iterable[str] = ()
    ) -> Restored:
        """Collective, if there are groups to make."""
        self._only = list(only)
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
        as_saved = {
            key: groups[own_key] for key, (own_key, _, _) in self._groups.items() if own_key in groups
        }
        main = self._main
        process.prepare(main.index["process"])
        wanted = (
            main.tied_to(self._only).difference(self._labels) if self._only else set(main.index["variables"])
        )
        wanted.discard(_OF_EARLIER_JOBS)
        names = [name for name in main.index["variables"] if name in wanted and self._takes_from_main(name)]
        self._values = main.load(names, namespace, {**groups, **as_saved})
        unsaved = {name: why for name, why in main.index["failed"].items() if self._is_wanted(name, wanted)}
        result: Restored = {
            "unsaved": unsaved,
            "lost_tensors": [name for name in main.index.get("lost_tensors", []) if name in unsaved],
            "failed": {name: why for name, why in main.failed.items() if name in names},
            "names": [],
            "stale": [],
            "older": [],
            "lost": [],
            "changed": [],
            "outdated": [],
            "sampled": [],
        }
        if self._peer is not None:
            self._complete_dead_rank(result, wanted, namespace, groups)
        if self._only:
            self._keep_mended_code(namespace)
            result["names"] = list(self._values)
            result["stale"] = _holders_of_replaced(namespace, self._values)
        return result

    def _is_wanted(self, name: str, wanted: Collection[str]) -> bool:
        """The name may be that of an attribute, which begins with its variable's."""
        return not self._only or name.partition(".")[0] in (*wanted, *self._only)

    def _takes_from_main(self, name: str) -> bool:
        if self._peer is None:
            return True
        saved = self._main.index["variables"][name]
        # A History has the rank's own rows, and on rank 0 the run's file.
        lacks_parts = any(place.partition(".")[0] == name for place in self._for_this_rank.get("lacking", ()))
        if (saved.get("has_history") or lacks_parts) and self._own and name in self._own.index["variables"]:
            return False
        return bool(saved["equal_on"]) and self._rank in parse_ranks(saved["equal_on"], self._size)

    def _complete_dead_rank(
        self, result: Restored, wanted: set[str], namespace: dict[str, Any], groups: Mapping[str, Any]
    ) -> None:
        """Fit the peer's variables to this rank, and add what only its own earlier snapshot has."""
        main, own = self._main, self._own
        assert self._peer is not None
        loaded = [each for objects in main.objects.values() for each in objects.values()]
        stand_in.adapt(self._values, loaded, self._for_this_rank, self._peer)
        for kind in ("changed", "outdated", "sampled"):
            result[kind] = [name for name in self._for_this_rank.get(kind, ()) if name in self._values]
        lacking = self._for_this_rank.get("lacking", ())
        result["lost"] = [place for place in lacking if place.partition(".")[0] in self._values]
        if own:
            own.substitute(self._values)
            # Older shards would not fit those of the other ranks.
            whole = [name for name, each in own.index["variables"].items() if not each.get("has_shards")]
            whole = [name for name in whole if name not in self._labels]
            names = [name for name in whole if name not in self._values and self._is_wanted(name, wanted)]
            older = own.load(names, namespace, groups)
            self._values.update(older)
            result["older"] = list(older)
        known = dict.fromkeys((*main.index["variables"], *main.index["failed"], *(own.failed if own else ())))
        missing = [name for name in known if name not in self._values and self._is_wanted(name, wanted)]
        result["failed"] = {name: why for name, why in result["failed"].items() if name in missing}
        result["lost"] += [name for name in missing if name not in result["failed"] and "." not in name]
        result["unsaved"] = {name: why for name, why in result["unsaved"].items() if "." in name}
        result["lost_tensors"] = []

    def _keep_mended_code(self, namespace: Mapping[str, Any]) -> None:
        """A function that holds a restored model comes back with it, unless it has been changed since."""
        for name, saved in list(self._values.items()):
            present: Any = namespace.get(name)
            if name in self._only or type(present) is not type(saved):
                continue
            is_function = type(saved) is types.FunctionType
            if is_a(saved, type) or (is_function and digest(saved.__code__) != digest(present.__code__)):
                del self._values[name]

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

    def commit(self, namespace: dict[str, Any], keeps_parallel_sizes: bool = False) -> list[str]:
        """Return the names that have been set."""
        random = self._values.pop(RANDOM, None)
        self._parts = {label: self._values.pop(label) for label in self._labels if label in self._values}
        namespace.update(self._values)  # first, so that an error below cannot leave one rank without them
        for source in self._sources:
            is_older = source is self._own
            records.restore(source.index["parts"], source.objects, source.cluster, is_older, self._records_of)
        if self._only:
            process.set_shared_state()
            return list(self._values)
        _set_attributes(self._class_changes)
        settings = self._main.index["process"]
        process.set_settings({**settings, "layout": None} if keeps_parallel_sizes else settings)
        if random:
            randomness.set_state(random)
        return list(self._values)

    @property
    def is_whole(self) -> bool:
        return not self._only

    def cut_off(self) -> tuple[dict[str, Any] | None, Point | None]:
        """Return the cell that can go on from this snapshot, and its point. Call it after the commit."""
        described = self._cut_off
        if not described:
            return None, None
        failures = {**described["failed"], **self._main.failed}
        point = Point.from_parts(self._parts, failures) if POINT in self._parts else None
        return {**described, "problem": described["problem"] or self._problem}, point

    @property
    def has_training_state(self) -> bool:
        """Whether the snapshot's step is now the ranks'."""
        saved = self._main.index["variables"]
        return not self._only or any(saved.get(name, {}).get("is_trained") for name in self._values)

    def pass_on_history(self, watch: Watch) -> None:
        """Tell what training had changed in the restored variables, and which cells had made them."""
        index = self._main.index
        for name in self._values:
            places = index.get("changed_by_training", {}).get(name, ())
            watch.trained[name] = {paths.from_json(path): each for path, each in places}
        watch.made_in.update(
            {name: cell for name, cell in index.get("made_in", {}).items() if name in self._values}
        )


def _holders_of_replaced(namespace: Mapping[str, Any], values: Collection[str]) -> list[str]:
    replaced = Inventory({name: namespace[name] for name in values if name in namespace}).trained_objects()
    others = [
        name for name in namespace if type(name) is str and name not in values and not is_ipythons(name)
    ]
    if not replaced:
        return []
    return [name for name in others if replaced & Inventory({name: namespace[name]}).trained_objects()]


def _read_records(snapshot: folders.Snapshot, rank: int) -> list[records.Record]:
    saver = snapshot.stand_ins.get(str(rank), rank)
    return folders.read_json(snapshot.folder / folders.index_file(saver))["parts"]


def _set_attributes(classes: Iterable[tuple[type, dict[str, Any]]]) -> None:
    for kind, attributes in classes:
        for name, value in attributes.items():
            if vars(kind).get(name) is not value:
                with contextlib.suppress(AttributeError):  # an enum's members cannot be set
                    setattr(kind, name, value)
