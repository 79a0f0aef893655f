"""Rewrites the syntax tree of the user's code, so that its loops report to the tracker.

`for batch in loader: BODY` becomes this, where `hooks` stands for the global in `hooks.py`:

    if not hooks.is_off() and hooks.tracks_7 and hooks.enter(7):
        with hooks.innermost():
            for batch in hooks.iterate(loader):
                if hooks.reports_7: hooks.fetched(batch)
                BODY
                if hooks.reports_7: hooks.top(7)
    else:
        for batch in loader: BODY

No variable is added, and every statement keeps its line. torch.compile takes `is_off()` for true, and so
traces only the plain loop. That also runs in a forward pass, in a worker, and on any other thread.
"""

from __future__ import annotations

import ast
import copy
import re
import sys
from typing import Any

from ezpz_nb.loops import sites, sources
from ezpz_nb.loops.hooks import NAME
from ezpz_nb.loops.sites import Site
from ezpz_nb.loops.sources import Source

_REWRITTEN_CALL = re.compile(r"\b(next|locals)\s*\(")
_LOOP = re.compile(r"(?m)^\s*(for|while)\b")


def may_change(text: str) -> bool:
    return bool(_LOOP.search(text) or _REWRITTEN_CALL.search(text))


def written(text: str, at: Any, has_line: bool = True) -> Any:
    """Parse one statement, in which `hooks` is the global, and put it at the start of the node `at`."""
    statement = ast.parse(text.replace("hooks.", f"{NAME}.")).body[0]
    line = at.lineno if has_line or sys.version_info < (3, 11) else -1
    for node in ast.walk(statement):
        if "lineno" in node._attributes:
            vars(node).update(lineno=line, end_lineno=line, col_offset=at.col_offset)
            vars(node).update(end_col_offset=at.col_offset + 1)
    return statement


