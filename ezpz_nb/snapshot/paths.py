"""The steps by which one value holds another. A path of them finds the same place in another process."""

from __future__ import annotations

import collections
import functools
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.frameworks.lookup import attribute_prefixes
from ezpz_nb.frameworks.parameters import is_constructed
from ezpz_nb.state import code, walking
from ezpz_nb.state.walking import is_a
from ezpz_nb.system.imports import is_users

# The kinds of steps. Snapshots store them.
KEY, ATTRIBUTE, SUBMODULE, CLOSURE, GLOBAL = "key", "attribute", "submodule", "closure", "global"
Step = tuple[str, Any]  # its kind, and a name, a key or an index
Path = tuple[Step, ...]
Children = list[tuple[Step, Any]]

SEQUENCES = (list, tuple, collections.deque)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
# Through the objects of these packages, nearly any object leads to all others in the process.
_LEAD_EVERYWHERE = tuple(
    f"{package}."
    for package in (
        *("IPython", "ipykernel", "ipywidgets", "logging", "threading", "asyncio", "multiprocessing"),
        *("ezpz_nb.engine", "ezpz_nb.history", "torch.distributed"),
    )
)


def children(value: Any) -> Children:
    """Return what a value holds under a name, a key or an index. None of the user's code is run."""
    kind = type(value)
    if issubclass(kind, dict):
        return [((KEY, key), each) for key, each in list(dict.items(value)) if type(key) in (int, str)]
    for sequence in SEQUENCES:
        if issubclass(kind, sequence):
            return [((KEY, index), each) for index, each in enumerate(list(sequence.__iter__(value)))]
    if issubclass(kind, torch.nn.Module):
        return _submodules_attributes(value)
    if kind is types.FunctionType:
        return [] if code.is_importable(value) else _read_by(value)
    if kind is types.MethodType:
        return _attributes(value, ("__func__", "__self__"))
    if kind is functools.partial:
        return _attributes(value, ("func", "args", "keywords"))
    if is_kind(value, "tqdm", "tqdm"):  # all else in a bar differs between ranks
        return [((ATTRIBUTE, "iterable"), vars(value).get("iterable"))]
    if issubclass(kind, (type, types.ModuleType, torch.Tensor, *weakref.ProxyTypes)) or is_opaque(value):
        return []
    found = [((ATTRIBUTE, name), each) for name, each in walking.attributes_of(value).items()]
    return found + _slots(value)


def is_opaque(value: Any) -> bool:
    """Whether it is a library's machinery, whose contents are no state of the user's."""
    package = f"{type(value).__module__}."
    is_loaders_iterator = package.startswith("torch.utils.data.") and hasattr(type(value), "__next__")
    return package.startswith(_LEAD_EVERYWHERE) or is_loaders_iterator


def is_users_object(value: Any) -> bool:
    """Whether a cell, a script or a module of the user's has defined its class, or a base of that."""
    return any(_is_users_module(str(base.__module__)) for base in type(value).__mro__)


def _is_users_module(name: str) -> bool:
    return not name.startswith(("torch.", "builtins")) and is_users(sys.modules.get(name))


def _attributes(value: Any, names: Iterable[str]) -> Children:
    return [((ATTRIBUTE, name), getattr(value, name)) for name in names]


def _slots(value: Any) -> Children:
    found = []
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found.append(((ATTRIBUTE, name), slot.__get__(value)))
                except AttributeError:  # it has not been set
                    continue
    return found


def _submodules_attributes(model: torch.nn.Module) -> Children:
    """Return the attributes of the user's own modules in a model, apart from its tensors and modules."""
    if not is_constructed(model):
        return []
    prefixes = attribute_prefixes()
    found = []
    for path, module in _users_modules(model).items():
        for name, each in list(vars(module).items()):
            is_torchs = name in _OF_EVERY_MODULE or name.startswith(prefixes)
            if not is_torchs and not is_a(each, torch.Tensor):
                found.append(((SUBMODULE, f"{path}.{name}" if path else name), each))
    return found


def _users_modules(model: torch.nn.Module) -> dict[str, Any]:
    verdicts: dict[int, bool] = {}  # by the id of a class, since a model has few of them
    found = {}
    for path, module in frameworks.named_modules(model):
        if id(type(module)) not in verdicts:
            verdicts[id(type(module))] = is_users_object(module)
        if verdicts[id(type(module))]:
            found[path] = module
    return found


def _read_by(function: types.FunctionType) -> Children:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    found = [((CLOSURE, name), each) for name, cell in cells for each in code.cell_contents(cell)]
    found += [each for each in _attributes(function, ("__defaults__", "__kwdefaults__")) if each[1]]
    # The functions of a script read the script's globals, and not the cells' variables.
    scope = function.__globals__
    if "__file__" in scope and "get_ipython" not in scope and scope.get("__name__", "__main__") == "__main__":
        names = code.names_in(function)
        found += [((GLOBAL, name), scope[name]) for name in sorted(names & scope.keys())]
    return found


def get(holder: Any, step: Step) -> Any:
    """Raise LookupError if there is nothing at that step."""
    kind, key = step
    if kind == KEY and type(holder) in (dict, *SEQUENCES):
        return dict.__getitem__(holder, key) if type(holder) is dict else holder[int(key)]
    return dict(children(holder))[step]


def put(holder: Any, step: Step, value: Any) -> None:
    kind, key = step
    if kind == KEY:
        holder[key] = value
    elif kind == GLOBAL:
        holder.__globals__[key] = value
    elif kind == CLOSURE:
        holder.__closure__[holder.__code__.co_freevars.index(key)].cell_contents = value
    elif kind == SUBMODULE:
        path, _, name = key.rpartition(".")
        vars(_users_modules(holder)[path])[name] = value
    else:
        object.__setattr__(holder, key, value)


def can_put(holder: Any, step: Step) -> bool:
    kind, key = step
    if kind == KEY:
        is_sequence = is_a(holder, (list, collections.deque))
        return is_a(holder, dict) or (is_sequence and type(key) is int and key < len(holder))
    if kind == SUBMODULE:
        return is_a(holder, torch.nn.Module) and key.rpartition(".")[0] in _users_modules(holder)
    if kind == ATTRIBUTE and is_a(holder, (types.MethodType, functools.partial, torch.nn.Module)):
        return False
    is_new_attribute = kind == ATTRIBUTE and walking.has_attributes(type(holder))
    return is_new_attribute or step in dict(children(holder))


def follow(namespace: Mapping[str, Any], path: Path) -> list[Any]:
    """Return the namespace and every value along a path that begins with a variable, as far as there are."""
    found: list[Any] = [namespace]
    try:
        for step in path:
            found.append(get(found[-1], step))
    except (LookupError, ValueError):
        pass
    return found


def of_variable(name: str) -> Path:
    return ((KEY, name),)


def from_json(path: Iterable[Iterable[Any]]) -> Path:
    return tuple((kind, key) for kind, key in path)


def dotted(path: Path) -> str:
    """Spell a path as torch spells the name of a parameter, such as `layers.0.weight`."""
    return ".".join(str(key) for _, key in path)


def is_public(path: Path) -> bool:
    """Whether it passes through no private attribute."""
    names = (key.rpartition(".")[2] for kind, key in path if kind in (ATTRIBUTE, SUBMODULE))
    return not any(name.startswith("_") for name in names)


def is_direct(path: Path) -> bool:
    """Whether it has only keys and public attributes, and leads into no model or function."""
    return all(kind in (KEY, ATTRIBUTE) for kind, _ in path) and is_public(path)
