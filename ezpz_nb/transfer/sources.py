"""Gives moved code its source, for tracebacks, the debugger and `inspect`."""

from __future__ import annotations

import linecache
import os
import re
from types import CodeType

import xxhash

from ezpz_nb.system.shell import current_shell


def source_of(file: str) -> tuple[str, str]:
    """Return the name under which the receiver should know a file or a cell, and its text."""
    text = "".join(linecache.getlines(file))
    shell = current_shell()
    label = shell.compile.format_code_name(file) if shell and not file.startswith("<") else None
    if label and (number := re.search(r"\d+", label[1])):
        # ipykernel names a cell after a file that does not exist. The ranks recognise cells by this form.
        file = f"<ipython-input-{number[0]}-{xxhash.xxh3_64_hexdigest(ascii(text).encode())}>"
    return file, text


def with_source(code: CodeType, file: str, text: str) -> CodeType:
    if text and not os.path.exists(file):
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
        linecache.cache[file] = (len(text), None, lines, file)
    return _moved(code, file)


def _moved(code: CodeType, file: str) -> CodeType:
    constants = (_moved(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))
