"""The frame of an HTML view that brings its own styles."""

from __future__ import annotations

import functools
from pathlib import Path

NO_MATH = (
    "tex2jax_ignore mathjax_ignore"  # classes that stop a `$` in the user's text from starting a formula
)


@functools.cache
def _sheet(module: str) -> str:
    return " ".join(Path(module).with_suffix(".css").read_text(encoding="utf-8").split())


def styled(module: str, name: str, body: str) -> str:
    """Wrap `body` in an element of the class `name`, with the .css file that is beside the file `module`."""
    return f'<div class="{name} {NO_MATH}"><style>{_sheet(module)}</style>{body}</div>'
