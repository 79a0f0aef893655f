"""Builds, from the source, code that runs the rest of each frame: the statements that it had not finished.

A loop takes the rest of its iteration and then goes on with the iterator that it had. A `with` block is
entered again. The call that was under way is replaced by the rest of the next frame.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.loops import compiling, frames, names, sources
from ezpz_nb.loops.points import SavedFrame
from ezpz_nb.loops.rewriting import GoingOn, Rewriter, changed, without_declarations, written
from ezpz_nb.loops.sources import Path, Place
from ezpz_nb.state.code import nested_code

_EMPTYING_MODE = re.compile(r"[bt]?[wx][bt+]*(:\w*)?")


def rest_of(place: Place, is_at_top: bool, is_trainers: bool) -> list[Any]:
    """Return the statements that a frame still has to run, before their loops are rewritten."""
    return _rest_in(
        place.source.scope(place.function), place.path, _first_statements(place, is_at_top, is_trainers)
    )


def _first_statements(place: Place, is_at_top: bool, is_trainers: bool) -> list[Any]:
    statement = place.statement
    if place.call is not None:
        call = sources.calls_in(statement)[place.call]
        text = "hooks.go_on_with_trainer()" if is_trainers else "hooks.next_frame()()"
        deeper = ast.copy_location(written(text, call).value, call)
        return [_replaced(statement, call, deeper)]
    arrival = written("hooks.arrive()", statement)
    if is_at_top:
        return [changed(statement, goes_on=GoingOn([arrival]))]
    return [arrival, statement]


def _replaced(node: Any, old: Any, new: Any) -> Any:
    if node is old:
        return new
    if not isinstance(node, ast.AST) or old not in ast.walk(node):
        return node
    fields = {
        name: [_replaced(each, old, new) for each in value]
        if type(value) is list
        else _replaced(value, old, new)
        for name, value in ast.iter_fields(node)
    }
    return changed(node, **fields)


def _rest_in(node: Any, path: Path, first: list[Any]) -> list[Any]:
    """Return the rest of the block of `node` that the path leads into."""
    (block, index), deeper = path[0], path[1:]
    statements = getattr(node, block)
    if block == "cases":
        return _rest_in(statements[index], deeper, first)
    current = _rest_of_statement(statements[index], deeper, first) if deeper else first
    return [*current, *statements[index + 1 :]]


def _rest_of_statement(node: Any, path: Path, first: list[Any]) -> list[Any]:
    block = path[0][0]
    rest = _rest_in(node, path, first)
    if isinstance(node, sources.LOOPS) and block == "body":
        return [changed(node, goes_on=GoingOn(rest))]
    if isinstance(node, ast.With):
        return [changed(node, body=rest, items=[*map(_entered_again, node.items)])]
    if hasattr(node, "finalbody") and block == "body":
        return [changed(node, body=rest)]
    if getattr(node, "finalbody", None):  # it was in the `else` of a `try`
        return [ast.copy_location(ast.Try(rest, [], [], node.finalbody), node)]
    return rest


def _entered_again(item: ast.withitem) -> Any:
    call = item.context_expr
    if not isinstance(call, ast.Call):
        return item
    name = ast.copy_location(ast.Constant(getattr(item.optional_vars, "id", "")), call)
    again = changed(call, func=written("hooks.open_again", call).value, args=[name, call.func, *call.args])
    return changed(item, context_expr=again)


def reopen_bar(context: Any) -> bool:
    """Make a `with` block's progress bar ready to be entered again. Return False for any other context.

    A new bar would count from 0, and would not be the one that the loop's iterator and task ids belong to.
    """
    if is_kind(context, "tqdm", "tqdm") and hasattr(context, "sp"):  # only a bar that is text has `sp`
        context.disable = False
        with context.get_lock():
            context._instances.add(context)
        count = context.n
        context.reset()  # closing has dropped its estimate of the rate
        context.n = context.last_print_n = context.initial = count
        context.refresh()
        return True
    return is_kind(context, "rich.", "Progress")


def open_again(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Make the context of a `with` once more. A file that it had opened for writing must not be emptied."""
    name = getattr(function, "__name__", "")
    if re.search("open|file|writer", name, re.IGNORECASE):
        is_method_of_path = hasattr(getattr(function, "__self__", None), "__fspath__")
        at = 0 if is_method_of_path else 1
        arguments = tuple(_appending(each) if index == at else each for index, each in enumerate(arguments))
        if "mode" in options:
            options["mode"] = _appending(options["mode"])
    return function(*arguments, **options)


def _appending(mode: Any) -> Any:
    return (
        re.sub("[wx]", "a", mode, count=1) if type(mode) is str and _EMPTYING_MODE.fullmatch(mode) else mode
    )


