"""Makes completion, help and NameError know of the ranks. It wraps private parts of IPython's shell."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ezpz_nb.notebook.frontend.routing import Router
from ezpz_nb.protocol.requests import Complete, HasVariable, Inspect, Request, Value
from ezpz_nb.session.session import Session

_KEYSTROKE_SECONDS = 1.5


def _ask_first_rank(session: Session, request: Request[Value], even_if_busy: bool = False) -> Value | None:
    """Return rank 0's answer, or None if it cannot give one at once."""
    ranks = session.ranks
    state = ranks.state
    if state.phase != "running" or 0 not in state.free:
        return None
    if 0 in state.running and not even_if_busy:
        return None
    return ranks.owner.run(ranks.poll([0], request, _KEYSTROKE_SECONDS)).get(0)


def answer_from_ranks(kernel: Any, session: Session, router: Router) -> None:
    complete_locally = kernel.do_complete
    inspect_locally = kernel.do_inspect

    def ask(
        request: Callable[[str, int], Request[Value]], code: str, cursor: int | None
    ) -> tuple[Value | None, int]:
        """Return the rank's answer, and the offset in `code` at which the ranks' part begins."""
        cursor = len(code) if cursor is None else cursor
        start = router.remote_code_start(code, cursor)
        if start is None:
            return None, 0
        return _ask_first_rank(session, request(code[start:], cursor - start)), start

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

    kernel.do_complete = complete
    kernel.do_inspect = inspect


def hint_at_remote_names(shell: Any, session: Session) -> None:
    show = getattr(shell, "_showtraceback", None)
    if show is None:
        return

    def show_with_hint(kind: type, error: BaseException, lines: list[str]) -> None:
        missing = None
        if isinstance(error, NameError):
            missing = re.match(r"name '(\w+)' is not defined", str(error))
        if missing and _ask_first_rank(session, HasVariable(missing[1]), even_if_busy=True):
            hint = (
                f"`{missing[1]}` is defined on the ranks, not in the notebook: start the cell with "
                f"%%distributed, or copy it with %ezpz_pull {missing[1]}"
            )
            lines = [*lines, hint]
        show(kind, error, lines)

    shell._showtraceback = show_with_hint
