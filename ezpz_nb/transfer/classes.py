"""Pickles a class by value, with what cloudpickle leaves out, and knows it again in any process.

Snapshots refer to `restore` and `fill` by name.
"""

from __future__ import annotations

import dataclasses
import enum
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ezpz_nb.transfer.fingerprints import Fingerprint

Frame = tuple[Callable[..., type], tuple[Any, ...], str]
Content = tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]
# dataclasses tells fields and their defaults by the identity of these, such as MISSING.
MARKERS = {
    id(each): name for name, each in vars(dataclasses).items() if type(each).__module__ == "dataclasses"
}


@dataclasses.dataclass
class Origin:
    token: str  # a class and its copies share it
    received: dict[str, str] | None = None  # for a copy, the digests of its attributes as they came
    asked_for: bool = False  # the user has moved it by name


class Parts(NamedTuple):
    frame: Frame  # for `build`
    content: Content  # for `fill`, which comes later, since the content may refer to the class


class Description(NamedTuple):
    """What a receiver needs to tell whether it has the class already."""

    token: str
    module: str
    qualname: str
    bases: tuple[type, ...]
    fingerprint: Fingerprint
    is_current: bool  # the sender has it under its name


_origins: weakref.WeakKeyDictionary[type, Origin] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def origin_of(cls: type) -> Origin:
    if cls not in _origins:
        register(cls, Origin(uuid.uuid4().hex))
    return _origins[cls]


def register(cls: type, origin: Origin) -> None:
    _by_token[_origins.setdefault(cls, origin).token] = cls


def adopt(cls: type, token: str) -> None:
    """Make it the class that this token finds."""
    origin_of(cls).token = token
    _by_token[token] = cls


def find(token: str) -> type | None:
    return _by_token.get(token)


def take_apart(cls: Any, reduced: Any, tracked: bool = False) -> Parts | None:
    """`reduced` is cloudpickle's. Return None for anything but a class that goes by value.

    If it is `tracked`, cloudpickle overwrites the class in a process that has it already.
    """
    if not issubclass(type(cls), type) or reduced is NotImplemented or len(reduced) < 6:
        return None
    make, (*arguments, tracker, extra), (attributes, _), _, _, setter = reduced
    members = {}
    if issubclass(cls, enum.Enum):
        arguments[3] = {name: member.value for name, member in cls.__members__.items()}  # with aliases
        attributes = {name: each for name, each in attributes.items() if name not in cls.__members__}
        # These come from an __init__ that the frame lacks.
        members = {m.name: {k: v for k, v in vars(m).items() if not k.startswith("_")} for m in cls}
    else:
        arguments[3] = {**arguments[3], "__module__": cls.__module__}
        arguments[3].pop("__slots__", None)
        if _has_slots(cls) and NamedTuple not in arguments[2]:  # which sets them itself
            arguments[3]["__slots__"] = cls.__slots__
    frame = (make, (*arguments, tracker if tracked else None, extra), cls.__qualname__)
    return Parts(frame, (setter, attributes, members))


def _has_slots(cls: Any) -> bool:
    """cloudpickle's own copy of a class has `__slots__`, but not the slots."""
    if "__slots__" not in vars(cls):
        return False
    slots = [cls.__slots__] if isinstance(cls.__slots__, str) else cls.__slots__
    return all(name in vars(cls) or name.startswith("__") for name in slots)


def build(frame: Frame) -> type:
    make, arguments, qualname = frame
    cls = make(*arguments)
    cls.__qualname__ = qualname
    return cls


def fill(cls: Any, content: Content) -> None:
    setter, attributes, members = content
    setter(cls, (attributes, {}))
    for name, extras in members.items():
        vars(cls[name]).update(extras)


def reduce_marker(value: Any) -> Any:
    return (getattr, (dataclasses, MARKERS[id(value)])) if id(value) in MARKERS else NotImplemented


def reduce_stored(value: Any, reduced: Any) -> Any:
    """Improve on cloudpickle's `reduced` for a snapshot, in which a moved class keeps its origin."""
    if not (parts := take_apart(value, reduced, tracked=True)):
        return reduce_marker(value) if reduced is NotImplemented else reduced
    origin = dataclasses.astuple(_origins[value]) if value in _origins else None
    return restore, (parts.frame, origin), parts.content, None, None, fill


def restore(frame: Frame, origin: tuple[Any, ...] | None) -> type:
    cls = build(frame)
    if origin:
        register(cls, Origin(*origin))
    return cls
