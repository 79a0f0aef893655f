"""Pickles an object with stand-ins for those of its attributes that cannot be pickled.

A value is first pickled as usual. Only if that fails does a survey go through it, which notes every object
that is refused. `owners.py` then chooses what to leave out, and the value is pickled again.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ezpz_nb.state import owners
from ezpz_nb.state.owners import LeftOut
from ezpz_nb.state.pickling import Pickler
from ezpz_nb.state.stand_ins import StandIn
from ezpz_nb.state.walking import is_a


def explain(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")[:200]
    if text and isinstance(error, (TypeError, pickle.PickleError)):  # these say "cannot pickle" themselves
        return text
    return f"{type(error).__name__}: {text}"


@dataclass
class Survey:
    """The objects that a pickler has met, and why it refused some. Both are by id."""

    pickled: dict[int, Any] = field(default_factory=dict)
    refused: dict[int, str] = field(default_factory=dict)

    def clear(self) -> None:
        self.pickled.clear()
        self.refused.clear()

    def choose(self, name: str, value: Any, namespace: Any) -> dict[int, LeftOut]:
        """Return what to leave out of a variable, by id. This may raise `owners.CannotLeaveOut`."""
        if not self.refused:
            return {}
        chosen = owners.choose(name, value, self.pickled, self.refused, namespace)
        return {id(each.value): each for each in chosen}


class LeavingPickler(Pickler):
    """With a `survey`, it goes on past what it refuses, and its pickle is of no use."""

    def __init__(
        self,
        file: Any,
        buffer_callback: Callable[[pickle.PickleBuffer], object],
        left_out: Mapping[int, LeftOut],
        survey: Survey | None,
    ) -> None:
        self._left_out, self._survey = left_out, survey
        super().__init__(file, buffer_callback)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._left_out:
            label, reason, _ = self._left_out[id(value)]
            return self.reduce_stand_in(label, type(value).__name__, reason)
        if self._survey is None:
            return self.reduce_kept(value)
        self._survey.pickled[id(value)] = value
        if is_a(value, (type, types.FunctionType)) or owners.is_training_state(value):
            return self.reduce_kept(value)  # these are never left out
        try:
            reduced = self.reduce_kept(value)
            return self._reduce_as_pickle_does(value) if reduced is NotImplemented else reduced
        except (RecursionError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            self._survey.refused[id(value)] = explain(error)
            return object, ()

    def reduce_kept(self, value: Any) -> Any:
        """Act as `reducer_override` for all that is not left out."""
        return super().reducer_override(value)

    def reduce_stand_in(self, label: str, class_name: str, reason: str) -> Any:
        return StandIn, (label, class_name, reason)

    def _reduce_as_pickle_does(self, value: Any) -> Any:
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)
