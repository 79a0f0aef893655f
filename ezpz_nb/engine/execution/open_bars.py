"""Keeps a progress bar that its cell left open out of later cells, until its loop goes on.

A cut-off loop is kept for %ezpz_resume, and its bar with it. tqdm would draw that bar again from its monitor
thread, around `tqdm.write` and when it is collected, and would nest new bars below it. Rich would go on
drawing it ten times a second.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


class OpenBars:
    def __init__(self) -> None:
        self._run = ""  # the id of the latest cell's run, which stays the same when the cell is resumed
        # tqdm's hidden bars with their runs. The key is the bar's id, since the garbage collector clears
        # weak references before it closes a bar.
        self._hidden: dict[int, tuple[weakref.ref[Any], str]] = {}
        # Rich's live displays: those that this cell has started, and the stopped ones with their runs.
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stopped: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        wrapt.register_post_import_hook(self._patch_tqdm, "tqdm.std")
        wrapt.register_post_import_hook(self._patch_rich, "rich.live")

    def begin_cell(self, run: str) -> None:
        self._hide_tqdm_bars()  # a repair or a restore may have made new ones
        self._run = run
        self._started.clear()

    def show_again(self) -> None:
        """Draw the bars that this run left open, outer ones first."""
        bars = [reference() for reference, owner in list(self._hidden.values()) if owner == self._run]
        for bar in sorted((bar for bar in bars if bar is not None), key=lambda bar: bar.start_t):
            with contextlib.suppress(Exception):  # drawing runs the user's code
                bar.refresh()
        for live, owner in list(self._stopped.items()):
            if owner == self._run:
                with contextlib.suppress(Exception):
                    live.start(refresh=True)

    def end_cell(self, has_failed: bool) -> None:
        self._hide_tqdm_bars()
        if not has_failed:  # a live display that still runs is meant to
            return
        for live in list(self._started):
            if live.is_started:
                self._stopped[live] = self._run
                with contextlib.suppress(Exception):
                    live.stop()

    def _hide_tqdm_bars(self) -> None:
        tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        if tqdm is None or not tqdm._instances:
            return
        with tqdm.get_lock():
            for bar in list(tqdm._instances):
                is_text = hasattr(bar, "sp") and hasattr(bar, "start_t")
                if is_text and bar.fp in (sys.stdout, sys.stderr):
                    tqdm._instances.remove(bar)
                    self._hidden[id(bar)] = weakref.ref(bar), self._run

    def _patch_tqdm(self, std: ModuleType) -> None:
        def display(draw: Callable[..., Any], bar: Any, arguments: Any, options: Any) -> Any:
            if self._hidden.pop(id(bar), None):  # it is in use again
                with bar.get_lock():
                    has_own_position = bar.pos < 0
                    if not has_own_position and any(
                        getattr(each, "pos", None) == bar.pos for each in bar._instances
                    ):
                        bar.pos = bar._get_free_pos(bar)
                    bar._instances.add(bar)
            return draw(*arguments, **options)

        def close(close_and_draw: Callable[..., Any], bar: Any, arguments: Any, options: Any) -> Any:
            if self._hidden.pop(id(bar), None):
                bar.disable = True  # to tqdm, it is closed already
            return close_and_draw(*arguments, **options)

        wrapt.wrap_function_wrapper(std.tqdm, "display", display)
        wrapt.wrap_function_wrapper(std.tqdm, "close", close)

    def _patch_rich(self, module: ModuleType) -> None:
        def start(start_live: Callable[..., Any], live: Any, arguments: Any, options: Any) -> Any:
            self._started.add(live)
            try:
                return start_live(*arguments, **options)
            finally:
                self._stopped.pop(live, None)

        wrapt.wrap_function_wrapper(module.Live, "start", start)
        # The thread that counts the items of `track` would end for good on seeing its display stopped.
        module.Live.is_started = property(lambda live: live._started or live in self._stopped)
