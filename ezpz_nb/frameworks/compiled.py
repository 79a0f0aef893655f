"""What `torch.compile` returns. It is pickled as the call that made it, of which torch has no record."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from ezpz_nb.compat.abilities import UNWRAP
from ezpz_nb.compat.spellings import COMPILED_CALL_FILE
from ezpz_nb.frameworks.base import ModelAdapter
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.state import rebuilding
from ezpz_nb.state.walking import is_a

_RECORD = "ezpz_nb_compiled"  # an attribute of the result: its id, and the arguments of the call
_COMPILED_CALL = "_compiled_call_impl"  # `Module.compile()` sets this attribute


@register
class Compiled(ModelAdapter):
    package = "torch._dynamo"
    class_name = "OptimizedModule"
    inner_name = "_orig_mod"
    attribute_prefixes = (_COMPILED_CALL,)
    is_distributed = False
    is_tracked = False

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        if with_recovery:
            _record_calls()

    def check_can_unwrap(self) -> None:
        UNWRAP.require()

    def reduce(self) -> Any:
        return _reduce_recorded(self.item)

    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        if type(value) is types.FunctionType:
            return _reduce_function(value)
        if is_a(value, torch.nn.Module) and vars(value).get(_COMPILED_CALL):  # Module.__getstate__ drops it
            return rebuilding.new, (type(value),), vars(value), None, None, rebuilding.fill_dict
        return NotImplemented


def plain_name(name: str) -> str:
    """Return a parameter's name as it would be if no part of the model were compiled."""
    return name.replace(f"{Compiled.inner_name}.", "")


def _record_calls() -> None:
    original = torch.compile

    @functools.wraps(original)
    def recording(model: Any = None, **options: Any) -> Any:
        result = original(model, **options)
        if model is not None and result is not model:
            vars(result)[_RECORD] = (id(result), model, options)
        return result

    torch.compile = recording


def _has_record(value: Any) -> bool:
    # functools.wraps copies the record to other functions, which the id tells apart.
    return _RECORD in vars(value) and vars(value)[_RECORD][0] == id(value)


def _reduce_function(function: types.FunctionType) -> Any:
    attributes = vars(function)
    is_from_compiler = (
        function.__code__.co_filename.endswith(COMPILED_CALL_FILE) and "__wrapped__" in attributes
    )
    if _has_record(function):
        return _reduce_recorded(function)
    if not is_from_compiler:
        return NotImplemented
    if any(name.endswith("dynamo_disable") for name in attributes):
        return torch.compiler.disable, (attributes["__wrapped__"],)
    return _reduce_recorded(function)


def _reduce_recorded(value: Any) -> Any:
    if not _has_record(value):
        raise TypeError(
            "it holds a compiled object that torch.compile did not return on a rank: "
            "compile the original again"
        )
    _, model, options = vars(value)[_RECORD]
    state = {name: each for name, each in vars(value).items() if "hook" in name or name == "training"}
    return compile_again, (model, options), state, None, None, rebuilding.fill_dict


def compile_again(model: Any, options: dict[str, Any]) -> Any:
    return torch.compile(model, **options)
