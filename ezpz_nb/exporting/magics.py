"""Translates the magics and shell lines that act inside one process. The others are in `reading.py`."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from IPython.core import magic_arguments
from IPython.core.error import UsageError as IPythonUsageError
from IPython.core.magics.osm import OSMagics
from IPython.utils.process import arg_split

from ezpz_nb.exported.commands import split_setting
from ezpz_nb.exporting import source
from ezpz_nb.exporting.plan import Kind, Plan, has_expansion
from ezpz_nb.exporting.source import quoted
from ezpz_nb.notebook.frontend.placement import plan_cell
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments
from ezpz_nb.views.text import plain

_PREFIXES = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!", "getoutput": "!!"}
_ONLY_SHOW = re.compile(
    r"%(ezpz_(whos|inspect|profile|debug)|pinfo2?|pdef|pdoc|psource|pfile|psearch|whos?|who_ls|pwd|history"
    r"|lsmagic|tb|debug|pycat|tensorboard)|%%(html|HTML|markdown|latex|svg|SVG|javascript|js)"
)
_ONLY_FOR_A_NOTEBOOK = re.compile(r"%(matplotlib|config|autoreload|xmode|pdb|precision|pprint|colors)")
_HARMLESS_EXTENSIONS = ("ezpz_nb", "autoreload", "tensorboard")
_INSTALLERS = ("%pip", "%conda", "%mamba", "%micromamba", "%uv")
_SHELL_ALIASES = ("%ls", "%cat", "%mkdir", "%rmdir", "%rm", "%cp", "%mv")
_OWN_COMMAND = re.compile(r"\bezpz[-_]nb\s+(export|submit)\b")
_RUN = re.compile(r"(?P<shared>-i\s+)?(?P<module>-m\s*)?(?P<line>[^-\s].*)")


class Magic(NamedTuple):
    name: str  # with its prefix. A shell line is `!`, or `!!` if its output is the value.
    line: str
    body: str = ""

    def __str__(self) -> str:
        separator = "" if self.name.startswith("!") else " "
        return plain(f"{self.name}{separator}{self.line}".strip(), 80)


class _LeftOut(NamedTuple):
    reason: str | None  # None if nobody would miss it


def magic_of(node: ast.AST) -> Magic | None:
    """Return the magic that IPython has turned into this call, or into this statement."""
    call = node.value if isinstance(node, ast.Expr) else node
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return None
    prefix = _PREFIXES.get(call.func.attr)
    if not prefix or ast.unparse(call.func.value) != "get_ipython()" or call.keywords:
        return None
    words = [
        each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    if len(words) != len(call.args) or len(words) != {"%": 2, "%%": 3}.get(prefix, 1):
        return None
    if prefix.startswith("!"):
        return Magic(prefix, words[0].strip())
    return Magic(prefix + words[0], words[1].strip(), *words[2:])


def without_timing(code: str) -> str:
    """Put the statement of each `%time` in its place."""
    while "get_ipython" in code:
        edits = [
            (node, source.to_python(magic.line).strip() or "None")
            for node in ast.walk(source.parse(code))
            if isinstance(node, ast.Call) and (magic := magic_of(node)) and _is_plain_time(magic)
        ]
        if not edits:
            break
        code = source.replace(code, edits)
    return code


def _is_plain_time(magic: Magic) -> bool:
    return magic.name == "%time" and not magic.line.startswith("--")


def only_draws(metrics_line: str) -> bool:
    return bool(re.search(r"(?<!\S)(--(plot|overlay|keys|log-scale|smoothing|help)|-h)\b", metrics_line))


class Translator:
    """Works on the code of one cell, for one side."""

    def __init__(self, plan: Plan, cell: int, side: Kind) -> None:
        self._plan, self._cell, self._side = plan, cell, side

    def translate(self, code: str) -> str:
        if "get_ipython" not in code:
            return code
        tree = source.parse(code)
        statements = {each.value: each for each in ast.walk(tree) if isinstance(each, ast.Expr)}
        edits: list[tuple[ast.expr | ast.stmt, str]] = []
        for node in ast.walk(tree):
            if not isinstance(node, ast.Call) or not (magic := magic_of(node)):
                continue
            statement = statements.get(node)
            result = self._translate(magic)
            if isinstance(result, str):
                edits.append((node, result))
            elif statement and ast.get_source_segment(code, statement) == _line_of(code, statement):
                edits.append((statement, self._leave_out(magic, result.reason, statement in tree.body)))
            else:
                raise UsageError(f"The cell uses the value of `{magic}`, which only a notebook can give.")
        return source.replace(code, edits)

    def _leave_out(self, magic: Magic, reason: str | None, is_top_level: bool) -> str:
        if reason:
            self._plan.notes.append((self._cell, f"`{magic}` is left out: {reason}."))
        return f"# Left out: {magic}" if is_top_level else f"pass  # Left out: {magic}"

    def _call(self, function: str, *given: str) -> str:
        return f"{self._plan.module}.{function}({', '.join(given)})"

    def _translate(self, magic: Magic) -> str | _LeftOut:
        name, line = magic.name, magic.line
        if name.startswith("%ezpz_") and self._side == "ranks":
            raise UsageError(f"{name} works only in the notebook's kernel: move it to a cell of its own.")
        if _ONLY_SHOW.fullmatch(name):
            return _LeftOut("it only shows something")
        if _ONLY_FOR_A_NOTEBOOK.fullmatch(name):
            return _LeftOut(None)
        if name in ("%load_ext", "%reload_ext") and line.partition("#")[0].strip() in _HARMLESS_EXTENSIONS:
            return _LeftOut(None)
        if name in _INSTALLERS:
            return _LeftOut("install what the script needs before you launch it")
        if name in ("!", "!!"):
            return self._shell(magic)
        if name in _SHELL_ALIASES:
            return self._shell(Magic("!", f"{name[1:]} {line}".strip()))
        if name in ("%env", "%set_env"):
            return self._environment(line)
        if name == "%cd":
            return self._directory(magic)
        if name == "%run":
            return self._run(magic)
        if name in ("%%writefile", "%%file"):
            return self._write_file(magic)
        if name == "%ezpz_metrics":
            return self._metrics(line)
        if name.startswith("%ezpz_") or name.endswith("%distributed"):
            raise UsageError(
                f"`{magic}` is inside a block or an assignment: give it a line at the top level."
            )
        raise UsageError(f"`{magic}` needs IPython: write it in plain Python.")

    def _shell(self, magic: Magic) -> str | _LeftOut:
        if _OWN_COMMAND.search(magic.line):
            raise UsageError(f"`{magic}` would run again each time that the script does.")
        is_installer = plan_cell(f"!{magic.line}").places != {"ranks"}
        if not is_installer:
            return self._call("shell" if magic.name == "!" else "shell_output", quoted(magic.line))
        if re.search(r"&&|;", magic.line):
            raise UsageError(
                f"`{magic}` installs packages, which a script must not: give that a line of its own."
            )
        return _LeftOut("install what the script needs before you launch it")

    def _environment(self, line: str) -> str | _LeftOut:
        if "=" not in line and " " not in line:
            return _LeftOut("it only shows something")
        split_setting(line)
        return self._call("set_variable", quoted(line))

    def _directory(self, magic: Magic) -> str:
        words = [word for word in arg_split(magic.line, posix=True, strict=False) if word != "-q"]
        if len(words) != 1 or words[0].startswith("-"):
            raise UsageError(f"`{magic}` does not name one folder: write os.chdir(...).")
        return self._call("change_directory", quoted(words[0]))

    def _run(self, magic: Magic) -> str:
        match = _RUN.fullmatch(magic.line)
        if not match:
            raise UsageError(f"`{magic}` needs IPython: of the flags of %run, only -i and -m are translated.")
        target = match["line"].split()[0].strip("'\"")
        if target.lower().endswith((".ipy", ".ipynb")):
            raise UsageError(f"`{magic}` runs cells, which need IPython: copy them into this notebook.")
        if not match["module"]:
            self._plan.files[target if target.endswith(".py") else f"{target}.py"] = self._cell
        options = [f"{option}=True" for option in ("module", "shared") if match[option]]
        return self._call("run", quoted(match["line"]), *options)

    def _write_file(self, magic: Magic) -> str:
        try:
            options = magic_arguments.parse_argstring(OSMagics.writefile, magic.line)
        except (IPythonUsageError, ValueError) as error:
            raise UsageError(f"Cannot read `{magic}`: {error}.") from None
        name = options.filename.strip("'\"")
        self._plan.files[name] = self._cell
        append = ["append=True"] if options.append else []
        return self._call("write_file", quoted(name), source.quoted_lines(magic.body), *append)

    def _metrics(self, line: str) -> str | _LeftOut:
        if only_draws(line):
            return _LeftOut("it only shows something")
        if not has_expansion(line):
            arguments.metrics_parser().read(line)
        return self._call("metrics", *([quoted(line)] if line else []))


def _line_of(code: str, statement: ast.stmt) -> str:
    return source.lines_of(code)[statement.lineno - 1].strip()
