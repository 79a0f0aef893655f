"""Fits the variables that a peer has saved to the new rank which replaces a dead one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.snapshot import folders, paths, plain

GroupSpec = tuple[str, list[int], str]  # its key when it was saved, its members, and its backend


def groups_for(snapshot: folders.Snapshot, index: Mapping[str, Any], rank: int) -> dict[str, GroupSpec]:
    """Return the process group that a rank gets for each key in an index.

    Under hybrid sharding, a replica shards among other ranks than the dead rank did. Their numbers differ by
    as much as its own does.
    """
    groups = {key: (key, members, backend) for key, (members, backend) in index["groups"].items()}
    if not index.get("for_absent", {}).get(str(rank), {}).get("is_replica"):
        return groups
    shift = rank - snapshot.stand_ins[str(rank)]
    for key, members, backend in list(groups.values()):
        if rank in members:
            continue
        own_members = [member + shift for member in members]
        survivors = [member for member in own_members if str(member) not in snapshot.stand_ins]
        own_key = f"{key}+{shift}"
        if survivors:  # they know the group by a key of their own
            theirs = folders.read_json(snapshot.folder / folders.index_file(survivors[0]))["groups"]
            own_key = _keys_of(theirs, own_members)[_keys_of(index["groups"], members).index(key)]
        groups[key] = (own_key, own_members, backend)
    return groups


def _keys_of(groups: Mapping[str, Any], members: list[int]) -> list[str]:
    return sorted((key for key, (each, _) in groups.items() if each == members), key=folders.age_of_group)


def adapt(values: dict[str, Any], objects: Iterable[Any], notes: Mapping[str, Any], peer: int) -> None:
    """`objects` are all that the values hold. `notes` are what the peer has written for this rank."""
    unique = {id(each): each for each in objects}
    for adapter in filter(None, map(frameworks.adapter_of, unique.values())):
        adapter.move_to_this_rank(peer)
    for name, places in notes.get("own_values", {}).items():
        for place, encoded in places if name in values else ():
            path = (*paths.of_variable(name), *paths.from_json(place))
            chain = paths.follow(values, path)
            if len(chain) > len(path):
                *_, holder, present = chain
                value = _decode(encoded, present)
                if not plain.overwrite(present, value):
                    paths.put(holder, path[-1], value)


def _decode(encoded: Any, present: Any) -> Any:
    if type(encoded) is not dict or "small tensor" not in encoded:
        return plain.decode(encoded)
    small = encoded["small tensor"]
    dtype, device = getattr(torch, small["dtype"]), getattr(present, "device", "cpu")
    return torch.tensor(small["values"], dtype=dtype, device=device).reshape(small["shape"])