def names_needed(rest: list[Any]) -> set[str]:
    """Return the variables that the rest reads, apart from those that a `with` sets again."""
    nodes = list(rest)
    for node in nodes:  # this also goes through those that it adds
        nodes += [
            each for inner in ast.walk(node) for each in getattr(_goes_on(inner), "rest_of_iteration", ())
        ]
    contexts = [
        each.optional_vars for node in nodes for each in ast.walk(node) if isinstance(each, ast.withitem)
    ]
    return names.read_by(nodes) - names.assigned_by(filter(None, contexts))


def _goes_on(node: ast.AST) -> GoingOn | None:
    return getattr(node, "goes_on", None)


def rewritten(place: Place, rest: list[Any]) -> list[Any]:
    return Rewriter(place.source).rewrite(rest, is_in_function=place.function is not None)


def compile_top_level(place: Place, rest: list[Any]) -> CodeType:
    code = compiling.compile_quietly(rewritten(place, rest), place.source.file, _future_flags(place))
    sources.register(code, place.source)
    return code


def _future_flags(place: Place) -> int:
    is_future = [each for each in place.source.tree.body if getattr(each, "module", "") == "__future__"]
    return compiling.compile_quietly(is_future, place.source.file, 0).co_flags


def compile_function(
    frame: SavedFrame, variables: dict[str, Any], place: Place, rest: list[Any]
) -> Callable[[], Any]:
    """Return a function without arguments, which takes its locals from `hooks.take_variables`."""
    assert place.function
    definition, owners = place.source.functions[place.function]
    own = [each for _, each in sources.statements_in(definition)]
    global_names = sorted({name for each in own if isinstance(each, ast.Global) for name in each.names})
    shared = sorted(frame.cells & frame.variables.keys())
    unshared = [name for name in variables if name not in shared and name.isidentifier()]

    start = [written(f"global {', '.join(global_names)}", definition)] if global_names else []
    start += [written(f"nonlocal {', '.join(shared)}", definition)] if shared else []
    start.append(written(f"[{', '.join(unshared)}] = hooks.take_variables({unshared!r})", definition))
    body = [
        *map(
            without_declarations, rewritten(place, [_with_explicit_super(each, definition) for each in rest])
        )
    ]
    for decorator in reversed(definition.decorator_list):
        context = written("with hooks.context_of(lambda: None): pass", decorator)
        context.items[0].context_expr.args[0].body = decorator
        context.body = body
        body = [context]
    function = written(f"def {definition.name}(): pass", definition)
    function.body = [*start, *body]
    function.lineno = function.end_lineno = place.function[1]

    # The function around it makes the shared variables free ones, and the class keeps private names private.
    outer = written(f"def outer({', '.join(shared)}): pass", definition)
    outer.body = [function]
    classes = [each for each in owners if isinstance(each, ast.ClassDef)]
    if classes:
        outer = changed(written(f"class {classes[-1].name}: pass", definition), body=[outer])
    whole = compiling.compile_quietly([outer], place.source.file, _future_flags(place))
    code = next(each for each in nested_code(whole) if sources.function_of(each) == place.function)
    sources.register(code, place.source)
    frames.continuations[id(code)] = code
    closure = tuple(frame.variables[name] if name in shared else CellType() for name in code.co_freevars)
    return FunctionType(code, frame.globals, code.co_name, None, closure)


def _with_explicit_super(node: Any, definition: ast.FunctionDef) -> Any:
    """`super()` takes the function's first argument, and the rest of a function has none."""
    arguments = [*definition.args.posonlyargs, *definition.args.args]
    if goes_on := _goes_on(node):
        node = changed(
            node,
            goes_on=GoingOn([_with_explicit_super(each, definition) for each in goes_on.rest_of_iteration]),
        )
    if isinstance(node, sources.DEFINITIONS) or not arguments:
        return node
    node = changed(
        node,
        **{
            name: [_with_explicit_super(each, definition) for each in block]
            for name, block in sources.blocks(node)
        },
    )
    for call in sources.calls_in(node):
        if isinstance(call.func, ast.Name) and call.func.id == "super" and not call.args:
            explicit = written(f"super(__class__, {arguments[0].arg})", call).value
            node = _replaced(node, call, ast.copy_location(explicit, call))
    return node


def context_of(evaluate_decorator: Callable[[], Any]) -> Any:
    """A decorator such as `torch.no_grad()` is a context too. Any other has done its part already."""
    try:
        decorator = evaluate_decorator()
    except NameError:  # it belongs to the class's body, or to an outer function
        return contextlib.nullcontext()
    if (
        isinstance(decorator, type)
        and hasattr(decorator, "__enter__")
        and decorator.__module__.startswith("torch")
    ):
        decorator = decorator()
    return decorator if hasattr(type(decorator), "__enter__") else contextlib.nullcontext()
