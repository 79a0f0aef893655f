"""Goes through a notebook as Run All would, and notes which process does what."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from typing import Any

from ezpz_nb.batch import parameters
from ezpz_nb.exported.commands import split_setting
from ezpz_nb.exporting import source, starting
from ezpz_nb.exporting.magics import Magic, Translator, magic_of, only_draws, without_timing
from ezpz_nb.exporting.plan import SKIP_TAG, Kind, Plan, Start, Step, has_expansion
from ezpz_nb.exporting.source import quoted
from ezpz_nb.notebook.frontend.placement import plan_cell
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.session import arguments
from ezpz_nb.views.text import plain

_SKIPPED = (SKIP_TAG, "skip-execution")  # `ezpz-nb submit` skips the second too
_PLACED = re.compile(r"((?:[^\S\n]*(?:#.*)?\n)*)([^\S\n]*%%(distributed|local)\b(.*)\n?)")
_LOADS = re.compile(r"(?m)^\s*%(?:re)?load_ext\s+ezpz_nb\b")
_TURNS_ON = re.compile(r"(?m)^\s*%ezpz_auto\s+on\b")
_COMMENT = re.compile(r"""(?m)#[^'"\n]*$""")  # with a quote in it, it might be inside a string
_DRAWS = re.compile(r"\b(pyplot|pylab|seaborn)\b|\.(plot|hist)[.(]")
_COMMENT_WIDTH = 100
_ONLY_REPORT = ("status", "logs", "stacks", "snapshots", "doctor")
_MOST_RANKS = 100_000  # for reading --ranks, if the start does not say how many there are


def read(notebook: Any) -> Plan:
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    reader = _Reader(Plan(module=_unused("notebook", code), flags=_unused("flags", code)))
    for cell in notebook.cells:
        if cell.cell_type == "code" and cell.source.strip():
            reader.read_cell(re.sub(r"\r\n?", "\n", cell.source), parameters.tags_of(cell))
        elif cell.cell_type == "markdown" and cell.source.strip():
            reader.plan.steps.append(Step("comment", source.comment(_wrapped(cell.source))))
    return reader.plan


def _wrapped(markdown: str) -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, _COMMENT_WIDTH, **options) for line in markdown.splitlines())


def _unused(name: str, code: str) -> str:
    code = _COMMENT.sub("", code)
    while re.search(rf"(?<![\w.]){name}\b", code):
        name += "_"
    return name


