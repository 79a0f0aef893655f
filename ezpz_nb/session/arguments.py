"""The flags of the magics."""

from __future__ import annotations

import argparse
import ast
import difflib
import functools
import keyword
import re
import shlex
from dataclasses import fields, replace
from typing import Any, NoReturn

from ezpz_nb.job.launch.options import LaunchOptions, add_launch_arguments, attach_launcher_args
from ezpz_nb.job.schedulers.request import JOB_FLAGS, JobRequest, add_job_arguments
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.profile import PROFILERS
from ezpz_nb.session.ranks.settings import Settings

ACTIONS = (
    "start",
    "status",
    "stop",
    "restart",
    "attach",
    "logs",
    "stacks",
    "interrupt",
    "wait",
    "doctor",
    "save",
    "restore",
    "snapshots",
)


def split(line: str) -> list[str]:
    """Split as a shell would, up to a comment."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would also take a # inside a word for a comment
    words = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            word = lexer.get_token()
            if word is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"Cannot read {line!r} ({str(error).lower()}): check its quotes.") from None
    return words


class MagicParser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)

    def read(self, line: str) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(attach_launcher_args(split(line)))
        if unknown:
            flags = [flag for action in self._actions for flag in action.option_strings]
            close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
            advice = f"did you mean {close[0]}?" if close else f"run {self.prog}? to see what it takes."
            raise UsageError(f"{self.prog} does not take {unknown[0]!r}: {advice}")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}; run {self.prog}? to see what it takes.")


def cluster_parser() -> MagicParser:
    parser = MagicParser("%ezpz_cluster")
    add = parser.add_argument
    add("action", nargs="?", default="start", choices=ACTIONS, metavar="ACTION", help=", ".join(ACTIONS))
    add(
        "name", nargs="?", metavar="NAME", help="for attach: which kept cluster; for save and restore: a path"
    )
    add_launch_arguments(parser)
    add_job_arguments(parser)
    add("--backend", metavar="B", help="ddp (default), deepspeed or horovod")
    for flag, kind in (("--tp", "tensor"), ("--pp", "pipeline"), ("--cp", "context")):
        add(flag, type=int, metavar="N", help=f"ranks in each {kind}-parallel group")
    add("--seed", type=int, metavar="S", help="seed every rank")
    add("--keep", type=float, metavar="MINUTES", help="outlive the kernel for so long")
    add("--autosave", type=float, metavar="MINUTES", help="save a snapshot so often (default: by its cost)")
    add(
        "--max-restarts", type=int, metavar="N", help="go on with a cell after a death, so many times at most"
    )
    add(
        "--spare-nodes", type=int, metavar="K", help="start no ranks on K nodes, which stand in for lost ones"
    )
    add("--idle-timeout", type=float, metavar="MINUTES", help="save and stop after so long without work")
    add("--keep-variables", action="store_true", help="for restart: move the variables to the new ranks")
    add(
        "--only",
        nargs="+",
        metavar="NAME",
        help="for restore: just these variables, and what is tied to them",
    )
    add(
        "--into",
        action="store_true",
        help="for restore: load into the present objects, on any number of ranks",
    )
    add("--reset-flags", action="store_true", help="for restart: a flag that is not given takes its default")
    switch = functools.partial(add, action="store_const")  # None unless it is given
    switch("--no-autosave", const=True, help="take no snapshot unless asked")
    switch("--no-final-save", dest="final_save", const=False, help="save none ahead of the job's end")
    switch("--check-collectives", const=True, help="raise when ranks disagree on a collective; slower")
    switch("--no-fork", dest="fork", const=False, help="have each rank import torch by itself")
    switch("--no-recovery", dest="recovery", const=False, help="patch nothing in torch, and repair nothing")
    add(
        "--recovery",
        dest="drills",
        action="store_true",
        help="for doctor: also try an error, Stop and a deadlock",
    )
    return parser


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of the line that describe a cluster, by name."""
    names = [*_field_names(Settings), *_field_names(LaunchOptions), *JOB_FLAGS]
    values = {name: getattr(arguments, name, None) for name in names}
    if getattr(arguments, "no_autosave", None):
        if values["autosave"]:
            raise UsageError("Give either --autosave or --no-autosave, not both.")
        values.update(autosave=0.0, final_save=False)
    return {name: value for name, value in values.items() if value is not None}


def settings_from(arguments: argparse.Namespace, old: Settings | None = None) -> Settings:
    """A flag that is not given stays as it is in `old`, or else has its default."""
    old = old or Settings(LaunchOptions())
    given = given_flags(arguments)
    asked = LaunchOptions.from_args(arguments)
    launch = {name: getattr(asked, name) for name in _field_names(LaunchOptions) if name in given}
    launch["env"] = (*old.launch.env, *asked.env)
    if asked.hosts or asked.hostfile:  # each takes the place of the other
        launch.update(hosts=asked.hosts, hostfile=asked.hostfile)
    job = dict(old.job.as_flags()) if old.job else {}
    job.update({name: given[name] for name in JOB_FLAGS if name in given})
    others = {name: given[name] for name in _field_names(Settings) if name in given}
    return replace(old, **others, launch=replace(old.launch, **launch), job=JobRequest.from_flags(**job))


