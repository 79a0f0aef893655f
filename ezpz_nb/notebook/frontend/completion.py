"""Makes completion, help and NameError know of the ranks. It wraps private parts of IPython's shell."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ezpz_nb.notebook.frontend.routing import Router
from ezpz_nb.protocol.requests import Complete, HasVariable, Inspect, Request, Value
from ezpz_nb.session.notebook_cluster import NotebookCluster


def answer_from_ranks(kernel: Any, cluster: NotebookCluster, router: Router) -> None:
    complete_locally, inspect_locally = kernel.do_complete, kernel.do_inspect

    def ask(
        request: Callable[[str, int], Request[Value]], code: str, cursor: int | None
    ) -> tuple[Value | None, int]:
        cursor = len(code) if cursor is None else cursor
        start = router.remote_code_start(code, cursor)
        if start is None:
            return None, 0
        return cluster.ask_first_rank(request(code[start:], cursor - start)), start

    def complete(code: str, cursor_pos: int | None) -> Any:
        found, start = ask(Complete, code, cursor_pos)
        if found is None:
            return complete_locally(code, cursor_pos)
        return {
            "status": "ok",
            "matches": found["matches"],
            "cursor_start": start + found["start"],
            "cursor_end": start + found["end"],
            "metadata": {},
        }

    def inspect(code: str, cursor_pos: int | None, detail_level: int = 0, *more: Any, **options: Any) -> Any:
        bundle, _ = ask(partial(Inspect, detail=detail_level), code, cursor_pos)
        if bundle is None:
            return inspect_locally(code, cursor_pos, detail_level, *more, **options)
        return {"status": "ok", "found": bool(bundle), "data": bundle, "metadata": {}}

    kernel.do_complete, kernel.do_inspect = complete, inspect


def hint_at_remote_names(shell: Any, cluster: NotebookCluster) -> None:
    show = getattr(shell, "_showtraceback", None)
    if show is None:
        return

    def show_with_hint(kind: type, error: BaseException, lines: list[str]) -> None:
        missing = (
            re.match(r"name '(\w+)' is not defined", str(error)) if isinstance(error, NameError) else None
        )
        if missing and cluster.ask_first_rank(HasVariable(missing[1]), even_if_busy=True):
            hint = (
                f"`{missing[1]}` is defined on the ranks, not in the notebook: start the cell with "
                f"%%distributed, or copy it with %ezpz_pull {missing[1]}"
            )
            lines = [*lines, hint]
        show(kind, error, lines)

    shell._showtraceback = show_with_hint
