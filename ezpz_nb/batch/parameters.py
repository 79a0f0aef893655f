"""`--set NAME=VALUE`: a cell of assignments after the one tagged `parameters`, as papermill adds it."""

from __future__ import annotations

import ast
import contextlib
import difflib
import keyword
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import plain

TAG, INJECTED = "parameters", "injected-parameters"
_PLACE = re.compile(r"(?:[^\S\n]*(?:#.*)?\n)*[^\S\n]*(%%(?:distributed|local)\b.*)\n?")
_MAGIC = re.compile(r"(?m)^([^\S\n]*)(?:[^\n=#]+=\s*)?%(ezpz_\w+|distributed)\b(.*)")
_NOT_A_LITERAL = object()


def tags_of(cell: Any) -> list[str]:
    return list(cell.get("metadata", {}).get("tags", ()))


def inject(notebook: Any, settings: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Add the cell. Return each value as Python, and what the user should know."""
    if not settings:
        return {}, []
    cells = [cell for cell in notebook.cells if INJECTED not in tags_of(cell)]
    tagged = [index for index, cell in enumerate(cells) if cell.cell_type == "code" and TAG in tags_of(cell)]
    if len(tagged) != 1:
        raise UsageError(
            f"--set needs one code cell with the tag `{TAG}`, and the notebook has {len(tagged) or 'none'}. "
            "In JupyterLab, tags are in the property inspector, on the right."
        )
    source = cells[tagged[0]].source
    place = _PLACE.match(source)
    body = textwrap.dedent(source[place.end() :] if place else source)
    defaults, pushed = _assignments(body), _pushed(body)
    values = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"Cannot read --set {setting!r}: write it as NAME=VALUE, as in lr=3e-4.")
        if name not in defaults:
            close = difflib.get_close_matches(name, defaults, n=1)
            advice = f"did you mean {close[0]}?" if close else "give it a default there."
            raise UsageError(f"The cell tagged `{TAG}` does not assign `{name}`: {advice}")
        values[name] = _as_python(name, text, _literal(defaults[name]))
    lines = [*([place[1].strip()] if place else ()), "# Parameters"]
    lines += [f"{name} = {value}" for name, value in values.items()]
    if again := [name for name in values if name in pushed]:
        lines.append(f"%ezpz_push {' '.join(again)}")
    cells.insert(tagged[0] + 1, nbformat.v4.new_code_cell("\n".join(lines), metadata={"tags": [INJECTED]}))
    notebook.cells = cells
    notes = [
        f"`{name}` is computed in the cell tagged `{TAG}`, and so from the default of `{used}`: "
        "move it to a later cell if it should follow --set."
        for name, default in defaults.items()
        for used in values
        if name not in values and default and used in _names(default, ast.Load)
    ]
    return values, notes


def _names(tree: ast.AST, context: type) -> list[str]:
    return [each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and type(each.ctx) is context]


def _assignments(body: str) -> dict[str, ast.expr | None]:
    """Return each name that the cell sets, with its expression if that is plain to see."""
    try:
        tree = _parse(TransformerManager().transform_cell(body), "exec")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The cell tagged `{TAG}` is not valid Python ({error.args[0]}): mend it.") from None
    found: dict[str, ast.expr | None] = {}
    for statement in tree.body:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            continue
        found.update(dict.fromkeys(_names(statement, ast.Store)))
        if isinstance(statement, (ast.Assign, ast.AnnAssign)):
            for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
                left, right = (getattr(side, "elts", ()) for side in (target, statement.value))
                pairs = zip(left, right) if left and len(left) == len(right) else [(target, statement.value)]
                found.update({name.id: value for name, value in pairs if isinstance(name, ast.Name)})
    return found


def _pushed(body: str) -> set[str]:
    """Any other magic of ours would act before the new values are set, or move the cell that sets them."""
    names = set()
    for indent, magic, rest in _MAGIC.findall(body):
        if magic != "ezpz_push" or indent:
            raise UsageError(
                f"The cell tagged `{TAG}` has %{magic}, which would run before --set takes effect: "
                "move it to a cell of its own."
            )
        names.update(re.findall(r"\w+", rest.partition("#")[0]))
    return names


def _parse(source: str, mode: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an odd escape in a string, say
        return ast.parse(source, mode=mode)


def _literal(source: str | ast.expr | None) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(_parse(source.strip(), "eval") if isinstance(source, str) else source or "")
    return _NOT_A_LITERAL


def _as_python(name: str, text: str, default: Any) -> str:
    """The default's type settles what the shell cannot say: whether `1e3` or `false` is text."""
    value = _literal(text)
    if isinstance(default, str):
        return ascii(value if value is None or isinstance(value, str) else text)
    if text.strip().lower() in ("true", "false"):
        return text.strip().capitalize()
    if value is not _NOT_A_LITERAL:
        return ast.unparse(_parse(text.strip(), "eval"))
    with contextlib.suppress(ValueError):
        return repr(int(text))
    with contextlib.suppress(ValueError):
        return f"float({str(float(text))!r})"
    if default is None or default is _NOT_A_LITERAL:
        return ascii(text)
    raise UsageError(
        f"--set {name}: {text!r} is no Python value, and the default, {plain(repr(default), 60)}, is not "
        f"text. Write it as Python; for text, add quotes, as in --set \"{name}='...'\"."
    )
