"""The installed plotly's JavaScript library, which draws the live charts."""

from __future__ import annotations

import functools
import gzip
from importlib import util
from pathlib import Path


@functools.cache
def compressed() -> bytes:
    """Return plotly.min.js, compressed with gzip."""
    return gzip.compress(_source(), compresslevel=1, mtime=0)


def _source() -> bytes:
    spec = util.find_spec("plotly")  # reading its file is quicker than importing it
    if spec is not None and spec.origin:
        path = Path(spec.origin).parent / "package_data" / "plotly.min.js"
        if path.is_file():
            return path.read_bytes()
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs()).encode()
