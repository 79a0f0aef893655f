"""Divides a cell of automatic mode into what the ranks run and what the notebook runs."""

from __future__ import annotations

import ast
import re
import warnings
from dataclasses import dataclass, field
from typing import Literal

from IPython.core.inputtransformer2 import TransformerManager

from ezpz_nb.notebook.cell_names import all_names
from ezpz_nb.session.arguments import split_pull

CellPlace = Literal["notebook", "ranks", "rank 0"]

_OWN = r"%(?:ezpz_\w+|distributed|(?:re)?load_ext\s+ezpz_nb)\b"
_MANAGER = r"(?:pip[\d.]*|uv|conda|mamba|micromamba|apt|apt-get)"
# Several ranks that did these at once would corrupt each other's files.
_ONCE = (
    rf"%{_MANAGER}(?:\s|$)|%%(?:writefile|file)\b"
    rf"|!\s*(?:sudo\s+)?(?:\S+\s+-m\s+|\S*/)?{_MANAGER}\s+(?:\S+\s+)*?"
    r"(?:(?:un)?install|update|upgrade|remove|add|sync|create)\b"
)
# The ranks take these over from the notebook, and so do the ranks after a restart.
_FOLLOWED = r"%(?:set_)?env\s+\w+[= ]|%(?:cd|pushd|popd|autoreload|aimport)\b|%(?:re)?load_ext\s+autoreload\b"
_CANDIDATE = re.compile(
    rf"^\s*(?:(?:[^\n=#]+=\s*)?{_OWN}|{_ONCE}|{_FOLLOWED}|{_MANAGER} +install\b)", re.MULTILINE
)
_SET_UP = re.compile(r"%(?:re)?load_ext\b|%ezpz_cluster\s*(?:$|#|-|start\b|attach\b)|%ezpz_auto\s+on\b")
_WRAPPER = re.compile(r"\s*%%(?:time|timeit|capture|prun)\b.*\n")
_EXPANDED = re.compile(r"\$\w+|\{[^}]*\}")
_PREFIXES = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!"}

FILE = "<ezpz_nb placement>"
warnings.filterwarnings("ignore", module=FILE)  # the warnings come again where the code runs


@dataclass
class CellPiece:
    place: CellPlace
    source: str
    line: int = 1


@dataclass
class CellPlan:
    pieces: list[CellPiece]
    wrapper: str = ""  # a line such as %%time, which stands above all the pieces
    remark: str = ""  # why code stays in the notebook
    refusal: str = ""

    @property
    def places(self) -> set[CellPlace]:
        return {piece.place for piece in self.pieces}


@dataclass
class _Stretch:
    """One magic or command that has a place of its own, or all the code between two of those."""

    line: int
    place: CellPlace | None  # None for code
    names: set[str] = field(default_factory=set)
    magics: list[str] = field(default_factory=list)  # ezpz_nb's own, also from inside blocks
    # The notebook's variables that those magics set or read, each with its magic.
    sets: dict[str, str] = field(default_factory=dict)
    reads: dict[str, str] = field(default_factory=dict)


def _words(text: str) -> list[str]:
    return re.findall(r"(?<![-\w])[^\W\d]\w*", text.partition("#")[0])


def _names(node: ast.AST) -> set[str]:
    return all_names(node) - {"get_ipython"}


def _as_typed(node: ast.AST) -> str:
    """The magic or command that IPython has made this statement of, if any."""
    call = node.value if isinstance(node, (ast.Expr, ast.Assign)) else None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return ""
    if call.func.attr not in _PREFIXES or ast.unparse(call.func.value) != "get_ipython()":
        return ""
    words = [str(each.value) for each in call.args[:2] if isinstance(each, ast.Constant)]
    return _PREFIXES[call.func.attr] + " ".join(words).strip()


def _place_of(statement: ast.stmt) -> CellPlace | None:
    typed = _as_typed(statement)
    if re.match(_OWN, typed):
        return "notebook"
    if isinstance(statement, ast.Assign):
        return None
    needs_variables = _EXPANDED.search(typed)  # which the ranks have
    if re.match(_ONCE, typed):
        return "rank 0" if needs_variables else "notebook"
    if re.match(_FOLLOWED, typed) and not needs_variables:
        return "notebook"
    return None


def _note_magics(stretch: _Stretch, statement: ast.stmt) -> None:
    for node in ast.walk(statement):
        typed = _as_typed(node)
        if not re.match(_OWN, typed):
            continue
        stretch.magics.append(typed)
        magic, _, rest = typed.partition(" ")
        if magic == "%ezpz_pull":
            _, rest = split_pull(rest)
            stretch.sets.update(dict.fromkeys(_words(rest), magic))
        else:
            stretch.sets.update(dict.fromkeys(_names(node), magic))
        if magic not in ("%distributed", "%ezpz_inspect"):
            read = rest if magic == "%ezpz_push" else " ".join(_EXPANDED.findall(rest))
            stretch.reads.update(dict.fromkeys(_words(read), magic))


def _stretches(tree: ast.Module) -> list[_Stretch]:
    found: list[_Stretch] = []
    end = 0
    for statement in tree.body:
        place = _place_of(statement)
        if place or not found or found[-1].place:
            found.append(_Stretch(end + 1, place))
        found[-1].names |= _names(statement)
        _note_magics(found[-1], statement)
        end = statement.end_lineno or end
    return found


def _reason_to_stay(stretches: list[_Stretch], index: int) -> str | None:
    """Return why this code must run in the notebook, as the user is told; or None if it need not."""
    if any(_SET_UP.match(magic) for each in stretches for magic in each.magics):
        return "the cell sets up the ranks"  # so Run All does the same each time
    if any(re.match(r"%ezpz_auto\s+off\b", magic) for each in stretches[:index] for magic in each.magics):
        return "it follows %ezpz_auto off"
    shared: list[tuple[str, str]] = []
    for earlier in stretches[: index + 1]:
        shared.extend(earlier.sets.items())
    for later in stretches[index:]:
        shared.extend(later.reads.items())
    for name, magic in shared:
        if name in stretches[index].names:
            return f"it shares `{name}` with {magic}"
    return None


def plan_cell(code: str) -> CellPlan:
    if not _CANDIDATE.search(code):
        return CellPlan([CellPiece("ranks", code)])
    if wrapper := _WRAPPER.match(code):
        plan = plan_cell(code[wrapper.end() :])
        plan.wrapper = wrapper[0] + plan.wrapper
        return plan
    python = TransformerManager().transform_cell(code)
    try:
        stretches = _stretches(ast.parse(python, FILE))
    except (SyntaxError, ValueError):  # IPython reports it, or takes it for a magic without its %
        return CellPlan([CellPiece("notebook", code)])
    plan = CellPlan([])
    lines = re.findall(r".*\n", python)
    ends = [*(each.line - 1 for each in stretches[1:]), len(lines)]
    for index, (stretch, end) in enumerate(zip(stretches, ends)):
        place = stretch.place
        if place is None and (reason := _reason_to_stay(stretches, index)):
            place = "notebook"
            if reason not in plan.remark:
                plan.remark += (
                    f"The code from line {stretch.line} runs in the notebook, not on the ranks: {reason}.\n"
                )
        elif place is None and stretch.magics:
            plan.refusal = (
                f"{stretch.magics[0].split()[0]} runs in the notebook, but automatic mode would send "
                "the block around it to the ranks. Nothing ran. "
                "Take it out of the block, or start the cell with %%local."
            )
        plan.pieces.append(CellPiece(place or "ranks", "".join(lines[stretch.line - 1 : end]), stretch.line))
    return plan
