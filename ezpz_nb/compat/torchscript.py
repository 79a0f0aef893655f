"""Takes scripted and traced modules and functions apart for pickling, and puts them together again.

The code goes into an archive of `torch.jit.save`. The parameters and buffers stay out of that and are pickled
as usual, so that they remain the very objects which an optimizer or another model holds.
"""

from __future__ import annotations

import copy
import io
import re
import typing
import warnings
from typing import Any

import torch

from ezpz_nb.compat.abilities import SAVE_SCRIPTED

_SET_BY_LOADING = ("_c", "_concrete_type", "_initializing")
_CLASS_NUMBER = re.compile(r"___torch_mangle_\d+\.")  # it depends on what else the process has compiled


def settings_of(module: Any) -> dict[str, Any]:
    """Return a module's own attributes, and the code and constants of its methods, but not its layers."""
    compiled = module._c
    found = dict(torch._C._jit_debug_module_iterators(compiled)["named_attributes"])  # type: ignore[attr-defined]
    for name, _ in (*_tensors_of(compiled), *torch._C.ModuleDict(compiled).items()):
        found.pop(name, None)
    for name in compiled._method_names():
        code, constants = compiled._get_method(name).code_with_constants
        found[name] = {"code": _CLASS_NUMBER.sub("", code), "constants": list(constants.values())}
    return found


def take_module_apart(module: Any) -> tuple[bytes, dict[str, dict[str, Any]]]:
    """Return the argument of `load`, and the second argument of `fill_module`."""
    SAVE_SCRIPTED.require()
    of_every_module = {*vars(torch.nn.Module()), *_SET_BY_LOADING}
    attributes_by_path = {}
    for path, each in module.named_modules(remove_duplicate=False):
        attributes = {}
        if isinstance(each, torch.jit.RecursiveScriptModule):
            in_python = without_compiled_methods(vars(each))
            attributes = {name: value for name, value in in_python.items() if name not in of_every_module}
        attributes_by_path[path] = {**attributes, **dict(_tensors_of(each._c))}
    return _without_tensors(module._c).save_to_buffer(), attributes_by_path


def without_compiled_methods(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module looks these up again when they are used."""
    return {
        name: each
        for name, each in attributes.items()
        if not isinstance(each, (torch.ScriptMethod, property))
    }


def _tensors_of(compiled: Any) -> list[tuple[str, Any]]:
    parameters: Any = torch._C.ParameterDict(compiled)
    buffers: Any = torch._C.BufferDict(compiled)
    return [*parameters.items(), *buffers.items()]


def _without_tensors(compiled: Any) -> Any:
    """Return a copy with empty tensors. The module itself is not touched, since it may be running."""
    hollow = copy.copy(compiled)
    for name, _ in _tensors_of(compiled):
        hollow.setattr(name, torch.empty(0, device="cpu"))
    for name, child in torch._C.ModuleDict(compiled).items():
        hollow.setattr(name, _without_tensors(child))
    return hollow


def load(archive: bytes) -> Any:
    SAVE_SCRIPTED.require()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated, which its user has been told
        return torch.jit._serialization.load(io.BytesIO(archive))  # newer releases lack `torch.jit.load`


def fill_module(module: Any, attributes_by_path: dict[str, dict[str, Any]]) -> None:
    for path, each in module.named_modules(remove_duplicate=False):
        for name, value in attributes_by_path[path].items():
            if each._c.hasattr(name):
                each._c.setattr(name, value)
            else:
                vars(each)[name] = value


def take_function_apart(function: Any) -> tuple[bytes, str]:
    """Return the arguments of `make_function`."""
    SAVE_SCRIPTED.require()
    return function.save_to_buffer(), function.code.partition(":\n")[0]


def make_function(archive: bytes, signature: str) -> Any:
    """The archive loads as a module, which other scripted code could not call.

    So a function is compiled that has the original's signature, with its defaults, and calls that graph.
    """
    module = load(archive)
    graph = module.inlined_graph
    graph.eraseInput(0)  # the module itself
    body = torch._C._create_function_from_graph("body", graph)
    arguments = ", ".join(argument.name for argument in module.forward.schema.arguments[1:])
    tree = torch._C._parse_source_def(f"{signature}:\n  return loaded_body({arguments})\n")
    names: Any = {**vars(typing), "Tensor": torch.Tensor, "torch": torch, "loaded_body": body}
    function = torch._C._jit_script_compile(f"__torch__.{tree.name().name}", tree, names.get, {})
    torch._C._jit_pass_inline(function.graph)  # a call would not keep `body` alive
    return function
