"""Describes a rank's training state after a fault, for the kernel to compare with the other ranks'."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import c10d
from ezpz_nb.compat.versions import changes
from ezpz_nb.dist import world
from ezpz_nb.frameworks import RankSet
from ezpz_nb.frameworks.lookup import untracked_models
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import PartView, TrainingSurvey
from ezpz_nb.recovery import parts, updates
from ezpz_nb.recovery.gradients import GradientWatch
from ezpz_nb.recovery.names import Names
from ezpz_nb.recovery.parts import Part
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state.checksums import digest_shapes, digest_state, sample


class PlainModule(Part):
    """A module among the user's variables, with those of its tensors that no other part covers."""

    role = "module"

    def __init__(self, item: torch.nn.Module, covered: Collection[int]) -> None:
        super().__init__(item)
        self._parameters = [each for each in item.parameters() if _is_own(each, covered)]
        self._buffers = [each for each in item.buffers() if _is_own(each, covered)]

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def state(self) -> Any:
        return [*self._parameters, *self._buffers]

    def samples(self) -> list[torch.Tensor]:
        return [*sample(self._parameters), *sample(self._buffers)]


def _is_own(tensor: torch.Tensor, covered: Collection[int]) -> bool:
    return id(tensor) not in covered and frameworks.is_whole(tensor)


class Surveyor:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._cell = 0
        self._raised = False
        # How things stood when the cell began.
        self._gradients = GradientWatch()
        self._fingerprints: dict[tuple[str, int], Any] = {}
        # A stuck rank puts a repair off, and cells may run meanwhile. This is set during such a cell.
        self._before_unrepaired_cell: dict[Part, Any] | None = None

    def begin_cell(self, cell: int, awaits_repair: bool) -> None:
        """Note how things stand, so that what a fault has done can be told from what was there before."""
        if awaits_repair:  # what is known about the failed cell is still needed
            registry.cell = cell
            self._before_unrepaired_cell = {part: _progress(part) for part in registry.living(Part)}
            return
        self._cell = cell
        self._gradients = GradientWatch()
        self._fingerprints = {}
        if not registry.on:
            return
        registry.begin_cell(cell)
        updates.status.open.clear()
        for part in registry.living(parts.Synced):
            updates.take_baseline(part)
        # Cells must still run after a fatal error on the GPU. What is not noted here counts as changed.
        with contextlib.suppress(Exception):
            of_models = _parameters_of_models()
            uncounted = self._uncounted_parts(Names(self.namespace), of_models).values()
            others = [part.parameters() for part in (*registry.living(parts.Optimizer), *uncounted)]
            of_replicas = [each for model, each in of_models.items() if isinstance(model, parts.Replica)]
            self._gradients = GradientWatch(chain(*others, *of_replicas))
            self._fingerprints = {(part.role, id(part.item)): _fingerprint(part) for part in uncounted}

    def end_cell(self, raised: bool) -> bool:
        """Return whether the cell began any update."""
        registry.cell = 0
        progress_before, self._before_unrepaired_cell = self._before_unrepaired_cell, None
        if progress_before is None:
            self._raised = raised
        for part, before in (progress_before or {}).items():
            if part.item is not None and _progress(part) != before:
                part.baseline = ""  # the repair then names it, and does not copy it
        updates.status.open.clear()
        return any(part.mid_update or part.updates_in_cell > 0 for part in registry.living(Part))

    def parts(self, names: Names) -> dict[str, Part]:
        """Return the parts, by keys that only the same objects on other ranks have."""
        found: dict[str, Part] = dict(_replicas())
        replica_keys = {id(replica): key for key, replica in found.items()}
        counts = Counter[str]()
        # Equal parts are numbered from the newest, since ranks differ in which older ones are still alive.
        for part in reversed(registry.living(Part)):
            if part.role == "model" or part.outer:
                continue
            key = part.origin
            if isinstance(part, parts.Optimizer):
                key += _what_it_trains(part, replica_keys)
            counts[key] += 1
            found[f"{part.role}:{key}:{counts[key]}"] = part
        return {**found, **self._uncounted_parts(names, _parameters_of_models())}

    def survey(self, compare: Collection[str]) -> TrainingSurvey:
        """`compare` has the keys of the parts whose values are to be read."""
        names = Names(self.namespace)
        found = self.parts(names)
        keys = {id(part): key for key, part in found.items()}
        views = {key: self._view(part, names, keys) for key, part in found.items()}
        for key in views.keys() & compare:
            _add_digests(views[key], found[key])
        others = [part.adapter for part in registry.models() if not isinstance(part, parts.Replica)]
        others += untracked_models(names.modules.values())
        return {
            "cell": self._cell,
            "raised": self._raised,
            "mid_iteration": any(model.is_mid_iteration() for model in others),
            "parts": views,
            "loaders": world.loader_positions(),
        }

    def _uncounted_parts(self, names: Names, of_models: Mapping[Part, list[torch.Tensor]]) -> dict[str, Part]:
        """Return the parts that change without an update that could be counted: buffers and plain modules."""
        found: dict[str, Part] = {}
        covered = set(map(id, chain(*of_models.values())))
        whole_replicas: set[int] = set()  # modules with no other tensors, which need no second walk
        for key, replica in _replicas().items():
            if not replica.adapter.ignored_names():
                whole_replicas.update((id(replica.item), id(replica.adapter.module())))
            buffers = parts.Buffers(replica)
            if tensors := buffers.state():
                found[f"{key}|buffers"] = buffers
                covered.update(map(id, tensors))
        for part in (*registry.living(parts.Average), *registry.living(parts.Synced)):
            if isinstance(part.item, torch.nn.Module):
                covered.update(map(id, chain(part.item.parameters(), part.item.buffers())))
        for name, module in names.modules.items():
            if id(module) not in whole_replicas and (plain := PlainModule(module, covered)).state():
                found[f"module:{name}"] = plain
        return found

    def _view(self, part: Part, names: Names, keys: dict[int, str]) -> PartView:
        ranks, is_sharded = _ranks_of(part)
        parameters = part.parameters()
        trains_a_model = part.role == "optimizer" and len(parameters) > 0
        optimizer_ahead = _optimizer_ahead_of(part)
        return {
            "name": names.of(part.item),
            "role": part.role,
            "model": names.of_module_with(parameters[0]) if trains_a_model else "",
            "ranks": format_ranks(ranks),
            "group": _group_name(ranks),
            "is_sharded": is_sharded,
            "optimizer": keys.get(id(part.optimizer.outermost), "") if part.optimizer else "",
            "updates": part.updates_in_cell,
            "mid_update": part.mid_update,
            "behind": names.of(optimizer_ahead.item) if optimizer_ahead else "",
            "changed": part.updates_in_cell != 0 or part.mid_update or self._has_changed(part),
            "gradients": self._gradients.have_changed(parameters),
            "mid_iteration": isinstance(part, parts.Model) and part.adapter.is_mid_iteration(),
            "structure": digest_shapes(part.state() if _is_uncounted(part) else parameters),
            "digest": "",
            "baseline": "",
            "samples": ["", ""],
        }

    def _has_changed(self, part: Part) -> bool:
        if _is_uncounted(part):
            return self._fingerprints.get((part.role, id(part.item))) != _fingerprint(part)
        return isinstance(part, parts.Synced) and part.baseline != updates.safe_digest(part)


