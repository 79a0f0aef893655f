"""Checks of the whole notebook: what a script would run differently, and whether it needs a kernel."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from ezpz_nb.exporting import source
from ezpz_nb.exporting.plan import STARTING_NAMES, Plan, Step
from ezpz_nb.notebook.cell_names import assigned_names, read_names

_OF_IPYTHON = r"get_ipython|In|Out|_{1,3}|_[0-9]+|_i[0-9]*|_[ido]h"
_LOGS = re.compile(r"\bezpz\w*\.log\b|History|Trainer|Fabric")
# With only these, a statement has no side effect, and gives the same values in every process.
_PLAIN_NODES = (
    *(ast.Assign, ast.AnnAssign, ast.If, ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.JoinedStr, ast.FormattedValue),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def _trees(plan: Plan, side: str, pattern: str) -> list[tuple[Step, ast.Module]]:
    """Return the code of this side in which a word matches the pattern."""
    word = re.compile(rf"\b({pattern})\b")
    return [
        (step, source.parse(step.code)) for step in plan.steps if step.kind == side and word.search(step.code)
    ]


def _bound_names(tree: ast.AST) -> set[str]:
    names = assigned_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def unbound_names(plan: Plan, side: str, pattern: str) -> dict[str, int]:
    """Return the matching names that this side reads and never sets, each with the first cell to do so."""
    trees = _trees(plan, side, pattern)
    bound = {name for _, tree in trees for name in _bound_names(tree)}
    arrivals = "push" if side == "ranks" else "pull"
    bound.update(name for step in plan.steps if step.kind == arrivals for name in step.names)
    found: dict[str, int] = {}
    for step, tree in trees:
        for name in sorted(read_names(tree) - bound):
            if re.fullmatch(pattern, name):
                found.setdefault(name, step.cell)
    return found


def check(plan: Plan, script: Path | None) -> None:
    has_gaps = bool(plan.refusals)  # a refused cell may have set a name
    for side in ("kernel", "ranks"):
        for name, cell in unbound_names(plan, side, _OF_IPYTHON).items():
            if name == "get_ipython" or not has_gaps:
                plan.refusals.append((cell, f"It reads `{name}`, which only IPython sets: do without it."))
    _check_input(plan)
    _check_metrics(plan)
    _check_annotations(plan)
    if script:
        _check_name(plan, script)


def _check_input(plan: Plan) -> None:
    is_builtin = bool(unbound_names(plan, "ranks", "input"))
    for step, tree in _trees(plan, "ranks", "input|getpass"):
        called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        if step.ranks != "0" and (
            called & {"getpass", "getpass.getpass"} or (is_builtin and "input" in called)
        ):
            plan.refusals.append(
                (
                    step.cell,
                    "It asks for input, which a launcher gives to rank 0 alone: make that a parameter.",
                )
            )


def _check_metrics(plan: Plan) -> None:
    """This is only a note, since a module that the cells import may log."""
    may_log = False
    for step in plan.steps:
        if step.kind == "ranks":
            may_log = may_log or bool(_LOGS.search(step.code))
        elif step.kind == "kernel" and not may_log and f"{plan.module}.metrics()" in step.code:
            note = "A script records only what it logs, and no cell above logs, so %ezpz_metrics may fail."
            plan.notes.append((step.cell, note))


def _check_annotations(plan: Plan) -> None:
    """`from __future__ import annotations` holds for a whole script, but only from its cell on in a shell."""
    if not plan.future_annotations:
        return
    for step in plan.steps:
        since = plan.future_annotations.get(step.kind)
        if step.kind not in ("kernel", "ranks") or (since is not None and step.cell >= since):
            continue
        nodes = ast.walk(source.parse(step.code))
        if any(getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes):
            importing = min(plan.future_annotations.values())
            reason = (
                f"In a script, the `from __future__ import annotations` of cell {importing} would turn this "
                "cell's annotations into text: add that line here too, or take it out there."
            )
            plan.refusals.append((step.cell, reason))


def _check_name(plan: Plan, script: Path) -> None:
    remedy = "give the script another name, with -o"
    for name, cell in plan.files.items():
        if Path(name).name == script.name:
            plan.refusals.append((cell, f"It runs or writes a file with the script's own name: {remedy}."))
    for step, tree in (*_trees(plan, "kernel", "import"), *_trees(plan, "ranks", "import")):
        modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        modules += [
            alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names
        ]
        if script.stem in {module.partition(".")[0] for module in modules}:
            plan.refusals.append(
                (step.cell, f"It imports {script.stem}, which would be the script: {remedy}.")
            )


def needs_kernel(plan: Plan) -> bool:
    """False if the kernel only sets constants and pushes them, so that the ranks can as well do that."""
    assigned: set[str] = set()
    pushed: set[str] = set()
    reads_variables = False
    rank_code = ""
    for step in plan.steps:
        if step.kind == "pull" or (rank_code and step.kind in ("kernel", "push")):
            return True
        if step.kind == "ranks":
            if step.ranks and not re.fullmatch(r"[\d\s,\[\]-]*", step.ranks):
                return True
            rank_code += step.code
        elif step.kind == "push":
            if (pushed and reads_variables) or not assigned.issuperset(step.names):
                return True  # two names for one list, if pushed apart, arrive as two lists
            pushed.update(step.names)
        elif step.kind == "kernel":
            tree = source.parse(step.code)
            if not all(_is_plain(node, plan) for node in ast.walk(tree)) or assigned_names(tree) & pushed:
                return True
            assigned |= assigned_names(tree)
            reads_variables = reads_variables or bool(read_names(tree) - {plan.flags})
    seen_by_ranks = STARTING_NAMES | set(re.findall(r"\w+", rank_code))
    return bool((assigned - pushed) & seen_by_ranks)


def _is_plain(node: ast.AST, plan: Plan) -> bool:
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value) == plan.flags
    return isinstance(node, (ast.Module, *_PLAIN_NODES))
