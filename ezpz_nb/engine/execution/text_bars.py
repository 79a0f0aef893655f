"""Adapts tqdm to a rank: bars are text by default, and a widget bar's text form outlasts its loop."""

from __future__ import annotations

import contextlib
import html
import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def _default_to_text(autonotebook: ModuleType) -> None:
    std = sys.modules["tqdm.std"]
    vars(autonotebook).update(tqdm=std.tqdm, trange=std.trange)


def _in_one_write(draw: Callable[..., Any], bar: Any, arguments: Any, options: Any) -> Any:
    """Draw a nested bar in one write.

    tqdm moves down, draws and moves up in three. If they are sent apart, the text replaces the outer bar.
    """
    stream = getattr(bar, "fp", None)
    print_status = getattr(bar, "sp", None)
    is_nested = getattr(bar, "pos", 0)
    if not (print_status and is_nested and stream in (sys.stdout, sys.stderr)):
        return draw(*arguments, **options)
    frame = io.StringIO()
    bar.fp = frame
    bar.sp = lambda text: frame.write(f"\r{text or ' '}")
    try:
        return draw(*arguments, **options)
    finally:
        bar.fp = stream
        bar.sp = print_status
        bar.fp.write(frame.getvalue())


def _patch_text_bars(std: ModuleType) -> None:
    for method in ("display", "clear"):
        wrapt.wrap_function_wrapper(std.tqdm, method, _in_one_write)


def _describe(container: Any, pretty: bool = True) -> str:
    # tqdm's own __repr__ needs the iterator, which is gone after the loop, and reads pixels as columns.
    if len(container.children) != 3:
        return super(type(container), container).__repr__()
    left, progress, right = container.children
    if not right.value:  # it has not been drawn yet, and the kernel needs its total
        with contextlib.suppress(AttributeError, ReferenceError):
            return str(container.pbar)
    bar = sys.modules["tqdm.std"].Bar(progress.value / (progress.max or 1))
    return html.unescape(f"{left.value}|{bar}|{right.value}").replace("\u2007", " ")


def _format_meter(
    n: float, total: float | None, elapsed: float, ncols: Any = None, *more: Any, **options: Any
) -> str:
    # A width such as "100%" is the widget's, and some releases of tqdm try to cut the text to it.
    columns = None if isinstance(ncols, str) else ncols
    return sys.modules["tqdm.std"].tqdm.format_meter(n, total, elapsed, columns, *more, **options)


def _patch_notebook_bars(notebook: ModuleType) -> None:
    notebook.tqdm_notebook.format_meter = staticmethod(_format_meter)
    if container := getattr(notebook, "TqdmHBox", None):
        container.__repr__ = _describe


def use_text_bars() -> None:
    wrapt.register_post_import_hook(_patch_text_bars, "tqdm.std")
    wrapt.register_post_import_hook(_default_to_text, "tqdm.autonotebook")
    wrapt.register_post_import_hook(_patch_notebook_bars, "tqdm.notebook")