class _Reader:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._cell = 0
        self._is_automatic = False
        self._is_stopped = False
        self._background_cell: int | None = None
        self._parameters_cell: int | None = None
        self._sides_that_draw: set[Kind] = set()

    def read_cell(self, code: str, tags: list[str]) -> None:
        self._cell += 1
        lines = [line.strip() for line in code.split("\n") if line.strip()]
        self.plan.first_lines[self._cell] = plain(
            next((x for x in lines if not x.startswith("%%")), lines[0]), 50
        )
        if tag := next((tag for tag in tags if tag in _SKIPPED), None):
            self._add("comment", source.comment(f"Left out, since it has the tag {tag}."))
            return
        with self.plan.noting_refusal(self._cell):
            if "raises-exception" in tags:
                raise UsageError("It has the tag raises-exception, and a script cannot go on after an error.")
            if parameters.PAPERMILLS_TAG in tags:
                raise UsageError("papermill has added it, and its values would override the script's flags.")
            if parameters.TAG in tags:
                code = self._with_flags(code)
            if _LOADS.search(code) and not _TURNS_ON.search(code):
                self._is_automatic = False
            self._route(code)
            self._close_figures()

    def _close_figures(self) -> None:
        """A notebook does so after each cell, so that the next one does not draw into the same figure."""
        last_steps: dict[Kind, Step] = {
            step.kind: step for step in self._cell_steps() if step.kind in ("kernel", "ranks")
        }
        for step in self._cell_steps():
            if (
                step.kind in last_steps
                and step.kind not in self._sides_that_draw
                and _DRAWS.search(step.code)
            ):
                self._sides_that_draw.add(step.kind)
                self._note("A script shows no figures: save those that you want, with savefig.")
        for side in self._sides_that_draw & last_steps.keys():
            last_steps[side].code += f"{self.plan.module}.close_figures()\n"

    def _cell_steps(self) -> list[Step]:
        backwards = itertools.takewhile(lambda step: step.cell == self._cell, reversed(self.plan.steps))
        return list(backwards)[::-1]

    def _with_flags(self, code: str) -> str:
        if self._parameters_cell:
            raise UsageError(f"Cell {self._parameters_cell} has the tag parameters too: merge the two.")
        self._parameters_cell = self._cell
        code, self.plan.parameters = parameters.read_from_flags(code, self.plan.flags)
        return code

    def _add(self, kind: Kind, code: str, **details: Any) -> None:
        self.plan.steps.append(Step(kind, code, self._cell, **details))

    def _note(self, text: str) -> None:
        self.plan.notes.append((self._cell, text))

    def _route(self, code: str) -> None:
        if placed := _PLACED.match(code):
            heading, _, name, line = placed.groups()
            body = textwrap.dedent(code[placed.start(2) :]).partition("\n")[2]
            if heading.strip():
                self._add("comment", textwrap.dedent(heading).strip() + "\n")
            if name == "distributed":
                self._distributed(line, body)
            elif arguments.split(line):
                raise UsageError(f"%%local takes no flags: remove {line.strip()!r}.")
            else:
                self._in_kernel(body)
        elif self._is_automatic:
            plan = plan_cell(code)
            if plan.refusal:
                raise UsageError(plan.refusal.replace(" Nothing ran.", ""))
            if plan.wrapper:
                self._unwrap(plan.wrapper + "pass\n")
            for piece in plan.pieces:
                is_last = piece is plan.pieces[-1]
                if piece.place == "notebook":
                    self._in_kernel(piece.source, is_last)
                else:
                    self._on_ranks(piece.source, "0" if piece.place == "rank 0" else None, is_last)
        else:
            self._in_kernel(code)

    def _unwrap(self, code: str) -> str:
        """Return Python, without the magics that only time the code or hide its output."""
        python = source.to_python(code)
        body = source.parse(python).body
        magic = magic_of(body[0]) if len(body) == 1 else None
        if not magic or magic.name not in ("%%time", "%%capture"):
            return without_timing(python)
        if arguments.split(magic.line):
            raise UsageError(f"`{magic}` needs IPython: take that line out, or its arguments.")
        if magic.name == "%%capture":
            self._note("%%capture is left out, so the cell's output is printed.")
        return self._unwrap(magic.body)

    def _distributed(self, line: str, code: str) -> None:
        parser = arguments.cell_parser()
        if re.search(r"--timeout\b", line.partition("#")[0]):
            raise UsageError("A script cannot end a cell after --timeout and go on: take that flag out.")
        flags = parser.read(line)
        if flags.ranks is not None and not has_expansion(flags.ranks):
            parse_ranks(flags.ranks, (self.plan.start and self.plan.start.world_size) or _MOST_RANKS)
        for flag, is_given in (("--profile", flags.profile), ("--find-nan", flags.find_nan)):
            if is_given:
                self._note(f"{flag} is left out, and the cell runs without it.")
        self._on_ranks(code, flags.ranks)
        if flags.background:
            self._note("--background is left out, so the cell ends before the next one begins.")
            self._background_cell = self._cell

    def _require_ranks(self) -> None:
        if self._is_stopped:
            raise UsageError(
                "It needs the ranks after %ezpz_cluster stop, and a script has only one set of ranks."
            )
        if self.plan.start is None:
            self._note("No cell above starts the ranks, so the script sets them up with no flags.")
            self._start(Start())

    def _on_ranks(self, code: str, ranks: str | None, is_last: bool = True) -> None:
        self._require_ranks()
        self._background_cell = None  # the notebook would refuse this cell while that one runs
        self._add_code("ranks", self._unwrap(code), is_last, ranks=ranks)

    def _in_kernel(self, code: str, is_last: bool = True) -> None:
        """Cut the code at each of the magics that the ranks take part in."""
        python = self._unwrap(code)
        lines = source.lines_of(python)
        done = 0
        for statement in source.parse(python).body:
            if self.plan.start is None:
                self._note_early_variable(statement)
            magic = magic_of(statement)
            if not magic or not (handle := self._handler_of(magic)):
                continue
            own_lines = "".join(lines[statement.lineno - 1 : statement.end_lineno])
            if own_lines.strip() != ast.get_source_segment(python, statement):
                raise UsageError(f"`{magic}` shares its line with other code: give it a line of its own.")
            self._add_code("kernel", "".join(lines[done : statement.lineno - 1]), is_last=False)
            done = statement.end_lineno or statement.lineno
            handle(magic)
        self._add_code("kernel", "".join(lines[done:]), is_last)

    def _handler_of(self, magic: Magic) -> Any:
        if magic.name in ("%env", "%set_env") and self.plan.start is None and _fixed_setting(magic):
            return self._set_early
        return {
            "%ezpz_cluster": self._cluster,
            "%ezpz_push": self._push,
            "%ezpz_pull": self._pull,
            "%ezpz_auto": self._switch,
            "%ezpz_resume": self._resume,
            "%distributed": lambda magic: self._distributed(*arguments.split_statement(magic.line)),
            "%%distributed": lambda magic: self._distributed(magic.line, magic.body),
            "%%local": lambda magic: self._in_kernel(magic.body),
        }.get(magic.name)

    def _set_early(self, magic: Magic) -> None:
        name, _ = split_setting(magic.line)
        if any(step.kind == "kernel" and name in step.code for step in self.plan.steps):
            self._add("kernel", f"{self.plan.module}.set_variable({quoted(magic.line)})\n")
        else:
            self._add("comment", source.comment(f"The top of the script sets {name}."))

    def _note_early_variable(self, statement: ast.stmt) -> None:
        """The notebook's ranks would start with such a variable, so the script sets it at its top."""
        magic = magic_of(statement)
        if magic and magic.name in ("%env", "%set_env") and (setting := _fixed_setting(magic)):
            self.plan.early_variables.update([setting])
        elif isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Subscript):
            name, value = (getattr(each, "value", None) for each in (target.slice, statement.value))
            if ast.unparse(target.value) == "os.environ" and isinstance(name, str) and isinstance(value, str):
                self.plan.early_variables[name] = value

    def _add_code(self, side: Kind, python: str, is_last: bool, **details: Any) -> None:
        if self._background_cell and re.search(r"run_line_magic\('ezpz_metrics'", python):
            self._refuse_during_background("%ezpz_metrics")
        python = self._without_future_imports(side, python)
        if is_last:
            python = self._showing_last_value(python)
        code = Translator(self.plan, self._cell, side).translate(python).strip("\n").rstrip()
        if code:
            source.check_compiles(code)
            self._add(side if source.parse(code).body else "comment", code + "\n", **details)

    def _without_future_imports(self, side: Kind, python: str) -> str:
        """They must stand at the top of a script. Only `annotations` has any effect."""
        found = [
            each
            for each in source.parse(python).body
            if isinstance(each, ast.ImportFrom) and each.module == "__future__"
        ]
        if any(alias.name == "annotations" for each in found for alias in each.names):
            self.plan.future_annotations.setdefault(side, self._cell)
        lines = source.lines_of(python)
        alone = [each for each in found if lines[each.lineno - 1].strip() == ast.unparse(each)]
        return source.replace(python, [(each, "" if each in alone else "pass") for each in found])

    def _showing_last_value(self, python: str) -> str:
        body = source.parse(python).body
        if not body or not isinstance(last := body[-1], ast.Expr):
            return python
        magic = magic_of(last)
        if magic and not _has_value(magic):
            return python
        rest_of_line = source.lines_of(python)[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
        if rest_of_line.lstrip().startswith(b";") or _returns_nothing(last.value):
            return python
        text = ast.get_source_segment(python, last)
        if isinstance(last.value, ast.Tuple):
            text = f"({text})"
        return source.replace(python, [(last, f"{self.plan.module}.show({text})")])

    def _refuse_during_background(self, what: str) -> None:
        if self._background_cell:
            raise UsageError(
                f"{what} acts while cell {self._background_cell} runs in the background, at a moment that a "
                "script cannot repeat: put %ezpz_cluster wait before it."
            )

    def _cluster(self, magic: Magic) -> None:
        flags = starting.read_line(magic.line)
        action = flags.action
        if action in _ONLY_REPORT or flags.dry_run:
            self._note(f"`{magic}` is left out: it only shows something.")
            self._add("comment", source.comment(f"Left out: {magic}"))
        elif action == "wait":
            self._background_cell = None
        elif action in ("stop", "interrupt"):
            self._refuse_during_background(f"`{magic}`")
            self._is_stopped = self._is_stopped or (action == "stop" and self.plan.start is not None)
        elif action == "start":
            self._start(starting.start_from(flags))
            if flags.time:
                self._note(
                    "A script submits no job for its ranks: give it to `ezpz-nb submit`, with these flags."
                )
        elif action == "save":
            raise UsageError(
                "A script takes no snapshots: save what you need with torch.save or a backend's save."
            )
        elif action == "restore":
            raise UsageError("A script restores no snapshots: ezpz.read_snapshot reads the variables of one.")
        else:
            raise UsageError(
                f"`{magic}` changes the ranks, and a script has only those that it was launched on."
            )

    def _start(self, start: Start) -> None:
        if self.plan.start is not None:
            if start != self.plan.start or self._is_stopped:
                raise UsageError("It starts the ranks a second time, and a script has only one set of ranks.")
            return
        self.plan.start = start
        options = [f"{name}={quoted(text)}" for name, text in start.setup.items() if start.names_variables]
        if options or any(step.kind == "kernel" for step in self.plan.steps):
            self._add("start", f"{self.plan.module}.start({', '.join(options)})\n")

    def _push(self, magic: Magic) -> None:
        self._require_ranks()
        self._refuse_during_background("%ezpz_push")
        names = arguments.variable_names(_fixed_words(magic, magic.line), "%ezpz_push")
        self._add("push", f"{self.plan.module}.push({', '.join(map(quoted, names))})\n", names=tuple(names))

    def _pull(self, magic: Magic) -> None:
        self._require_ranks()
        self._refuse_during_background("%ezpz_pull")
        expression, rest = arguments.split_pull(magic.line)
        _fixed_words(magic, rest)
        flags = arguments.pull_parser().read(rest)
        names = arguments.variable_names(flags.names, "%ezpz_pull")
        given = [quoted(name) for name in names]
        if expression and len(names) > 1:
            raise UsageError("%ezpz_pull takes one EXPRESSION as NAME at a time.")
        if expression:
            given.append(f"expression={quoted(arguments.checked_expression(expression, '%ezpz_pull'))}")
        if flags.all:
            given.append("all_ranks=True")
        elif flags.rank:
            given.append(f"rank={flags.rank}")
        self._add("pull", f"{self.plan.module}.pull({', '.join(given)})\n", names=tuple(names))

    def _switch(self, magic: Magic) -> None:
        words = arguments.split(magic.line)
        if words not in ([], ["on"], ["off"]):
            raise UsageError(f"%ezpz_auto takes on or off, not {magic.line!r}.")
        if words:
            self._is_automatic = words == ["on"]

    def _resume(self, magic: Magic) -> None:
        raise UsageError("%ezpz_resume goes on with a cell that was cut off, and in a script none is.")


def _fixed_words(magic: Magic, text: str) -> list[str]:
    words = arguments.split(text)
    if any(map(has_expansion, words)):
        raise UsageError(f"`{magic}` takes names or a rank from a variable: write them out.")
    return words


def _fixed_setting(magic: Magic) -> tuple[str, str] | None:
    is_setting = "=" in magic.line or " " in magic.line
    return split_setting(magic.line) if is_setting and not has_expansion(magic.line) else None


def _has_value(magic: Magic) -> bool:
    if magic.name == "%ezpz_metrics":
        return not only_draws(magic.line) and "--name" not in magic.line
    return magic.name == "!!"


def _returns_nothing(value: ast.expr) -> bool:
    if not isinstance(value, ast.Call):
        return False
    name = ast.unparse(value.func).rpartition(".")[2]
    return name in ("print", "display", "show", "barrier", "backward", "zero_grad", "save")
