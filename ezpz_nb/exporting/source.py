"""Reading and changing Python source, so that its comments and layout stay."""

from __future__ import annotations

import ast
import functools
import io
import re
import tokenize
import warnings
from collections.abc import Iterable

from IPython.core.inputtransformer2 import TransformerManager

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import plain


def to_python(source: str) -> str:
    """Turn magics and shell lines into calls of `get_ipython()`, as IPython does."""
    try:
        return TransformerManager().transform_cell(source) if source.strip() else ""
    except (SyntaxError, RuntimeError) as error:
        raise _invalid(error) from None


@functools.cache
def parse(code: str) -> ast.Module:
    """Callers share the tree, and must not change it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of an invalid escape in a string
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _invalid(error) from None


def check_compiles(code: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(code, "cell", "exec", dont_inherit=True)
    except SyntaxError as error:
        if re.search(r"'await'|'async |asynchronous", error.msg):
            raise UsageError(
                "A script cannot await outside a function: put that code into an `async def`, and call "
                "asyncio.run on it."
            ) from None
        raise _invalid(error) from None


def _invalid(error: Exception) -> UsageError:
    reason = getattr(error, "msg", None) or str(error)
    text = (getattr(error, "text", None) or "").strip()
    where = f", in `{plain(text, 60)}`" if text else ""
    return UsageError(f"It is not valid Python ({plain(reason, 120)}{where}): correct it.")


def lines_of(code: str) -> list[str]:
    """Unlike `splitlines`, this ends a line only where Python does."""
    return io.StringIO(code).readlines()


def replace(code: str, edits: Iterable[tuple[ast.expr | ast.stmt, str]]) -> str:
    """Put each text in place of its node. The nodes must not overlap."""
    data = code.encode()  # the columns of `ast` count bytes
    starts = [0, *(match.end() for match in re.finditer(b"\n", data))]
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno and node.end_col_offset is not None
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[node.end_lineno - 1] + node.end_col_offset
        data = data[:start] + text.encode() + data[end:]
    return data.decode()


def under(heading: str, code: str) -> str:
    """Indent code below an `if` or a `with`. The lines inside a string stay as they are."""
    inside_strings: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        inside_strings.update(range(token.start[0] + 1, token.end[0] + 1))
    lines = [
        line if number in inside_strings or not line.strip() else f"    {line}"
        for number, line in enumerate(lines_of(code), 1)
    ]
    return f"{heading}\n{''.join(lines)}"


def comment(text: str) -> str:
    return "".join(f"# {plain(line.expandtabs())}".rstrip() + "\n" for line in text.strip("\n").splitlines())


def quoted(text: str) -> str:
    """Like `repr`, but with the double quotes that formatters prefer."""
    literal = repr(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'


def quoted_lines(text: str) -> str:
    if not text.replace("\n", "").isprintable():
        return quoted(text)
    escaped = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f'"""\\\n{escaped}"""' if text.endswith("\n") else quoted(text)
