"""A rank's side of `restore --into`: it loads named state into the objects that the rank has now.

It goes in three steps. Names and shapes are checked, then this rank's parts are read into the host's
memory, and only when all ranks have got that far is anything overwritten.
"""

from __future__ import annotations

import contextlib
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.dist import placement
from ezpz_nb.history import resuming
from ezpz_nb.loops import resizing
from ezpz_nb.loops.points import Point
from ezpz_nb.protocol.replies import IntoPlan
from ezpz_nb.recovery import records
from ezpz_nb.snapshot import folders, inventory, paths, plain
from ezpz_nb.snapshot.inventory import Held, Inventory, variable_of
from ezpz_nb.snapshot.loading import Loader, OptimizerLoad, Refusal, some_of
from ezpz_nb.snapshot.named import SavedTensors
from ezpz_nb.snapshot.paths import Path
from ezpz_nb.state.torch_objects import is_lazy
from ezpz_nb.state.walking import is_a

Record = dict[str, Any]
_NOT_MADE = "the set-up has made no such object"
_MOST_ITEMS = 1000  # of a value that is compared, to say that it differs
# The keys of a copy of a `state_dict` show the wrappers that the model had.
_WRAPPERS_IN_KEY = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")


@dataclass
class _Match:
    held: Any
    name: str  # as both the snapshot and this rank have it
    saved_name: str
    record: Record


