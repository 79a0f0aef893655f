"""Pickles a class by value, with what cloudpickle leaves out, and recognises it again in any process."""

from __future__ import annotations

import dataclasses
import enum
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ezpz_nb.state.digests import Fingerprint

Frame = tuple[Callable[..., type], tuple[Any, ...], str]  # makes the class, still without its attributes
Content = tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]  # gives it those
# dataclasses recognises its markers, such as MISSING, by identity. So they must not be copied.
MARKERS = {
    id(each): name for name, each in vars(dataclasses).items() if type(each).__module__ == "dataclasses"
}


@dataclasses.dataclass
class Origin:
    token: str  # a class and its copies in other processes share it
    received: Fingerprint | None = None  # for a copy, the digests of its attributes as they arrived
    asked_for: bool = False  # the user has pushed or pulled it by name


class Parts(NamedTuple):
    frame: Frame
    content: Content  # pickled after the frame, since it may refer to the class


_origins: weakref.WeakKeyDictionary[type, Origin] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def origin_of(cls: type) -> Origin:
    if cls not in _origins:
        register(cls, Origin(uuid.uuid4().hex))
    return _origins[cls]


def stored_origin(cls: type) -> tuple[Any, ...] | None:
    """Return the second argument of `restore`."""
    return dataclasses.astuple(_origins[cls]) if cls in _origins else None


def register(cls: type, origin: Origin) -> None:
    _by_token[_origins.setdefault(cls, origin).token] = cls


def adopt(cls: type, token: str) -> None:
    """Make it the class that this token finds."""
    origin_of(cls).token = token
    _by_token[token] = cls


def find(token: str) -> type | None:
    return _by_token.get(token)


def take_apart(cls: Any, reduced: Any, is_tracked: bool) -> Parts | None:
    """`reduced` is what cloudpickle has made of the class. Return None if the class goes by name.

    If it is tracked, cloudpickle overwrites the class in a process that has it already.
    """
    if reduced is NotImplemented or len(reduced) < 6:
        return None
    make, (*arguments, tracker, extra), (attributes, _), _, _, set_attributes = reduced
    member_attributes = {}
    if issubclass(cls, enum.Enum):
        arguments[3] = {name: member.value for name, member in cls.__members__.items()}  # with the aliases
        attributes = {name: each for name, each in attributes.items() if name not in cls.__members__}
        # An enum's __init__ sets these, and the frame has no __init__ yet when it makes the members.
        for member in cls:
            public = {name: each for name, each in vars(member).items() if not name.startswith("_")}
            member_attributes[member.name] = public
    else:
        bases, body = arguments[2], {**arguments[3], "__module__": cls.__module__}
        body.pop("__slots__", None)
        if _has_slots(cls) and NamedTuple not in bases:  # NamedTuple sets __slots__ itself
            body["__slots__"] = cls.__slots__
        arguments[3] = body
    frame = (make, (*arguments, tracker if is_tracked else None, extra), cls.__qualname__)
    return Parts(frame, (set_attributes, attributes, member_attributes))


def _has_slots(cls: Any) -> bool:
    """A class that plain cloudpickle has copied has `__slots__`, but not the slots that they name."""
    if "__slots__" not in vars(cls):
        return False
    slots = [cls.__slots__] if isinstance(cls.__slots__, str) else cls.__slots__
    return all(name in vars(cls) or name.startswith("__") for name in slots)


def build(frame: Frame) -> type:
    make, arguments, qualname = frame
    cls = make(*arguments)
    cls.__qualname__ = qualname
    return cls


def restore(frame: Frame, origin: tuple[Any, ...] | None) -> type:
    cls = build(frame)
    if origin:
        register(cls, Origin(*origin))
    return cls


def fill(cls: Any, content: Content) -> None:
    set_attributes, attributes, member_attributes = content
    set_attributes(cls, (attributes, {}))
    for name, own in member_attributes.items():
        vars(cls[name]).update(own)


def reduce_marker(value: Any) -> Any:
    return getattr, (dataclasses, MARKERS[id(value)])
