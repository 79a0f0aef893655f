"""The ranks' variables as the JupyterLab panel gets them: listed only when asked, and sent once."""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.views.regions import format_shape
from ezpz_nb.views.text import format_bytes, plain

if TYPE_CHECKING:
    from ezpz_nb.session.ranks.client import Ranks
    from ezpz_nb.session.ranks.state import ClusterState
    from ezpz_nb.views.variables import Listing, Variable

_MAX_ROWS, _MAX_BYTES, _MAX_NOTES = 100, 50_000, 8
_SHORT, _LONG = 120, 600  # characters in a field, and in a note


def _moment(state: ClusterState) -> tuple[object, ...]:
    """It changes when variables may have: by a cell, a push, a restore, a repair, or a rank's fate."""
    return state.activity, state.in_cell, state.damage, frozenset(state.dead), frozenset(state.stuck)


@dataclass(frozen=True)
class _Taken:
    id: str
    listing: Listing
    before: ClusterState
    at: float


@dataclass(frozen=True)
class _Known:
    """All that the panel has of one launch's variables."""

    ranks: Ranks
    pending: bool = False
    taken: _Taken | None = None
    failure: tuple[str, ClusterState] | None = None


class PanelVariables:
    """The control thread calls it, and never waits for the ranks."""

    def __init__(self, ranks: Callable[[], Ranks], list_variables: Callable[[], Listing]) -> None:
        self._ranks, self._list_variables = ranks, list_variables
        self._lock = threading.Lock()
        self._known: _Known | None = None

    def take(self) -> None:
        """Begin a list, unless one is on its way."""
        with self._lock:
            known = self._current()
            if known is None:
                raise UsageError("No cluster is running, so there are no variables to list.")
            if not known.pending:
                self._known = known = replace(known, pending=True, failure=None)
                threading.Thread(target=self._list, args=(known,), name="ezpz_nb whos", daemon=True).start()

    def describe(self, wanted: object) -> dict[str, Any] | None:
        """`wanted` has the page's filter, and the `id` and `filter` of the rows that it has already."""
        with self._lock:
            known = self._current()
        if known is None or not isinstance(wanted, dict):
            return None
        now, taken, failure = _moment(known.ranks.state), known.taken, known.failure
        found: dict[str, Any] = {
            "pending": known.pending,
            "error": failure[0] if failure and _moment(failure[1]) == now else None,
            "taken": None,
        }
        if taken:
            found["taken"] = {
                "id": taken.id,
                "in_cell": taken.before.in_cell,
                "outdated": _moment(taken.before) != now,
            }
            words = str(wanted.get("filter", ""))
            if wanted.get("has") != {"id": taken.id, "filter": words}:
                age = time.time() - taken.at  # the page's clock may differ from ours
                found["list"] = {"id": taken.id, "filter": words, "age": age, **excerpt(taken.listing, words)}
        return found

    def _current(self) -> _Known | None:
        ranks = self._ranks()
        if ranks.state.phase != "running":
            self._known = None
        elif self._known is None or self._known.ranks is not ranks:
            self._known = _Known(ranks)
        return self._known

    def _list(self, known: _Known) -> None:
        before = known.ranks.state
        try:
            listing = self._list_variables()
            outcome = replace(known, taken=_Taken(uuid.uuid4().hex, listing, before, time.time()))
        except Exception as error:
            text = str(error) if isinstance(error, EzpzError) else f"{type(error).__name__}: {error}"
            outcome = replace(known, failure=(plain(" ".join(text.split()), _LONG), known.ranks.state))
        with self._lock:
            if self._known is known:  # or else the ranks have gone meanwhile
                self._known = replace(outcome, pending=False)


def excerpt(listing: Listing, wanted: str = "") -> dict[str, Any]:
    """The first variables that match each word of `wanted`, as many as fit in one small message."""
    words = wanted.lower().split()
    matching = [each for each in listing.variables if _matches(each, words)]
    rows, room = [], _MAX_BYTES
    for row in map(_row, matching[:_MAX_ROWS]):
        room -= len(json.dumps(row))
        if room < 0:
            break
        rows.append(row)
    notes = [plain(note, _LONG) for note in listing.notes[:_MAX_NOTES]]
    if len(listing.notes) > _MAX_NOTES:
        notes.append("%ezpz_whos shows more notes.")
    return {"total": len(listing.variables), "matches": len(matching), "rows": rows, "notes": notes}


def _matches(variable: Variable, words: list[str]) -> bool:
    text = f"{variable.name} {variable.type} {variable.device} {variable.across_ranks}".lower()
    return all(word in text for word in words)


def _row(variable: Variable) -> dict[str, Any]:
    shape = "" if variable.shape is None else format_shape(variable.shape)
    memory = "" if variable.bytes is None else format_bytes(variable.bytes)
    return {
        "name": plain(variable.name, _SHORT),
        "facts": [plain(fact, _SHORT) for fact in (variable.type, shape, variable.device, memory) if fact],
        "across_ranks": plain(variable.across_ranks, _SHORT),
        "value": plain(variable.value, _SHORT),
        "values": [[plain(ranks, _SHORT), plain(text, _SHORT)] for ranks, text in variable.values.items()],
        "note": plain(variable.note, _LONG),
    }
