"""Completion and help from a rank's own objects."""

from __future__ import annotations

import ast
import re
import sys
from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.utils.dir2 import dir2
from IPython.utils.tokenutil import token_at_cursor

from ezpz_nb.protocol.replies import Completions

# `_PATH` matches text such as `model.layers[0].wei`, in which each attribute or index is a `_STEP`.
_STEP = r"""\.(\w+)|\[(-?\d+|'[^']*'|"[^"]*")\]"""
_PATH = re.compile(rf"(?<![\w.])(?P<root>\w+)(?P<steps>(?:{_STEP})+)\.(?P<prefix>\w*)\Z")


def _attributes(namespace: dict[str, Any], path: re.Match[str]) -> list[str]:
    """Complete the last attribute of `path` without calling any function in it.

    IPython stops at a class with `__getattr__`, such as nn.Module, unless it is allowed to run calls too.
    """
    containers = (list, tuple, dict, sys.modules["torch"].nn.Module)  # indexing a dataset would load data
    try:
        value = namespace[path["root"]]
        for name, key in re.findall(_STEP, path["steps"]):
            if name:
                value = getattr(value, name)
                continue
            index = ast.literal_eval(key)
            if not isinstance(value, containers) or (isinstance(value, dict) and index not in value):
                return []  # a defaultdict would gain the key
            value = value[index]
    except Exception:
        return []
    if prefix := path["prefix"]:
        return [name for name in dir2(value) if name.startswith(prefix)]
    return [name for name in dir2(value) if not name.startswith("_")]


def complete(shell: Any, code: str, cursor: int) -> Completions:
    path = _PATH.search(code[:cursor].rpartition("\n")[2])
    if path and (names := _attributes(shell.user_ns, path)):
        return {"matches": names, "start": cursor - len(path["prefix"]), "end": cursor}
    with provisionalcompleter():
        found = list(rectify_completions(code, shell.Completer.completions(code, cursor)))
    start, end = (found[0].start, found[0].end) if found else (cursor, cursor)
    return {"matches": [item.text for item in found], "start": start, "end": end}


def inspect(shell: Any, code: str, cursor: int, detail: int) -> dict[str, str]:
    try:
        bundle = shell.object_inspect_mime(token_at_cursor(code, cursor), detail_level=detail)
    except KeyError:
        return {}
    return {"text/plain": bundle["text/plain"]}
