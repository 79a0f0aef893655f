"""Says which of the user's lines and which module an operator runs in.

Modules are read from the stack. Hooks on them would make torch.compile compile again, and stay with it.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

import ezpz_nb
from ezpz_nb import frameworks
from ezpz_nb.compat import dispatch
from ezpz_nb.profile.tensors import census
from ezpz_nb.profile.tensors.census import NamedModules
from ezpz_nb.profile.tensors.ledger import Site
from ezpz_nb.state.walking import is_ipythons
from ezpz_nb.system import imports
from ezpz_nb.views.text import numbered_names

_MODULE_CALL = nn.Module.__call__.__code__
_INTERNAL_FOLDERS = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, ezpz_nb))
_GENERATED_CODE = ("<string>", "<eval_with_key>")
_REMEMBERED_NODES = 1 << 16  # of autograd's graph
_MOST_SEARCHES = 10  # for the model that a new module belongs to; each takes some tens of milliseconds

MainFrames = Callable[[], Sequence[tuple[FrameType, int]]]  # outermost first, each with its line


class Line(NamedTuple):
    """Code objects do not serve as keys, since they are slow to hash and a file may have many alike."""

    file: str
    number: int
    function: str


NO_LINE = Line("", 0, "")


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    is_generated = file.startswith(_GENERATED_CODE) or "torchinductor" in file
    return not (is_generated or file.startswith(_INTERNAL_FOLDERS) or imports.is_library(file))


class Sites:
    def __init__(
        self,
        main_frames: MainFrames,
        variables: Mapping[str, Any],
        on_new_model: Callable[[NamedModules], None],
    ) -> None:
        self.code_of: dict[Line, CodeType] = {}
        self._main_frames = main_frames
        self._variables = variables
        self._searches = 0
        self._on_new_model = on_new_model
        self._main_thread = threading.get_ident()
        self._names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by id: a module need not hash
        self._module_of_node: list[tuple[int, str]] = [(-1, "")] * _REMEMBERED_NODES
        self._latest_node = dispatch.latest_node()
        self._backward_line = (-1, NO_LINE)  # with the number of the backward pass

    def here(self, node: int | None = None) -> Site:
        """`node` is the number of the node that a backward pass is running, if any."""
        line = module_frame = None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (line is None or module_frame is None):
            code = frame.f_code
            if code is _MODULE_CALL:
                module_frame = module_frame or frame
            elif line is None and _is_users(code.co_filename):
                line = self._line(code, frame.f_lineno)
            frame = frame.f_back
        if line is None:
            line = NO_LINE if threading.get_ident() == self._main_thread else self._line_of_backward()
        if module_frame is not None:
            return Site(line, self._name(module_frame))
        if node is None:
            return Site(line, "")
        noted_node, module = self._module_of_node[node % _REMEMBERED_NODES]
        return Site(line, module if noted_node == node else "")

    def has_new_node(self) -> bool:
        """Whether autograd has made a node for the current operator. Each thread numbers its own."""
        return threading.get_ident() == self._main_thread and dispatch.latest_node() != self._latest_node

    def note_node(self, site: Site) -> None:
        """What the new node allocates in the backward pass will count for this module."""
        node = self._latest_node = dispatch.latest_node()
        self._module_of_node[node % _REMEMBERED_NODES] = (node, site.module)

    def add_model(self, model: nn.Module) -> NamedModules:
        """Name its modules, as in `model.blocks.0`."""
        by_path = census.modules_by_path(model)
        title = self._title([module for path, module in by_path if not path])
        named = [(f"{title}.{path}" if path else title, module) for path, module in by_path]
        for name, module in named:
            key = id(module)
            self._names[key] = (weakref.ref(module, functools.partial(self._names.pop, key)), name)
        return named

    def _title(self, wrapped: list[nn.Module]) -> str:
        """`wrapped` is a model with its wrappers. It goes by its variable, or else by its class."""
        for module in wrapped:
            if known := self._names.get(id(module)):
                return known[1]
        ids = set(map(id, wrapped))
        names = [name for name, value in list(self._variables.items()) if id(value) in ids]
        if variable := next((name for name in names if not is_ipythons(name)), None):
            return str(variable)
        adapter = frameworks.model_of(wrapped[-1])
        title = (adapter.original_class() if adapter else type(wrapped[-1])).__name__
        if not _has_parameters(wrapped[0]):
            return title
        taken = {name for _, name in list(self._names.values())}
        return next(name for name in numbered_names(title) if name not in taken)

    def _line(self, code: CodeType, number: int | None) -> Line:
        line = Line(code.co_filename, number or code.co_firstlineno, code.co_name)
        self.code_of[line] = code
        return line

    def _line_of_backward(self) -> Line:
        """On an accelerator, a backward pass has a thread of its own, with none of the user's frames."""
        backward = dispatch.running_backward()
        if backward != self._backward_line[0] or backward == -1:
            frames = [each for each in self._main_frames() if _is_users(each[0].f_code.co_filename)]
            line = self._line(frames[-1][0].f_code, frames[-1][1]) if frames else NO_LINE
            self._backward_line = (backward, line)
        return self._backward_line[1]

    def _name(self, module_frame: FrameType) -> str:
        module = module_frame.f_locals["self"]
        if id(module) not in self._names:
            for called in reversed(_called_modules(module_frame)):
                self._add_if_new(called)
        return self._names[id(module)][1]

    def _add_if_new(self, module: nn.Module) -> None:
        if id(module) not in self._names and self._searches < _MOST_SEARCHES and _has_parameters(module):
            # The model itself may never be called, as when Lightning calls its training_step.
            self._searches += 1
            for model in census.outermost_modules(census.live_objects()):
                if any(each is module for _, each in census.modules_by_path(model)):
                    self._on_new_model(self.add_model(model))
                    break
        if id(module) not in self._names:
            self._on_new_model(self.add_model(module))


def _has_parameters(module: nn.Module) -> bool:
    try:
        return next(nn.Module.parameters(module), None) is not None
    except AttributeError:  # it is half built
        return False


def _called_modules(frame: FrameType | None) -> list[nn.Module]:
    """Innermost first."""
    modules = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules
