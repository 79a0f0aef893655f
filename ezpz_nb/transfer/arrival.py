"""Decides what the classes in one push or pull become on the side that receives them.

If this side has a class already, from the same origin or with an equal definition, that one is used. A new
class gets its name, under which pickle looks for it. Nothing that exists changes before `commit`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ezpz_nb.state import classes
from ezpz_nb.state.classes import Content, Frame
from ezpz_nb.state.code import look_up
from ezpz_nb.state.digests import Fingerprint, fingerprint
from ezpz_nb.state.stand_ins import StandIn
from ezpz_nb.state.walking import is_a
from ezpz_nb.transfer import functions, instances, optimizers

_NAMED_ATTRIBUTES = 6


class SentClass(NamedTuple):
    """What a receiver needs to tell whether it has a class already."""

    token: str
    module: str
    qualname: str
    bases: tuple[type, ...]
    fingerprint: Fingerprint
    is_current: bool  # the sender has this very class under its name, and not a later definition

    @property
    def variable(self) -> str:
        """The variable through which pickle finds it: its own name, or that of its outermost class."""
        return self.qualname.partition(".")[0]

    @property
    def can_have_a_name(self) -> bool:
        return self.module == "__main__" and "<locals>" not in self.qualname


@dataclass
class _ArrivedClass:
    cls: type
    sent: SentClass
    is_new: bool
    content: Content | None = None


def _left_out_notice(attributes: list[str]) -> str:
    named = ", ".join(attributes[:_NAMED_ATTRIBUTES])
    if len(attributes) > _NAMED_ATTRIBUTES:
        named += f" and {len(attributes) - _NAMED_ATTRIBUTES} more"
    return f"Not sent: {named}. A stand-in raises an error when it is used: assign a new value in its place."


class Arrival:
    def __init__(
        self, namespace: dict[str, Any], assigned: Collection[str] = (), on_rank: bool = False
    ) -> None:
        """`assigned` names the variables that will be set."""
        self._namespace, self._assigned = namespace, assigned
        self.scope = functions.Scope(namespace, assigned, on_rank)
        self.wholes: list[Any] = []  # the sharded tensors that the sender has left out
        self._classes: list[_ArrivedClass] = []
        self._notices: list[str] = []
        self._left_out: dict[str, str] = {}  # what to say of each attribute, by its label

    def build(self, sent: SentClass, frame: Frame) -> type:
        """The pickle calls this for each class, and then `fill`."""
        cls = self._find(sent)
        is_new = cls is None
        if cls is None:
            cls = classes.build(frame)
            classes.origin_of(cls).received = sent.fingerprint
        self._classes.append(_ArrivedClass(cls, sent, is_new))
        return cls

    @staticmethod
    def fill(cls: type, state: tuple[Arrival, Content, Any]) -> None:
        arrival, content, _outer_class = state
        entry = next(each for each in reversed(arrival._classes) if each.cls is cls and not each.content)
        entry.content = content
        if entry.is_new:
            classes.fill(cls, content)

    def stand_in(self, label: str, class_name: str, reason: str) -> StandIn:
        """The pickle calls this for each attribute that has stayed behind."""
        self._left_out[label] = f"`{label}` ({reason})"
        return StandIn(label, class_name, reason)

    def commit(self, values: Mapping[str, Any]) -> list[str]:
        """Set the variables and the names of their classes. Return what the user should know."""
        before = dict(self._namespace)
        self._namespace.update(values)
        brought = self.scope.set_lacking()
        set_names = {*values, *brought}
        for entry in self._classes:
            if entry.is_new:  # only now, so that a transfer which fails leaves no half-made class to be found
                classes.adopt(entry.cls, entry.sent.token)
            # A class to which its base refers is built twice, and only one of its entries has the content.
            elif entry.content and classes.origin_of(entry.cls).token == entry.sent.token:
                self._update(entry)
            self._give_name(entry, set_names)
        for entry in self._classes:
            self._check_name(entry)
        current_classes = {entry.sent.qualname for entry in self._classes if entry.sent.is_current}
        self._notices += self.scope.notices(brought, mentioned=current_classes)
        self._notices += optimizers.notices({**brought, **values}, before)
        if self._left_out:
            self._notices.append(_left_out_notice(list(self._left_out.values())))

        replaced = [
            before[name]
            for name in set_names
            if instances.is_redefinition(before.get(name), self._namespace[name])
        ]
        del before  # or the variables that were replaced would count as old instances
        self._classes = []
        if replaced and (old_instances := instances.notice(replaced, self._namespace)):
            self._notices.append(old_instances)
        return list(dict.fromkeys(self._notices))

    def _find(self, sent: SentClass) -> type | None:
        """Prefer the class that has the name here, and then one that this transfer has brought already."""
        arrived_before = (each.cls for each in self._classes if each.sent.token == sent.token)
        of_same_origin = next(arrived_before, classes.find(sent.token))
        for cls in (look_up(self._namespace, sent.qualname), *(each.cls for each in self._classes)):
            if cls is not None and (cls is of_same_origin or self._is_equal(cls, sent)):
                return cls
        return of_same_origin

    def _is_equal(self, cls: Any, sent: SentClass) -> bool:
        if not is_a(cls, type) or not sent.can_have_a_name:  # each call of a factory makes another class
            return False
        if (cls.__module__, cls.__qualname__, cls.__bases__) != (sent.module, sent.qualname, sent.bases):
            return False
        is_half_made = any(each.cls is cls and each.is_new and not each.content for each in self._classes)
        return not is_half_made and fingerprint(cls) == sent.fingerprint

    def _update(self, entry: _ArrivedClass) -> None:
        """A copy follows its sender where it has not been changed here. An original changes if asked."""
        assert entry.content
        cls, sent = entry.cls, entry.sent
        set_attributes, attributes, _ = entry.content
        theirs, ours, received = sent.fingerprint, fingerprint(cls), classes.origin_of(cls).received
        taken, left = [], []
        for name in sorted({*ours, *theirs}):
            if ours.get(name) == theirs.get(name):
                continue
            is_untouched_copy = received is not None and received.get(name) == ours.get(name)
            if sent.variable in self._assigned or is_untouched_copy:
                taken.append(name)
            else:
                left.append(name)
        classes.fill(
            cls, (set_attributes, {name: attributes[name] for name in taken if name in attributes}, {})
        )
        for name in taken:
            if name not in theirs:
                delattr(cls, name)
            if received is not None:
                received.pop(name, None)
                if name in theirs:
                    received[name] = theirs[name]
        if left:
            self._notices.append(
                f"`{sent.qualname}` differs between the two sides in {instances.listed(left)}, and the "
                f"objects now use the receiver's: move `{sent.variable}` by name to bring the sender's."
            )

    def _give_name(self, entry: _ArrivedClass, set_names: set[str]) -> None:
        cls, name = entry.cls, entry.sent.qualname
        if entry.sent.module != "__main__" or not name.isidentifier():
            return
        present = self._namespace.get(name)
        if present is cls:
            if name in self._assigned:
                classes.origin_of(cls).asked_for = True
        elif name in set_names or (name in self._namespace and not self._may_replace(present, entry)):
            return
        elif present is not None and classes.origin_of(present).asked_for:
            self._notices.append(f"`{name}` is now the newer definition, which came with these variables.")
        self._namespace[name] = cls
        if entry.sent.is_current:
            set_names.add(name)

    def _may_replace(self, present: Any, entry: _ArrivedClass) -> bool:
        """Only an untouched copy is replaced, and only by the sender's current definition."""
        if not entry.sent.is_current or not instances.is_redefinition(present, entry.cls):
            return False
        return classes.origin_of(present).received == fingerprint(present)

    def _check_name(self, entry: _ArrivedClass) -> None:
        sent, variable = entry.sent, entry.sent.variable
        if not sent.can_have_a_name or look_up(self._namespace, sent.qualname) is entry.cls:
            return
        if variable in self._assigned and not sent.is_current:
            return  # the notice about old instances covers this
        why, remedy = "could not come along", "make them again"
        if variable in self._namespace:
            why = "is something else there, and stays so"
            if sent.is_current:
                remedy = f"move `{variable}` by name to replace it, or rename one"
        self._notices.append(
            f"Objects of a class `{sent.qualname}` have arrived, but `{variable}` {why}. They keep their own "
            f"code, and cannot be pickled: {remedy}."
        )
