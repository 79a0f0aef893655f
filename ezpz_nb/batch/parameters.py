"""Replaces the defaults in the cell tagged `parameters`, with `--set` values or with a script's flags."""

from __future__ import annotations

import ast
import contextlib
import difflib
import keyword
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ezpz_nb.notebook.cell_names import assigned_names, read_names
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import plain

TAG = "parameters"
PAPERMILLS_TAG = "injected-parameters"  # of the cell in which papermill has set other values
# What stands above the code: comments, blank lines, and a magic that says where the cell runs.
_HEADING = re.compile(r"(?:[^\S\n]*(?:#.*)?\n)*(?:[^\S\n]*%%(?:distributed|local)\b.*\n?(?:[^\S\n]*\n)*)?")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
NOT_A_LITERAL = object()


def tags_of(cell: Any) -> list[str]:
    return list(cell.get("metadata", {}).get("tags", ()))


class _Default(NamedTuple):
    """A statement that gives a name a value which does not depend on its earlier one."""

    statement: ast.Assign | ast.AnnAssign
    value: ast.expr | None  # the expression that this name gets, unless it is unpacked from another
    always_runs: bool


def inject(notebook: Any, settings: Sequence[str]) -> dict[str, str]:
    """Put the values into the tagged cell, so that what it computes follows. Return each as Python."""
    if not settings:
        return {}
    cells = [cell for cell in notebook.cells if PAPERMILLS_TAG not in tags_of(cell)]
    tagged = [cell for cell in cells if cell.cell_type == "code" and TAG in tags_of(cell)]
    if len(tagged) != 1:
        raise UsageError(
            f"--set needs one code cell with the tag `{TAG}`, and the notebook has {len(tagged) or 'none'}. "
            "In JupyterLab, tags are in the property inspector, on the right."
        )
    heading, body, python = _split(tagged[0].source)
    defaults = _defaults(python)
    values = dict(_read(setting, defaults) for setting in settings)
    changed = _with_values(
        body, python, {name: defaults[name] for name in values}, lambda name, _: values[name]
    )
    tagged[0].source = heading + changed.rstrip("\n")
    notebook.cells = cells
    return values


def defaults_in(notebook: Any) -> dict[str, str]:
    """Return each parameter's default as Python. One that the cell computes is given as its expression."""
    found = {}
    for cell in notebook.cells:
        if cell.cell_type == "code" and {TAG, PAPERMILLS_TAG}.intersection(tags_of(cell)):
            with contextlib.suppress(UsageError):  # without --set, the cell need not be Python
                for name, defaults in _defaults(_split(cell.source)[2]).items():
                    if choices := [ast.unparse(each.value) for each in defaults if each.value]:
                        found[name] = choices[-1] if defaults[-1].always_runs else " or ".join(choices)
    return found


def read_from_flags(source: str, flags: str) -> tuple[str, dict[str, str | None]]:
    """Make the tagged cell take its values from the argparse namespace in the variable `flags`.

    Returns the new source, and each parameter's default as Python. That is None if the cell computes it, and
    the namespace then has the name only if its flag was given.
    """
    heading, body, python = _split(source)
    defaults = _defaults(python)
    literals: dict[str, str | None] = {}
    for name, (first, *others) in defaults.items():
        is_fixed = first.always_runs and not others and len(_targets(first.statement)) == 1
        if is_fixed and first.value and _literal(first.value) is not NOT_A_LITERAL:
            literals[name] = ast.unparse(first.value)
        else:
            literals[name] = None

    def new_value(name: str, old_value: str | None) -> str | None:
        if literals[name] is not None:
            return f"{flags}.{name}"
        return f'{flags}.{name} if "{name}" in {flags} else {old_value}' if old_value else None

    prologue = "".join(
        f'if "{name}" in {flags}:\n    {name} = {flags}.{name}\n'
        for name, each in defaults.items()
        if not each[0].always_runs or not each[0].statement.value
    )
    # `lr: float` gives no value to replace.
    assignments = {name: [one for one in each if one.statement.value] for name, each in defaults.items()}
    assignments = {name: each for name, each in assignments.items() if each}
    return heading + prologue + _with_values(body, python, assignments, new_value), literals


def _split(source: str) -> tuple[str, str, str]:
    """Return what stands above the code, the code, and the code with its magics turned into calls."""
    from IPython.core.inputtransformer2 import TransformerManager  # an exported script does without IPython

    source = re.sub(r"\r\n?", "\n", source)
    heading = next(_HEADING.finditer(source))[0]
    body = textwrap.dedent(source[len(heading) :]).rstrip() + "\n"
    return heading, body, TransformerManager().transform_cell(body)


