"""Facts about functions and classes: where they can be found, what they read, and what they consist of."""

from __future__ import annotations

import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ezpz_nb.state.walking import is_a

CachedFunction = type(functools.lru_cache(len))
_CODE_FIELDS = "code consts names varnames freevars argcount posonlyargcount kwonlyargcount exceptiontable"
# Python sets these itself. The __doc__ of a dataclass may hold addresses.
_AUTOMATIC_ATTRIBUTES = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"}
)


class Forms:
    """A rank compiles the user's loops with hooks in them. Pickles and digests are of the plain code."""

    def __init__(self) -> None:
        self.plain: Callable[[types.CodeType], types.CodeType] = lambda code: code
        self.tracked: Callable[[types.CodeType], types.CodeType] = lambda code: code


forms = Forms()


def look_up(namespace: Mapping[str, Any], qualname: str) -> Any:
    """Return what pickle would find under that name, or None."""
    first, *rest = qualname.split(".")
    found = namespace.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def imported_namesake(item: Any) -> Any:
    """Return what an import finds under the name of a function or class, or None."""
    module = sys.modules.get(item.__module__)
    if module is None or item.__module__ == "__main__":
        return None
    first, _, rest = item.__qualname__.partition(".")
    outermost = getattr(module, first, None)  # a module's own __getattr__ may supply it
    return look_up({first: outermost}, item.__qualname__) if rest else outermost


def is_importable(item: Any) -> bool:
    """Whether another process finds this very function or class by its name."""
    if (
        is_a(item, type) and item.__module__ == "builtins"
    ):  # some, such as that of methods, have no name there
        return True
    return imported_namesake(item) is item


def is_from_cells(value: Any) -> bool:
    """Whether it is a function or a class that a cell, or the script that is running, has defined."""
    if is_a(value, type):
        return vars(value).get("__module__") == "__main__"
    return is_a(value, (types.FunctionType, CachedFunction)) and value.__module__ == "__main__"


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code, and that of all functions, classes and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the globals that it reads. The body of a class reads them with LOAD_NAME."""
    for each in nested_code(forms.plain(code)):
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval


def names_in(function: types.FunctionType) -> set[str]:
    """Return the names of all globals and attributes that it uses."""
    return {name for code in nested_code(forms.plain(function.__code__)) for name in code.co_names}


def globals_read_by(function: types.FunctionType) -> dict[str, Any]:
    present = function.__globals__
    return {name: present[name] for name in global_names(function.__code__) if name in present}


def submodules_read_by(function: types.FunctionType) -> list[types.ModuleType]:
    """`import a.b` binds only `a`, so another process has to be told to import `a.b` too."""
    names = names_in(function)
    values: list[Any] = [function.__globals__.get(name) for name in sorted(names)]
    values += [value for cell in function.__closure__ or () for value in cell_contents(cell)]
    packages = [value.__name__ for value in values if is_a(value, types.ModuleType)]
    submodules = []
    while packages:
        package = packages.pop()
        found = [f"{package}.{name}" for name in sorted(names) if sys.modules.get(f"{package}.{name}")]
        submodules += found
        packages += found
    return [sys.modules[name] for name in submodules]


def cell_contents(cell: types.CellType) -> list[Any]:
    """Return the value of a closure's variable in a list, which is empty if the variable is not set."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def parts_of_code(value: Any) -> Any:
    """Return what decides the behaviour of a function, or of a piece of one. For other values it is None."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
    if kind is types.CodeType:
        plain = forms.plain(value)
        return [getattr(plain, f"co_{field}", None) for field in _CODE_FIELDS.split()]
    if kind is types.CellType:
        return cell_contents(value)
    if kind is CachedFunction:
        return [value.__wrapped__]
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, (classmethod, staticmethod)):
        return value.__func__, None
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    return None


def is_hooked(method: Any) -> bool:
    """torch and a rank wrap methods such as an optimizer's `step` when a class gets its first instance."""
    marks = vars(method) if type(method) is types.FunctionType else {}
    return "__wrapped__" in marks and ("hooked" in marks or "ezpz_nb_hook" in marks)


def _without_hooks(cls: type) -> dict[str, Any]:
    attributes = {}
    for name, value in vars(cls).items():
        while is_hooked(value):
            value = value.__wrapped__
        attributes[name] = value
    return attributes


def own_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes that its definition, or the user since then, has given to a class."""
    inherited: dict[str, Any] = {}
    for base in reversed(cls.__mro__[1:]):
        inherited.update(_without_hooks(base))
    found = {}
    for name, value in _without_hooks(cls).items():
        is_inherited = name in inherited and inherited[name] is value  # cloudpickle leaves those out
        is_empty_default = name == "__annotations__" and not value  # it appears when it is first read
        if name not in _AUTOMATIC_ATTRIBUTES and not is_inherited and not is_empty_default:
            found[name] = value
    if issubclass(cls, enum.Enum):
        members = {name: member.value for name, member in cls.__members__.items()}
        for name in list(found):
            is_private = name.startswith("_") and not name.startswith("__")
            if is_private or name in members or name == "__new__":
                del found[name]
        found["__members__"] = members
    return dict(sorted(found.items()))
