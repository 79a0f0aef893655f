"""The frame of an HTML view that brings its own styles."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.cache
def _sheet(module: str) -> str:
    return " ".join(Path(module).with_suffix(".css").read_text(encoding="utf-8").split())


def styled(module: str, name: str, body: str) -> str:
    """The styles are in the file beside `module`, for the class `name`. A `$` in user text is no formula."""
    return f'<div class="{name} tex2jax_ignore mathjax_ignore"><style>{_sheet(module)}</style>{body}</div>'
