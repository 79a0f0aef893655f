"""The magics, which are thin over a Cluster."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_cell_magic, line_magic, magics_class, no_var_expand

from ezpz_nb.notebook import cluster_magic
from ezpz_nb.notebook.frontend import completion, panel, queueing
from ezpz_nb.notebook.frontend.routing import Router, in_place_of_magic
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments, operations
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.metrics import dashboard_widget

_CLUSTER = arguments.cluster_parser()
_CELL = arguments.cell_parser()
_RESUME = arguments.resume_parser()
_PULL = arguments.pull_parser()
_BRACKETS = r"\[[^\]]*\]"


def _with_brackets_quoted(line: str) -> str:
    """The quotes, commas and spaces between brackets are Python's, as in `cfg["a b"]` and `x[0, 1]`."""
    quoted_or_brackets = f"""("[^"]*"|'[^']*')|{_BRACKETS}"""
    return re.sub(quoted_or_brackets, lambda match: match[1] or shlex.quote(match[0]), line)


def _with_flags(parser: arguments.MagicParser) -> Callable[[Any], Any]:
    def document(magic: Any) -> Any:
        magic.__doc__ = f"{magic.__doc__}\n\n{parser.format_help()}"
        return magic

    return document


@magics_class
class EzpzMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, cluster: Cluster | None = None) -> None:
        super().__init__(shell)
        self.cluster = cluster or Cluster()
        self.router = Router(shell, lambda: panel.announce(shell))

    @line_magic
    @_with_flags(_CLUSTER)
    def ezpz_cluster(self, line: str) -> None:
        """Start, inspect or stop the ranks."""
        cluster_magic.serve(self.cluster, _CLUSTER.read(line))

    @no_var_expand
    @line_cell_magic
    @_with_flags(_CELL)
    def distributed(self, line: str, cell: str | None = None) -> None:
        """Run this cell on the ranks. `%distributed STATEMENT` runs one line."""
        if cell is None:
            line, source = arguments.split_statement(line)
        else:
            source = in_place_of_magic(f"%%distributed {line}", cell)
        if "$" in line or "{" in line:
            line = self.shell.var_expand(line, depth=2)
        flags = _CELL.read(line)
        if not source:
            raise UsageError("Give a statement, as in %distributed print(rank).")
        self.cluster.run(source, **vars(flags))

    @line_magic
    @_with_flags(_RESUME)
    def ezpz_resume(self, line: str) -> None:
        """Go on with the cell that was cut off by Stop, an error, a dead rank or the end of a job."""
        self.cluster.resume(**vars(_RESUME.read(line)))

    @line_magic
    def ezpz_push(self, line: str) -> None:
        """Copy variables from the notebook to every rank: %ezpz_push NAME [NAME ...]"""
        names = arguments.variable_names(arguments.split(line), "%ezpz_push")
        for name in names:
            if name not in self.shell.user_ns:
                raise UsageError(f"The notebook has no variable `{name}`: define it, then push it.")
        self.router.order.check_push(names)
        self.cluster.push({name: self.shell.user_ns[name] for name in names})

    @no_var_expand
    @line_magic
    @_with_flags(_PULL)
    def ezpz_pull(self, line: str) -> None:
        """Copy variables from a rank into the notebook, or evaluate `EXPRESSION as NAME` there."""
        expression, rest = arguments.split_pull(line)  # IPython must not expand an expression's braces
        flags = _PULL.read(self.shell.var_expand(rest, depth=2))
        names = arguments.variable_names(flags.names, "%ezpz_pull")
        if expression:
            expression = arguments.checked_expression(expression, "%ezpz_pull")
        if expression and len(names) > 1:
            raise UsageError("%ezpz_pull takes one EXPRESSION as NAME at a time.")
        ranks = None if flags.all else [flags.rank or 0]
        self.cluster.execute(operations.PullVariables(names, ranks, expression, into=self.shell.user_ns))

    @line_magic
    def ezpz_whos(self, line: str) -> Any:
        """List the ranks' variables, and whether they agree: %ezpz_whos [NAME, PATTERN or cfg.lr ...]"""
        parser = arguments.MagicParser("%ezpz_whos")
        parser.add_argument("patterns", nargs="*", metavar="PATTERN")
        words = parser.read(_with_brackets_quoted(line)).patterns
        return self.cluster.whos(*re.findall(f"(?:{_BRACKETS}|[^,])+", ",".join(words)))

    @no_var_expand
    @line_magic
    def ezpz_inspect(self, line: str) -> Any:
        """Show a model, optimizer, state dict or tensor across the ranks: %ezpz_inspect EXPRESSION"""
        return self.cluster.inspect(line)

    @line_magic
    @_with_flags(arguments.metrics_parser())
    def ezpz_metrics(self, line: str) -> Any:
        """Return the latest run as a DataFrame."""
        from ezpz_nb.notebook import metrics_magic  # it imports numpy, which %load_ext does without

        return self.cluster.execute(operations.ReadMetrics(partial(metrics_magic.serve, line=line)))

    @line_magic
    def ezpz_profile(self, line: str) -> Any:
        """Return the latest profile, with its `ops` and `ranks` tables, `trace_paths` and `for_rank()`."""
        arguments.MagicParser("%ezpz_profile").read(line)
        return self.cluster.profile()

    @line_magic
    def ezpz_debug(self, line: str) -> None:
        """Open the debugger where a rank failed: %ezpz_debug [RANK]"""
        parser = arguments.MagicParser("%ezpz_debug")
        parser.add_argument("rank", nargs="?", type=int, metavar="RANK")
        self.cluster.debug(parser.read(line).rank)

    @line_cell_magic
    def ezpz_auto(self, line: str, cell: str | None = None) -> None:
        """%ezpz_auto on runs every cell on the ranks, except %%local ones. %ezpz_auto off ends that."""
        if cell is not None:  # the router sends cells this way, which leaves their line numbers as they are
            self.cluster.run(cell, ranks=line.strip() or None)
            return
        words = arguments.split(line)
        if words not in ([], ["on"], ["off"]):
            raise UsageError(f"%ezpz_auto takes on or off, not {line.strip()!r}.")
        if words:
            self.router.switch(words == ["on"])
        where = "on the ranks, unless they start with %%local" if self.router.automatic else "in the notebook"
        print(f"Cells run {where}.")

    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run this cell in the notebook's own kernel, even under %ezpz_auto on."""
        # The router has already dealt with every well-formed use.
        raise UsageError(f"%%local takes no flags: remove {line.strip()!r}.")

    def report_background_failure(self, *_: object) -> None:
        if error := self.cluster.execute(operations.TakeBackgroundFailure()):
            first_line = str(error).partition("\n")[0].rstrip(":")
            print(
                f"The background cell failed ({first_line}). %ezpz_cluster wait shows how.", file=sys.stderr
            )


def register(shell: Any, cluster: Cluster | None = None) -> None:
    if EzpzMagics.__name__ in shell.magics_manager.registry:  # %reload_ext must not lose the ranks
        return
    magics = EzpzMagics(shell, cluster)
    shell.register_magics(magics)
    shell.input_transformers_cleanup.append(magics.router.transform)
    shell.events.register("pre_run_cell", magics.router.say_remark)
    shell.events.register("post_run_cell", magics.router.order.note_end)
    shell.events.register("post_run_cell", magics.report_background_failure)
    session = magics.cluster.session
    completion.hint_at_remote_names(shell, session)
    if kernel := getattr(shell, "kernel", None):
        completion.answer_from_ranks(kernel, session, magics.router)
        queueing.run_cells_sent_after_stop(kernel, session.stop_pressed_at)
        dashboard_widget.open_in_jupyterlab(shell)
    panel.install(shell, magics.cluster, magics.router)