def _read(setting: str, defaults: Mapping[str, list[_Default]]) -> tuple[str, str]:
    name, equals, text = setting.partition("=")
    if not equals or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"Cannot read --set {setting!r}: write it as NAME=VALUE, as in lr=3e-4.")
    if name not in defaults:
        close = difflib.get_close_matches(name, defaults, n=1)
        advice = f"did you mean {close[0]}?" if close else "give it a default there."
        raise UsageError(f"The cell tagged `{TAG}` does not assign `{name}`: {advice}")
    default = _literal(defaults[name][-1].value)
    python = as_python(text, default)
    if python is None:
        raise UsageError(
            f"--set {name}: {text!r} is no Python value, and the default, {plain(repr(default), 60)}, is not "
            f"text. Write it as Python; for text, add quotes, as in --set \"{name}='...'\"."
        )
    return name, python


def _assignments(node: ast.AST) -> Iterator[ast.Assign | ast.AnnAssign]:
    """Yield those outside functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.Assign, ast.AnnAssign)):
            yield child
        elif not isinstance(child, _SCOPES):
            yield from _assignments(child)


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _targets_with_values(statement: ast.Assign | ast.AnnAssign) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """For `a, b = 1, 2`, yield `a` with 1 and `b` with 2."""
    values = getattr(statement.value, "elts", ())
    for target in _targets(statement):
        parts = getattr(target, "elts", ())
        if parts and len(parts) == len(values):
            yield from zip(parts, values)
        else:
            yield target, statement.value


def _defaults(python: str) -> dict[str, list[_Default]]:
    try:
        tree = _parse(python, "exec")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The cell tagged `{TAG}` is not valid Python ({error.args[0]}): mend it.") from None
    found: dict[str, list[_Default]] = {}
    for statement in _assignments(tree):
        for target, value in _targets_with_values(statement):
            for name in assigned_names(target):
                if name in found and value and name in read_names(value):  # as in lr = 2 * lr
                    continue
                own_value = value if isinstance(target, ast.Name) else None
                found.setdefault(name, []).append(_Default(statement, own_value, statement in tree.body))
    return found


def _with_values(
    body: str,
    python: str,
    defaults: Mapping[str, list[_Default]],
    new_value: Callable[[str, str | None], str | None],
) -> str:
    """`python` is `body` with its magics turned into calls. Lines that do not change stay as typed.

    `new_value` gets a name and the expression that it replaces, which is None at the top of the cell.
    """
    typed = body.split("\n")
    lines = python.split("\n")
    if len(typed) != len(lines):
        raise UsageError(f"The cell tagged `{TAG}` has a magic of several lines: move it to another cell.")
    prologue = ""
    edits = []  # each has its start, its end and its new text
    for name in defaults:
        if not defaults[name][0].always_runs and (text := new_value(name, None)):
            prologue += f"{name} = {text}\n"
        for statement, value, _ in defaults[name]:
            if value and len(_targets(statement)) == 1:
                text = new_value(name, ast.unparse(value))
                edits.append(((value.lineno - 1, value.col_offset), _end_of(value), f"{text}"))
            else:
                edits.append((_end_of(statement), _end_of(statement), f"; {name} = {new_value(name, name)}"))
    for (top, start), (bottom, end), text in sorted(edits, reverse=True):
        # The columns of `ast` count bytes.
        line = lines[top].encode()[:start].decode() + text + lines[bottom].encode()[end:].decode()
        lines[top : bottom + 1] = [line]
        typed[top : bottom + 1] = [line]
    return prologue + "\n".join(typed)


def _end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno - 1, node.end_col_offset


def _parse(source: str, mode: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as of an invalid escape in a string
        return ast.parse(source, mode=mode)


def _literal(source: str | ast.expr | None) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if isinstance(source, str):
            return ast.literal_eval(_parse(source.strip(), "eval"))
        if source is not None:
            return ast.literal_eval(source)
    return NOT_A_LITERAL


def as_python(text: str, default: Any) -> str | None:
    """Return the source of a value from the command line, or None if it is none.

    The default's type says whether `1e3` is text.
    """
    value = _literal(text)
    if isinstance(default, str):
        return ascii(value if value is None or isinstance(value, str) else text)
    if text.strip().lower() in ("true", "false"):
        return text.strip().capitalize()
    if value is not NOT_A_LITERAL:
        return ast.unparse(_parse(text.strip(), "eval"))
    with contextlib.suppress(ValueError):
        return repr(int(text))
    with contextlib.suppress(ValueError):
        return f"float({str(float(text))!r})"
    if default is None or default is NOT_A_LITERAL:
        return ascii(text)
    return None
