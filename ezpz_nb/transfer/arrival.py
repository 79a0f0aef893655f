"""Decides what the classes in one push or pull become on the side that receives them.

A class that this side has already, by origin or by an equal definition, is used and not doubled. A new one
gets its name, under which pickle looks for it. Nothing that exists changes before `commit`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ezpz_nb.transfer import classes, functions, instances, optimizers
from ezpz_nb.transfer.classes import Content, Description, Frame
from ezpz_nb.transfer.fingerprints import fingerprint, look_up
from ezpz_nb.transfer.instances import listed


@dataclass
class _Class:
    cls: type
    sent: Description
    is_new: bool
    content: Content | None = None


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


class Arrival:
    def __init__(
        self, namespace: dict[str, Any], assigned: Collection[str] = (), on_rank: bool = False
    ) -> None:
        """`assigned` names the variables that will be set."""
        self._namespace, self._assigned = namespace, assigned
        self.scope = functions.Scope(namespace, assigned, on_rank)
        self.wholes: list[Any] = []  # the sharded tensors that the sender has left out
        self._classes: list[_Class] = []
        self._notices: list[str] = []

    def build(self, sent: Description, frame: Frame) -> type:
        """Called by the pickle, as `fill` is."""
        earlier = (each.cls for each in self._classes if each.sent.token == sent.token)
        known = next(earlier, classes.find(sent.token))
        candidates = [look_up(self._namespace, sent.qualname), *(each.cls for each in self._classes)]
        for cls in candidates:
            if cls is not None and (cls is known or self._is_equal(cls, sent)):
                known = cls
                break
        cls = classes.build(frame) if known is None else known
        if known is None:
            classes.origin_of(cls).received = sent.fingerprint
        self._classes.append(_Class(cls, sent, is_new=known is None))
        return cls

    @staticmethod
    def fill(cls: type, state: tuple[Arrival, Content, Any]) -> None:
        arrival, content, _outer = state
        entry = next(each for each in reversed(arrival._classes) if each.cls is cls and not each.content)
        entry.content = content
        if entry.is_new:
            classes.fill(cls, content)

    def commit(self, values: Mapping[str, Any]) -> list[str]:
        """Set the variables and the names of their classes. Return what the user should know."""
        before = dict(self._namespace)
        self._namespace.update(values)
        filled = self.scope.fill()
        settled = {*values, *filled}
        for entry in self._classes:
            if entry.is_new:  # only now, or a move that failed would leave a half-made class to be found
                classes.adopt(entry.cls, entry.sent.token)
            # One that its base refers to is built twice, and filled once.
            if entry.content and not entry.is_new and classes.origin_of(entry.cls).token == entry.sent.token:
                self._update(entry)
            self._name(entry, settled)
        for entry in self._classes:
            self._check_name(entry)
        self._notices += self.scope.notices(
            filled, {entry.sent.qualname for entry in self._classes if entry.sent.is_current}
        )
        optimizers.rejoin(values)
        self._notices += optimizers.notices({**filled, **values}, before)
        replaced = [
            before[n] for n in settled if instances.is_redefinition(before.get(n), self._namespace[n])
        ]
        del before  # with the variables that were replaced
        self._classes = []
        stale = instances.notice(replaced, self._namespace) if replaced else None
        return list(dict.fromkeys(filter(None, (*self._notices, stale))))

    def _is_asked_for(self, sent: Description) -> bool:
        return sent.qualname.partition(".")[0] in self._assigned

    def _is_equal(self, cls: Any, sent: Description) -> bool:
        if not issubclass(type(cls), type) or "<locals>" in sent.qualname or sent.module != "__main__":
            return False  # each call of a factory makes another class
        if (cls.__module__, cls.__qualname__, cls.__bases__) != (sent.module, sent.qualname, sent.bases):
            return False
        if any(each.cls is cls and each.is_new and not each.content for each in self._classes):
            return False  # it is half made
        return fingerprint(cls) == sent.fingerprint

    def _update(self, entry: _Class) -> None:
        """A copy follows its sender where it has not been changed here. An original changes only if asked."""
        assert entry.content
        cls, theirs, ours = entry.cls, entry.sent.fingerprint, fingerprint(entry.cls)
        received, (setter, attributes, _) = classes.origin_of(cls).received, entry.content
        differing = _differing(ours, theirs)
        taken = [
            name
            for name in differing
            if self._is_asked_for(entry.sent)
            or (received is not None and received.get(name) == ours.get(name))
        ]
        classes.fill(cls, (setter, {name: attributes[name] for name in taken if name in attributes}, {}))
        for name in taken:
            if name not in theirs:
                delattr(cls, name)
                (received or {}).pop(name, None)
            elif received is not None:
                received[name] = theirs[name]
        if kept := [name for name in differing if name not in taken]:
            name = entry.sent.qualname
            self._notices.append(
                f"`{name}` differs between the two sides in {listed(kept)}, and the objects now use the "
                f"receiver's: move `{name.partition('.')[0]}` by name to bring the sender's."
            )

    def _name(self, entry: _Class, settled: set[str]) -> None:
        cls, name = entry.cls, entry.sent.qualname
        if entry.sent.module != "__main__" or not name.isidentifier():
            return
        present = self._namespace.get(name)
        if present is cls:
            classes.origin_of(cls).asked_for |= name in self._assigned
        elif name in settled or (name in self._namespace and not self._gives_way(present, entry)):
            return
        elif present is not None and classes.origin_of(present).asked_for:
            self._notices.append(f"`{name}` is now the newer definition, which came with these variables.")
        self._namespace[name] = cls
        if entry.sent.is_current:
            settled.add(name)

    def _gives_way(self, present: Any, entry: _Class) -> bool:
        """Only an untouched copy does, and only to the sender's present definition."""
        if not entry.sent.is_current or not instances.is_redefinition(present, entry.cls):
            return False
        return classes.origin_of(present).received == fingerprint(present)

    def _check_name(self, entry: _Class) -> None:
        name, outermost = entry.sent.qualname, entry.sent.qualname.partition(".")[0]
        if (
            entry.sent.module != "__main__"
            or "<locals>" in name
            or look_up(self._namespace, name) is entry.cls
        ):
            return
        if outermost in self._assigned and not entry.sent.is_current:
            return  # the notice of old instances covers it
        why = (
            "is something else there, and stays so"
            if outermost in self._namespace
            else "could not come along"
        )
        remedy = (
            f"move `{outermost}` by name to replace it, or rename one"
            if entry.sent.is_current and outermost in self._namespace
            else "make them again"
        )
        self._notices.append(
            f"Objects of a class `{name}` have arrived, but `{outermost}` {why}. They keep their own code, "
            f"and cannot be pickled: {remedy}."
        )
