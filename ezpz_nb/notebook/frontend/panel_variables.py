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

_MAX_ROWS = 100
_MAX_BYTES = 50_000
_MAX_NOTES = 8
_FIELD_WIDTH = 120
_NOTE_WIDTH = 600


def _version_of_variables(state: ClusterState) -> tuple[object, ...]:
    """Return a value that changes with each cell, push, restore or repair, and when a rank dies or hangs."""
    return state.activity, state.in_cell, state.pending_repair, frozenset(state.dead), frozenset(state.stuck)


@dataclass(frozen=True)
class _Taken:
    """One list of the variables."""

    id: str
    listing: Listing
    state_before: ClusterState
    time: float


@dataclass(frozen=True)
class _Known:
    """All that the panel has of one launch's variables."""

    ranks: Ranks
    pending: bool = False
    taken: _Taken | None = None
    error: str | None = None  # why the latest list could not be taken
    error_version: object = None  # the error is shown until the variables change


class PanelVariables:
    """The kernel's control thread calls its methods, so none of them waits for the ranks."""

    def __init__(self, ranks: Callable[[], Ranks], list_variables: Callable[[], Listing]) -> None:
        self._ranks = ranks
        self._list_variables = list_variables
        self._lock = threading.Lock()
        self._known: _Known | None = None

    def take(self) -> None:
        """Begin a list, unless one is on its way."""
        with self._lock:
            known = self._current()
            if known is None:
                raise UsageError("No cluster is running, so there are no variables to list.")
            if not known.pending:
                known = replace(known, pending=True, error=None)
                self._known = known
                threading.Thread(target=self._list, args=(known,), name="ezpz_nb whos", daemon=True).start()

    def describe(self, wanted: object) -> dict[str, Any] | None:
        """`wanted` has the page's filter, and the `id` and `filter` of the rows that it has already."""
        with self._lock:
            known = self._current()
        if known is None or not isinstance(wanted, dict):
            return None
        version = _version_of_variables(known.ranks.state)
        taken = known.taken
        found: dict[str, Any] = {
            "pending": known.pending,
            "error": known.error if known.error_version == version else None,
            "taken": None,
        }
        if taken:
            found["taken"] = {
                "id": taken.id,
                "in_cell": taken.state_before.in_cell,
                "outdated": _version_of_variables(taken.state_before) != version,
            }
            words = str(wanted.get("filter", ""))
            if wanted.get("has") != {"id": taken.id, "filter": words}:
                age = time.time() - taken.time  # the page's clock may differ from ours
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
            line = plain(" ".join(text.split()), _NOTE_WIDTH)
            outcome = replace(known, error=line, error_version=_version_of_variables(known.ranks.state))
        with self._lock:
            if self._known is known:  # or else the ranks have gone meanwhile
                self._known = replace(outcome, pending=False)


def excerpt(listing: Listing, wanted: str = "") -> dict[str, Any]:
    """The first variables that match each word of `wanted`, as many as fit in one small message."""
    words = wanted.lower().split()
    matching = [each for each in listing.variables if _matches(each, words)]
    rows = []
    room = _MAX_BYTES
    for row in map(_row, matching[:_MAX_ROWS]):
        room -= len(json.dumps(row))
        if room < 0:
            break
        rows.append(row)
    notes = [plain(note, _NOTE_WIDTH) for note in listing.notes[:_MAX_NOTES]]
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
        "name": plain(variable.name, _FIELD_WIDTH),
        "facts": [
            plain(fact, _FIELD_WIDTH) for fact in (variable.type, shape, variable.device, memory) if fact
        ],
        "across_ranks": plain(variable.across_ranks, _FIELD_WIDTH),
        "value": plain(variable.value, _FIELD_WIDTH),
        "values": [
            [plain(ranks, _FIELD_WIDTH), plain(text, _FIELD_WIDTH)] for ranks, text in variable.values.items()
        ],
        "note": plain(variable.note, _NOTE_WIDTH),
    }