def _field_names(dataclass: type) -> list[str]:
    return [field.name for field in fields(dataclass)]


def cell_parser() -> MagicParser:
    parser = MagicParser("%%distributed")
    parser.add_argument("--ranks", metavar="LIST", help="run on these ranks only, such as 0,2-3")
    return _with_flags_of_a_run(parser)


def resume_parser() -> MagicParser:
    parser = MagicParser("%ezpz_resume")
    parser.add_argument(
        "number", nargs="?", type=int, metavar="N", help="go on with In[N], and not the latest"
    )
    return _with_flags_of_a_run(parser)


def _with_flags_of_a_run(parser: MagicParser) -> MagicParser:
    add = parser.add_argument
    add("--timeout", type=float, metavar="S", help="stop the cell after S seconds")
    add("--profile", nargs="?", const="torch", choices=PROFILERS, help="profile operators, calls or memory")
    add("--background", action="store_true", help="return at once, and go on updating this cell's output")
    add("--find-nan", action="store_true", help="end the cell at the first value that is not finite; slower")
    return parser


def pull_parser() -> MagicParser:
    parser = MagicParser("%ezpz_pull")
    parser.add_argument("names", nargs="*", metavar="NAME", help="variables; or EXPRESSION as NAME")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rank", type=int, metavar="R", help="the rank to copy from (default: 0)")
    source.add_argument("--all", action="store_true", help="copy from every rank, as a list by rank")
    return parser


def metrics_parser() -> MagicParser:
    parser = MagicParser("%ezpz_metrics")
    add = parser.add_argument
    add(
        "--run", metavar="RUN", help="a run's name or path, its job's id, or -2 for the one before the latest"
    )
    add("--runs", nargs="+", metavar="RUN", default=[], help="several runs as one table, with a column run")
    add("--per-rank", action="store_true", help="one row a step and rank")
    add("--list", action="store_true", help="list the runs")
    add("--name", help="give the run a name")
    add("--plot", action="store_true", help="draw the run; each option below implies it")
    add("--overlay", nargs="+", metavar="RUN", default=[], help="draw these runs with it")
    add("--keys", nargs="+", metavar="NAME", default=[], help="draw these metrics only")
    add("--log-scale", action="store_true", help="logarithmic y axes")
    add("--smoothing", type=float, metavar="S", help="from 0 (none) to below 1")
    add("-h", "--help", action="store_true", help="show this")
    return parser


_LEADING_FLAG = re.compile(
    r"\s*(--(?:ranks|timeout)[= ]\s*\S+|--profile(?:[= ]\s*(?:torch|python|memory)(?=\s))?|--\w\S*)"
)


def split_statement(line: str) -> tuple[str, str]:
    """Split `--ranks 0 print(x)` into its flags and its code."""
    end = 0
    while match := _LEADING_FLAG.match(line, end):
        end = match.end()
    return line[:end], line[end:].strip()


_PULL_FLAGS = r"(?:\s*--(?:rank[= ]\s*\S+|all\b))*"
# Its groups are the flags in front, the expression, and the name with any flags after it.
_PULLED_AS = re.compile(
    rf"({_PULL_FLAGS})\s*([^#\s].*?)\s+as\s+([^\s'\"#]+(?:\s+-[^#]*)?)\s*(?:#.*)?", re.DOTALL
)


def split_pull(line: str) -> tuple[str | None, str]:
    """Split `x[0] as y --rank 1` into the expression, if there is one, and the rest."""
    match = _PULLED_AS.fullmatch(line)
    if not match:
        return None, line
    leading_flags, expression, rest = match.groups()
    if re.fullmatch(r"[\w\s,=-]*#.*", expression):  # the `as` is in a comment
        return None, line
    return expression, f"{rest} {leading_flags}"


def checked_expression(text: str, magic: str) -> str:
    """Return `text` without its comment, or raise if it is not one Python expression."""
    text = text.strip()
    if not text or text.startswith("#"):
        raise UsageError(f"{magic} needs a variable or an expression, such as model.")
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{magic} cannot read {text!r} as one Python expression: {error.args[0]}.") from None
    return ast.unparse(tree)


def split_at_commas(words: list[str]) -> list[str]:
    return [part for part in ",".join(words).split(",") if part]


def variable_names(words: list[str], magic: str) -> list[str]:
    names = list(dict.fromkeys(split_at_commas(words)))  # each once
    if not names:
        raise UsageError(f"Name the variables to copy, as in {magic} model data.")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            remedy = "write EXPRESSION as NAME" if magic == "%ezpz_pull" else "assign it to a name first"
            raise UsageError(f"{magic} takes names of variables, not {name!r}: {remedy}.")
    return names
