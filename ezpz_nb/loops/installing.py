"""Connects the tracker to rewritten code, to torch and to the trainers."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import wrapt

from ezpz_nb.compat import c10d
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.frameworks import data_loaders, trainers
from ezpz_nb.loops.hooks import hooks
from ezpz_nb.loops.tracker import Tracker, tracker


def install() -> None:
    for name in [
        "enter",
        "innermost",
        "reenter",
        "iterate",
        "iterate_again",
        "exhausted",
        "top",
        "fetched",
        "recording",
    ]:
        setattr(hooks, name, getattr(tracker, name))
    trainers.loops = tracker
    data_loaders.install()
    data_loaders.on_reuse.append(tracker.drop_marks)
    os.register_at_fork(after_in_child=tracker.end)
    _watch_backward()
    c10d.after_collectives(tracker.note_collective)


def _watch_backward() -> None:
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*arguments: Any, **options: Any) -> Any:
        tracker.begin_backward(*arguments, **options)
        has_finished = False
        try:
            result = pass_on(original, *arguments, **options)
            has_finished = True
            return result
        finally:
            tracker.end_backward(has_finished)

    def hide_from_compiler(_: Any) -> None:
        for name in ("begin_backward", "end_backward"):
            setattr(Tracker, name, torch.compiler.disable(getattr(Tracker, name)))

    torch.autograd.backward = backward
    wrapt.register_post_import_hook(hide_from_compiler, "torch._dynamo")