def _parameters_of_models() -> dict[Part, list[torch.Tensor]]:
    return {model: model.parameters() for model in registry.models()}


def _is_uncounted(part: Part) -> bool:
    return isinstance(part, (PlainModule, parts.Buffers))


def _progress(part: Part) -> tuple[int, str]:
    digest = updates.safe_digest(part) if isinstance(part, parts.Synced) else ""
    return part.updates, digest


def _replicas() -> dict[str, parts.Replica]:
    group_names = {group: name for name, group in c10d.groups().items()}
    found = {}
    for replica in registry.living(parts.Replica):
        if group := group_names.get(replica.adapter.process_group()):
            found[f"{group}|{replica.origin}"] = replica
    return found


def _what_it_trains(optimizer: parts.Optimizer, replica_keys: dict[int, str]) -> str:
    """Return the end of an optimizer's key: its ranks, its replicas, and which of their parameters it has."""
    models = registry.models_of(optimizer)
    replicas = [replica_keys[id(model)] for model in models if id(model) in replica_keys]
    ranks, is_sharded = registry.ranks_of(optimizer)
    key = f":{format_ranks(ranks)}:{replicas}"
    if replicas and not is_sharded:
        own = set(map(id, optimizer.parameters()))
        is_trained = bytes(id(each) in own for model in models for each in model.parameters())
        key += f":{digest_state(is_trained)}"
    return key


def _ranks_of(part: Part) -> tuple[RankSet, bool]:
    """Return the ranks that should have the part, and whether each is meant to have other values."""
    if isinstance(part, parts.Optimizer):
        return registry.ranks_of(part)
    if isinstance(part, parts.Buffers):
        model = part.replica.adapter
        return model.ranks(), not model.broadcasts_buffers()
    if isinstance(part, parts.Model):
        return part.adapter.ranks(), False
    if isinstance(part, parts.Synced):
        return frameworks.all_ranks(), False
    return frozenset(), False


def _group_name(ranks: RankSet) -> str:
    """Name the oldest group of exactly these ranks, or else the default group."""
    groups = c10d.groups()
    for name, group in groups.items():
        if group.size() == len(ranks) and frameworks.ranks_of(group) == ranks:
            return name
    return next(iter(groups), "")


def _fingerprint(part: Part) -> tuple[int, str]:
    """Some values are read too, since batch norm changes its statistics without torch counting that."""
    tensors = part.state()
    samples = part.samples() if isinstance(part, PlainModule) else sample(tensors)
    return changes(tensors), digest_state(samples)


def _optimizer_ahead_of(part: Part) -> Part | None:
    """Find the optimizer after whose last step this part was due for an update that it did not get."""
    if part.role not in ("optimizer", "dependent") or part.is_nested or part.mid_update:
        return None
    optimizer = updates.pacing_optimizer(part)
    if optimizer is None or optimizer.item is None or not optimizer.updates_in_cell:
        return None
    if part.updates == 0:  # with no pace to go by, only the very first step counts
        belongs_to_it = part.optimizer is not None or part.cell == optimizer.cell
        is_due = belongs_to_it and optimizer.updates == 1
    else:
        steps_since = optimizer.updates - part.optimizer_steps_at_last_update
        is_due = (
            part.paced_by is optimizer and steps_since > 0 and steps_since == part.optimizer_steps_per_update
        )
    return optimizer if is_due else None


def _add_digests(view: PartView, part: Part) -> None:
    if isinstance(part, parts.Average) and part.shard_ranks():
        return
    view["digest"] = updates.safe_digest(part)
    view["baseline"] = view["digest"] if part.baseline is None else part.baseline
    if isinstance(part, parts.Optimizer):
        view["samples"] = [part.sample_digest(), digest_state(part.take_sample())]