class Into:
    def __init__(
        self,
        snapshot: folders.Snapshot,
        variables: dict[str, Any],
        trained: dict[str, dict[Path, bool]],
        only: Collection[str],
        progress: Callable[[int], object],
    ) -> None:
        place = placement.current()
        self.step = snapshot.step
        self._trained = trained  # what training has changed in the present variables
        self._saved = SavedTensors(snapshot, progress)
        self._is_same_size = snapshot.ranks == place.world_size and place.rank in self._saved.ranks
        # With another number of ranks, the first one's buffers count as the true ones, as they do in DDP.
        self._base = place.rank if self._is_same_size else self._saved.ranks[0]
        self._index = self._saved.index(self._base)
        self._first_index = self._saved.index(self._saved.ranks[0])
        self._cut_off = self._first_index.get("cut_off") if not only else None
        self._place: bytes | bytearray | None = None
        self._loader = Loader(self._saved, self._base, place.rank * snapshot.ranks // place.world_size)
        self._differing, self._variables, self._only = set(snapshot.differing or ()), variables, set(only)
        self._found = Inventory(variables)
        self._models: list[torch.nn.Module] = []  # whose weights are loaded
        self._optimizers: list[OptimizerLoad] = []
        self._actions: list[Callable[[dict[str, Any]], object]] = []  # each takes the namespace
        self._used: set[tuple[str, str]] = set()  # the saved records that have a counterpart here
        self.plan: IntoPlan = {
            "loaded": [],
            "lacks_model": False,
            "left": {},
            "stays": {},
            "fresh": [],
            "refused": {},
        }

    def check(self) -> IntoPlan:
        # Of two that have the same weights, the later one is the wrapper, by which the user knows the model.
        by_size = sorted(self._found.weights, key=lambda each: (len(each.tensors), -each.name.count(".")))
        self._each("weights", reversed(by_size), self._plan_weights)
        has_model = any(record.get("is_trained") for record in self._index["weights"].values())
        self.plan["lacks_model"] = has_model and not self.plan["loaded"] and not self._only
        self._each("optimizers", self._found.optimizers, self._plan_optimizer)
        self._each("stateful", self._found.stateful, self._plan_stateful)
        self._each("histories", self._found.histories, self._plan_history)
        self._plan_values()
        self._list_what_is_left()
        order = {name: number for number, name in enumerate(self._variables)}
        self.plan["loaded"].sort(key=lambda name: order.get(variable_of(name), len(order)))
        return self.plan

    def read(self) -> None:
        self._loader.read()
        if self._cut_off and (blob := self._cut_off.get("for_any_size")):
            self._place = self._saved.reader.data(self._first_index["places"][blob])

    def commit(self, namespace: dict[str, Any]) -> None:
        with torch.no_grad():
            self._loader.write_weights()
            for model in self._models:
                for adapter in filter(None, map(frameworks.model_of, model.modules())):
                    adapter.after_loading_weights()
            for optimizer in self._optimizers:
                optimizer.write()
            for action in self._actions:
                action(namespace)

    def cut_off(self, namespace: dict[str, Any]) -> tuple[dict[str, Any] | None, Point | None]:
        """Return the cell that can go on with the new objects, and its point. Call it after the commit."""
        if not self._cut_off:
            return None, None
        described = {**self._cut_off, "ranks": f"0-{placement.current().world_size - 1}"}
        why = self._cut_off.get("not_for_any_size", "")
        if self._place is not None:
            try:
                return {**described, "problem": ""}, resizing.load(self._place, namespace)
            except Exception as error:
                why = str(error)
        problem = f"It cannot go on after --into, because {why}." if why else described["problem"]
        return {**described, "problem": problem}, None

    # Matching

    def _is_wanted(self, names: Iterable[str]) -> bool:
        return not self._only or not self._only.isdisjoint(map(variable_of, names))

    def _each(self, kind: str, found: Iterable[Held], plan: Callable[[_Match], bool]) -> None:
        """`plan` returns whether the object is going to be loaded."""
        saved = {alias: name for name, record in self._index[kind].items() for alias in record["names"]}
        unmatched: list[Held] = []
        for held in found:
            names = sorted(held.names, key=lambda each: variable_of(each) not in self._only)
            name = next((each for each in names if each in saved), None)
            saved_name = saved[name] if name else self._by_parameters(held)
            is_wanted = self._is_wanted(held.names)
            if saved_name is None:
                unmatched += [held] if is_wanted else []
                continue
            self._used.add((kind, saved_name))
            match = _Match(held, name or held.name, saved_name, self._index[kind][saved_name])
            if isinstance(held, inventory.Weights):
                self._loader.name_parameters(held, match.record.get("parts", {}))
            try:
                if is_wanted and plan(match):
                    self.plan["loaded"].append(match.name)
                    self._later(records.set_counts, held.item, match.record.get("counts"))
            except Refusal as refusal:
                self.plan["refused"][match.name] = str(refusal)
        self.plan["fresh"] += [held.name for held in unmatched if self._has_unsaved_state(held)]

    def _by_parameters(self, held: Held) -> str | None:
        """An optimizer is also known by what it trains, since each framework keeps it in another place."""
        if not isinstance(held, inventory.Optimizer):
            return None
        own = {self._loader.saved_name_of(slot.parameter) for slot in held.slots}
        present = {name for each in self._found.optimizers for name in each.names}
        for name, record in self._index["optimizers"].items():
            is_free = ("optimizers", name) not in self._used and present.isdisjoint(record["names"])
            if is_free and own and own == {slot["parameter"] for slot in record.get("slots", ())}:
                return name
        return None

    def _has_unsaved_state(self, held: Held) -> bool:
        if isinstance(held, inventory.Weights):
            return not all(map(self._loader.saved_name_of, self._saved_parts(held).values()))
        return not is_a(held.item, torch.nn.Module)

    def _is_loaded(self, variable: str) -> bool:
        return variable in map(variable_of, self.plan["loaded"])

    def _later(self, function: Callable[..., object], *arguments: Any) -> None:
        self._actions.append(lambda _: function(*arguments))

    # Models, optimizers, schedulers, scalers and Histories

    @staticmethod
    def _saved_parts(weights: inventory.Weights) -> dict[str, Any]:
        return {part: tensor for part, tensor in weights.tensors.items() if part not in weights.caches}

    def _plan_weights(self, match: _Match) -> bool:
        own, record = self._saved_parts(match.held), match.record
        # It may be a part of a larger model, or have no weights.
        if all(map(self._loader.is_planned, own.values())):
            return variable_of(match.name) in self._only and not self._is_loaded(variable_of(match.name))
        _require_named(record)
        if f"weights {match.saved_name}" in self._differing and not self._is_same_size:
            if record["is_trained"]:
                raise Refusal(
                    "each rank had other weights in it, as in a pipeline, so it loads only into the same "
                    "number of ranks"
                )
            self.plan["left"][match.name] = "each rank had other weights in it"
            return False
        parts = record["parts"]
        problems = [
            *some_of("the snapshot lacks", [part for part in own if part not in parts]),
            *some_of("it lacks", [part for part in parts if part not in own]),
        ]
        if problems:
            raise Refusal("; ".join(problems))
        for part, tensor in own.items():
            if parts[part] is not None:
                self._loader.plan_weight(tensor, parts[part], part)
            elif not is_lazy(tensor):
                self.plan["left"][f"{match.name}.{part}"] = "only its pickle has it"
        if is_a(match.held.item, torch.nn.Module):
            self._models.append(match.held.item)
        return True

    def _plan_optimizer(self, match: _Match) -> bool:
        _require_named(match.record)
        self._optimizers.append(OptimizerLoad(self._loader, match.held, match.saved_name))
        return True

    def _plan_stateful(self, match: _Match) -> bool:
        held, record = match.held, match.record
        if "problem" in record:
            self.plan["left"][match.name] = record["problem"]
            return False
        if "settings" in record:
            if record["class"] != type(held.item).__name__:
                raise Refusal(f"it was a {record['class']}, and is a {type(held.item).__name__}")
            settings = {key: self._loader.plan_value(each) for key, each in record["settings"].items()}
            self._actions.append(
                lambda _: held.put({**held.get(), **{key: get() for key, get in settings.items()}})
            )
            return True
        if record["state"] == plain.encode({}):  # such as a scaler that is turned off
            return False
        get = self._loader.plan_value(record["state"])
        self._actions.append(lambda _: held.put(get()))
        return match.name not in self.plan["loaded"]

    def _plan_history(self, match: _Match) -> bool:
        own_rank = placement.current().rank
        index = self._saved.index(own_rank if own_rank in self._saved.ranks else self._base)
        if match.saved_name not in index["histories"]:
            index = self._index
        place = index["places"][index["histories"][match.saved_name]["body"]]
        self._later(resuming.go_on, match.held.item, resuming.load_run(self._saved.reader.data(place)))
        return True

    # The values that training changed

    def _plan_values(self) -> None:
        values = {paths.from_json(path): rest for path, *rest in self._index["trained"]}
        for name in self._only & self._index["plain"].keys():  # what the user names is loaded whole
            values = {path: each for path, each in values.items() if path[0][1] != name}
            values[paths.of_variable(name)] = [self._index["plain"][name], True]
        for path, (encoded, was_changed) in values.items():
            if self._is_wanted([path[0][1]]):
                try:
                    self._plan_place(path, encoded, was_changed)
                except Refusal as refusal:
                    self.plan["left"][paths.dotted(path)] = str(refusal)

    def _plan_place(self, path: Path, encoded: Any, was_changed: bool) -> None:
        name, variable = paths.dotted(path), path[0][1]
        is_named = variable in self._only
        if f"value {name}" in self._differing and not (self._is_same_size and is_named):
            raise Refusal("the ranks had different values")
        chain = paths.follow(self._variables, path[:-1])
        step = _same_step(chain[-1], path[-1])
        if len(chain) < len(path) or not paths.can_put(chain[-1], step):
            if variable in self._variables:
                raise Refusal(_NOT_MADE)
            self.plan["left"][variable] = _NOT_MADE
            return
        _, *present = paths.follow(chain[-1], (step,))
        is_from_set_up = bool(present) and path[1:] not in self._trained.get(variable, ())
        if is_from_set_up and not was_changed and not is_named:
            self._note_if_it_differs(name, present[0], encoded)
            return
        self._plan_value(chain[-1] if path[:-1] else None, step, encoded)
        self._actions.append(lambda _: self._trained.setdefault(variable, {}).update({path[1:]: was_changed}))
        if variable not in self.plan["loaded"]:
            self.plan["loaded"].append(variable if len(path) > 2 or plain.tensors_in(encoded) else name)

    def _note_if_it_differs(self, name: str, present: Any, encoded: Any) -> None:
        with contextlib.suppress(plain.NotPlain):
            if repr(plain.encode(present, most_items=_MOST_ITEMS)) != repr(encoded):
                self.plan["stays"][name] = reprlib.repr(present)

    def _plan_value(self, holder: Any, step: paths.Step, encoded: Any) -> None:
        """A holder of None stands for the namespace."""
        _, *present = paths.follow(self._variables if holder is None else holder, (step,))
        names = plain.tensors_in(encoded)
        if names and present and (pairs := self._tensor_pairs(present[0], plain.decode(encoded, _Name))):
            for tensor, name in pairs:
                self._loader.check_fits(tensor, name, "")
            for tensor, name in pairs:
                if not self._loader.is_planned(tensor):
                    self._loader.plan_weight(tensor, name, "")
            return
        get = self._loader.plan_value(encoded)

        def assign(namespace: dict[str, Any]) -> None:
            value = get()
            if not (present and plain.overwrite(present[0], value)):
                paths.put(namespace if holder is None else holder, step, value)

        self._actions.append(assign)

    def _tensor_pairs(self, present: Any, saved: Any) -> list[tuple[Any, str]]:
        """If both are tensors, or alike containers of nothing else, pair them up to be loaded in place."""
        if type(saved) is _Name:
            return [(present, saved)] if is_a(present, torch.Tensor) and not present.requires_grad else []
        own, theirs = paths.children(present), paths.children(saved)
        if not own or len(own) != len(theirs):
            return []
        by_step, pairs = dict(own), []
        for step, each in theirs:
            inner = self._tensor_pairs(by_step.get(_same_step(present, step)), each)
            if not inner:
                return []
            pairs += inner
        return pairs

    def _list_what_is_left(self) -> None:
        loaded = self._loader.saved_names()
        for kind in ("weights", "optimizers", "stateful", "histories"):
            for name, record in self._index[kind].items():
                is_loaded = kind == "weights" and loaded.issuperset(record.get("parts", {}).values())
                is_known = (kind, name) in self._used or name in self.plan["loaded"]
                if not is_known and not is_loaded and self._is_wanted(record["names"]):
                    self.plan["left"][name] = _NOT_MADE
        handled = {*map(variable_of, [*self.plan["loaded"], *self.plan["left"]])}
        for name, encoded in self._index["plain"].items():
            if name in self._variables and name not in handled and not self._only:
                self._note_if_it_differs(name, self._variables[name], encoded)


class _Name(str):
    """Stands for the saved tensor of that name."""


def _same_step(holder: Any, step: paths.Step) -> paths.Step:
    """Find the key in a dict that differs from this one only by a model's wrappers."""
    kind, key = step
    if kind != paths.KEY or type(key) is not str or not is_a(holder, dict) or key in holder:
        return step
    bare = _WRAPPERS_IN_KEY.sub("", key)
    return next(((kind, each) for each in holder if _WRAPPERS_IN_KEY.sub("", str(each)) == bare), step)


def _require_named(record: Mapping[str, Any]) -> None:
    if "problem" in record:
        raise Refusal(f"its state was not stored by name, since {record['problem']}")
