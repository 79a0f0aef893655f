"""Copies the locals of the user's functions in a forward pass, for debugging a NaN in its backward pass.

The frames themselves would show each local as the function left it, and would keep all tensors alive.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from ezpz_nb.state.tensors import has_memory, is_plain
from ezpz_nb.state.walking import is_a, is_atom

_MOST_BYTES = 256 * 10**6  # of the latest tensors. Others remain only while something else refers to them.
_LEAST_BYTES = 10_000  # that a tensor counts for, which bounds their number
_MOST_FRAMES = 20_000
_MOST_ITEMS = 32  # of a list, tuple or dict that is copied
_DEPTH = 2
_SMALL = (torch.dtype, torch.device, torch.Size, slice, range)


class _Local:
    """A value that may be gone when the debugger wants it."""

    def __init__(self, value: Any) -> None:
        self.kind = type(value).__name__
        self.alias: torch.Tensor | None = None  # shares a tensor's memory, but does not keep its graph alive
        self.reference: weakref.ref[Any] | None = None
        with contextlib.suppress(TypeError):
            self.reference = weakref.ref(value)

    def get(self) -> Any:
        value = self.reference() if self.reference else None
        value = self.alias if value is None else value
        if value is None or (is_a(value, torch.Tensor) and not has_memory(value)):
            return self
        return value

    def __repr__(self) -> str:
        return f"<a {self.kind} that was not kept>"


def _restored(value: Any) -> Any:
    kind = type(value)
    if kind is _Local:
        return value.get()
    if kind is dict:
        return {key: _restored(each) for key, each in value.items()}
    return kind(map(_restored, value)) if kind is list or kind is tuple else value


@dataclass
class ForwardFrame:
    code: CodeType
    line: int
    globals: dict[str, Any]
    locals: dict[str, Any]

    def as_traceback(self) -> TracebackType | None:
        """Return an entry whose frame has this one's place and variables."""
        first_line = min(self.code.co_firstlineno, self.line)
        gap = "\n" * (self.line - first_line) or "; "
        source = f"[]{gap}1 / 0"  # Python 3.9 counts lines from the first statement
        code = compile(source, self.code.co_filename, "exec")
        code = code.replace(co_name=self.code.co_name, co_firstlineno=first_line)
        is_function = self.code.co_flags & inspect.CO_OPTIMIZED
        try:
            exec(code, self.globals, _restored(self.locals) if is_function else self.globals)
        except ZeroDivisionError as error:
            return error.__traceback__ and error.__traceback__.tb_next
        return None


class ForwardFrames:
    def __init__(self) -> None:
        self._frames: collections.deque[ForwardFrame] = collections.deque()
        self._tensors: collections.deque[tuple[int, _Local, int]] = collections.deque()  # with ids and sizes
        self._by_id: dict[int, _Local] = {}
        self._bytes = 0

    def copy(self, frame: FrameType) -> ForwardFrame:
        copied = {}
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # at the top of a cell, all variables are global
            copied = {name: self._copy(value, _DEPTH) for name, value in list(frame.f_locals.items())}
        self._frames.append(ForwardFrame(frame.f_code, frame.f_lineno, frame.f_globals, copied))
        if len(self._frames) > _MOST_FRAMES:
            self._frames.popleft().locals = {}
        return self._frames[-1]

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if is_atom(value) or is_a(value, _SMALL):
            return value
        if kind is torch.nn.Parameter:  # a model cannot swap a parameter that has a weak reference
            local = _Local(None)
            local.kind, local.alias = kind.__name__, value
            return local
        if kind is torch.Tensor:
            return self._tensor(value)
        if depth and (kind is list or kind is tuple) and len(value) <= _MOST_ITEMS:
            return kind(self._copy(each, depth - 1) for each in value)
        if depth and kind is dict and len(value) <= _MOST_ITEMS and all(map(is_atom, value)):
            return {key: self._copy(each, depth - 1) for key, each in value.items()}
        return _Local(value)

    def _tensor(self, tensor: torch.Tensor) -> _Local:
        local = self._by_id.get(id(tensor))
        if local is not None and local.reference is not None and local.reference() is tensor:
            return local
        local = _Local(tensor)
        if is_plain(tensor) and (size := max(tensor.untyped_storage().nbytes(), _LEAST_BYTES)) <= _MOST_BYTES:
            with torch.no_grad():
                local.alias = tensor.detach()
            self._by_id[id(tensor)] = local
            self._tensors.append((id(tensor), local, size))
            self._bytes += size
        while self._bytes > _MOST_BYTES:
            key, oldest, size = self._tensors.popleft()
            oldest.alias = None
            self._bytes -= size
            if self._by_id.get(key) is oldest:
                del self._by_id[key]
        return local