def changed(node: Any, **fields: Any) -> Any:
    """Return a shallow copy. Trees are shared, and so are never changed in place."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


class Rewriter:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._has_calls = bool(_REWRITTEN_CALL.search(source.text))
        self._lines = source.text.split("\n")

    def rewrite(self, statements: list[Any], is_in_function: bool = False) -> list[Any]:
        return self._block(self._with_calls(statements, is_in_function), None, tracks_loops=True)

    def _with_calls(self, statements: list[Any], is_in_function: bool) -> list[Any]:
        if not self._has_calls:
            return statements
        return [self._with_calls_in(each, is_in_function) for each in statements]

    def _with_calls_in(self, node: Any, is_in_function: bool) -> Any:
        """Rewrite the calls of `next` and of `locals` below a node."""
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.stmt):
            lines = self._lines[max(node.lineno - 1, 0) : node.end_lineno]
            if not _REWRITTEN_CALL.search("\n".join(lines)):
                return node
        if isinstance(node, sources.DEFINITIONS):
            is_in_function = not isinstance(node, ast.ClassDef)
        fields: dict[str, Any] = {}
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                fields[name] = [self._with_calls_in(each, is_in_function) for each in value]
            else:
                fields[name] = self._with_calls_in(value, is_in_function)
        if hasattr(node, "goes_on"):
            fields["goes_on"] = GoingOn(self._with_calls(node.goes_on.rest_of_iteration, is_in_function))
        node = changed(node, **fields)
        if _is_call_of(node, "next"):
            choice = "next if hooks.is_off() or not hooks.has_marks else hooks.recording(next)"
            node.func = written(choice, node).value
        if (
            is_in_function
            and isinstance(node, (ast.Assign, ast.Return))
            and _is_call_of(node.value, "locals")
        ):
            # Before Python 3.13, this dict would change each time that the tracker reads the frame.
            node.value = written("locals().copy()", node.value).value
        return node

    def _block(self, statements: list[Any], top: Any, tracks_loops: bool) -> list[Any]:
        """`top` is the statement that has to come before a `continue`."""
        block = []
        for statement in statements:
            if top and isinstance(statement, ast.Continue):
                block.append(top)
            block.append(self._statement(statement, top, tracks_loops))
        return block

    def _statement(self, node: Any, top: Any, tracks_loops: bool) -> Any:
        if hasattr(node, "goes_on"):
            return self._tracked(node, node.goes_on, top)
        if isinstance(node, sources.LOOPS) and tracks_loops:
            return self._tracked_or_plain(node, top)
        if isinstance(node, ast.AsyncFunctionDef):
            return node
        if isinstance(node, (*sources.DEFINITIONS, ast.AsyncFor)):
            top = None
            tracks_loops = isinstance(node, ast.FunctionDef)
        blocks = {name: self._block(block, top, tracks_loops) for name, block in sources.blocks(node)}
        return changed(node, **blocks) if blocks else node

    def _tracked_or_plain(self, loop: Any, top: Any) -> Any:
        site = sites.site_of(self._source, loop)
        is_tracked = f"not hooks.is_off() and hooks.{site.tracked_flag} and hooks.enter({site.number})"
        choice = written(f"if {is_tracked}: pass", loop)
        choice.body = [self._tracked(loop, None, top)]
        choice.orelse = [without_declarations(loop)]
        return choice

    def _tracked(self, loop: Any, going_on: GoingOn | None, outer_top: Any) -> Any:
        site = sites.site_of(self._source, loop)
        entering = f"reenter({site.number})" if going_on else "innermost()"
        scope = written(f"with hooks.{entering}: pass", loop)
        orelse = self._block(loop.orelse, outer_top, tracks_loops=True)
        if isinstance(loop, ast.While):
            test = written(f"hooks.{site.reporting_flag} and hooks.top({site.number}) or ...", loop).value
            test.values[1] = loop.test
            loop = changed(loop, test=test, body=self._block(loop.body, None, True), orelse=orelse)
        else:
            loop = self._tracked_for(loop, site, going_on, orelse)
        scope.body = [loop]
        if going_on:
            # `continue` ends this loop of one iteration and so leads to the real one, and `break` skips that.
            once = written("for hooks.unused in (None,): pass", loop)
            once.body = self._block(going_on.rest_of_iteration, None, tracks_loops=True) or once.body
            once.orelse = [loop]
            scope.body = [once]
        return scope

    def _tracked_for(self, loop: Any, site: Site, going_on: GoingOn | None, orelse: list[Any]) -> Any:
        if going_on:
            iterator = written("hooks.iterate_again()", loop).value
        else:
            iterator = changed(written("hooks.iterate()", loop.iter).value, args=[loop.iter])
        fetched = written(f"if hooks.{site.reporting_flag}: hooks.fetched()", loop)
        if all(isinstance(each, _TARGET_PARTS) for each in ast.walk(loop.target)):
            fetched.body[0].value.args = [written(f"({ast.unparse(loop.target)})", loop).value]
        # The check has no line of its own, or the debugger would stop twice at the line of the `for`.
        top = written(f"if hooks.{site.reporting_flag}: pass", loop, has_line=False)
        top.body = [written(f"hooks.top({site.number})", loop)]
        if _continues_in_a_context(loop.body):
            # The top comes after the `finally` or the end of the `with` that a `continue` passes through.
            once = written("for hooks.unused in (None,): pass\nelse: continue", loop, has_line=False)
            once.body = self._block(loop.body, None, tracks_loops=True)
            once.orelse.insert(0, top)
            body = [once, written("break", loop, has_line=False)]
        else:
            body = [*self._block(loop.body, top, tracks_loops=True), top]
        if orelse:
            orelse = [written("hooks.exhausted()", loop), *orelse]
        return changed(loop, iter=iterator, body=[fetched, *body], orelse=orelse)


class GoingOn:
    """Put on a loop as its attribute `goes_on`, this makes it continue with the iterator that it had."""

    def __init__(self, rest_of_iteration: list[Any]) -> None:
        self.rest_of_iteration = rest_of_iteration


_TARGET_PARTS = (ast.Name, ast.Tuple, ast.List, ast.Starred, ast.Store)


def _is_call_of(node: Any, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def _continues_in_a_context(statements: list[Any], is_in_context: bool = False) -> bool:
    for statement in statements:
        if isinstance(statement, ast.Continue) and is_in_context:
            return True
        is_context = isinstance(statement, (ast.With, ast.AsyncWith)) or hasattr(statement, "finalbody")
        for name, block in sources.blocks(statement):
            is_of_another_loop = isinstance(statement, (*sources.LOOPS, ast.AsyncFor)) and name == "body"
            if not is_of_another_loop and _continues_in_a_context(block, is_in_context or is_context):
                return True
    return False


def without_declarations(node: Any) -> Any:
    """Python refuses a second `global x` after the first copy of a loop has assigned `x`."""
    if isinstance(node, (ast.Global, ast.Nonlocal)):
        return ast.copy_location(ast.Pass(), node)
    if isinstance(node, sources.DEFINITIONS):
        return node
    blocks = {name: [*map(without_declarations, block)] for name, block in sources.blocks(node)}
    return changed(node, **blocks) if blocks else node
