"""A rank's side of a restore. Variables are loaded aside, and set only when all ranks have theirs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.dist import placement, randomness, world
from ezpz_nb.dist.devices import own_device
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import Restored
from ezpz_nb.snapshot import blobs, folders, process, variables
from ezpz_nb.snapshot.saving import RANDOM, known_groups
from ezpz_nb.snapshot.variables import WHOLE
from ezpz_nb.training import records
from ezpz_nb.training.parts import team_of

GroupSpec = tuple[str, list[int], str]  # its key when it was saved, its members, and its backend


class _Source:
    """The variables that one rank saved."""

    def __init__(self, snapshot: folders.Snapshot, rank: int, progress: Callable[[int], object]) -> None:
        self.cluster = snapshot.cluster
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
            if kind == "group" and (key not in groups or groups[key] == dist.GroupMember.NON_GROUP_MEMBER):
                raise TypeError("it holds a process group of other ranks")
            if kind == "shared" and index not in self.objects.get(key, ()):
                raise TypeError(
                    f"it holds {'a part of ' * (index != WHOLE)}`{key}`, which it cannot have back"
                )
            if kind == "shared":
                return self.objects[key][index]
            return groups[key] if kind == "group" else namespace

        saved, places, needed = self.index["variables"], self.index["places"], set(names)
        wanted = set(needed)
        for name in reversed(saved):
            needed.update(saved[name]["needs"] if name in needed and name not in self.objects else ())
        for name in (name for name in saved if name in needed and name not in self.objects):
            try:
                body, *buffers = (
                    self._reader.data(places[key]) for key in (saved[name]["body"], *saved[name]["buffers"])
                )
                self.objects[name] = variables.unpickle(body, buffers, look_up)
            except blobs.Damaged:
                raise
            except Exception as error:
                self.failed[name] = variables.explain(error)
        return {name: self.objects[name][WHOLE] for name in saved if name in wanted and name in self.objects}

    def substitute(self, values: Mapping[str, Any]) -> None:
        """Have the variables that hold one of these, or one of its attributes, get the newer one."""
        for name, value in values.items():
            places, newer = (
                self.index["variables"].get(name, {}).get("attributes", {}),
                variables.attributes_of(value),
            )
            self.objects[name] = {int(index): newer[key] for index, key in places.items() if key in newer}
            self.objects[name][WHOLE] = value

    def _storage(self, number: int) -> Any:
        if number not in self._storages:
            key, kind = self.index["storages"][str(number)]
            device = torch.device("cpu") if kind == "cpu" else own_device()
            self._storages[number] = self._reader.storage(self.index["places"][key], device)
        return self._storages[number]


class Restore:
    def __init__(self, path: Path, earlier: Path | None, progress: Callable[[int], object]) -> None:
        """`earlier` is the snapshot from which a rank that was dead takes what no peer can give it."""
        if not (path / folders.MANIFEST).is_file():
            raise EzpzError(f"{path} is not on a file system that this host shares: copy it to one that is.")
        snapshot, self._rank = folders.read(path), placement.current().rank
        self._peer = snapshot.stand_ins.get(str(self._rank))
        self.step, self._size = snapshot.step, snapshot.ranks
        self._main = _Source(snapshot, self._rank if self._peer is None else self._peer, progress)
        self._own = (
            _Source(folders.read(earlier), self._rank, progress)
            if earlier and self._peer is not None
            else None
        )
        self.code: list[str] = self._main.index["code"]
        self._values: dict[str, Any] = {}
        self._records_of = functools.cache(
            lambda rank: folders.read_json(
                snapshot.folder / folders.index_file(snapshot.stand_ins.get(str(rank), int(rank)))
            )["parts"]
        )

    def missing_groups(self) -> list[GroupSpec]:
        present = known_groups()
        return [
            (key, members, backend)
            for key, (members, backend) in self._main.index["groups"].items()
            if self._rank in members and (key not in present or team_of(present[key]) != set(members))
        ]

    def load(self, namespace: dict[str, Any], new_groups: Iterable[GroupSpec]) -> Restored:
        """Collective, if there are groups to make."""
        groups = known_groups()
        for key, members, backend in new_groups:
            # One that the old default group's backend served is served by the new one's.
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
        lost = [
            name
            for name in (*saved, *main.index["failed"], *(own.failed if own else ()))
            if name not in self._values
        ]
        return {
            "unsaved": main.index["failed"] if self._peer is None else {},
            "failed": failed,
            "older": list(older),
            "lost": []
            if self._peer is None
            else [name for name in dict.fromkeys(lost) if name not in failed],
        }

    def commit(self, namespace: dict[str, Any]) -> None:
        for source in filter(None, (self._own, self._main)):
            is_older = source is self._own
            records.restore(source.index["parts"], source.objects, source.cluster, is_older, self._records_of)
        process.set_settings(self._main.index["process"])
        if random := self._values.pop(RANDOM, None):
            randomness.set_state(random)
        namespace.update(self._values)

    def _is_equal(self, ranks: str) -> bool:
        return bool(ranks) and self._rank in parse_ranks(ranks, self._size)
