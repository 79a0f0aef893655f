"""Says when a cell defines a class again while instances of the old one exist."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ezpz_nb.transfer import instances


def watch(shell: Any) -> None:
    known: dict[str, weakref.ref[type]] = {}  # classes by name, even if the name has been deleted

    def note_classes(*_: object) -> None:
        for name, value in list(shell.user_ns.items()):
            if issubclass(type(value), type) and name == value.__name__:
                known[name] = weakref.ref(value)

    def report(*_: object) -> None:
        namespace = shell.user_ns
        replaced = []
        for name, reference in known.items():
            old = reference()
            if old is not None and instances.is_redefinition(old, namespace.get(name)):
                replaced.append(old)
        # The kernel shows a line once, however many ranks write it.
        if replaced and (notice := instances.notice(replaced, namespace)):
            print(notice, file=sys.stderr)
        note_classes()

    shell.events.register("pre_run_cell", note_classes)  # a push or a restore may have come between
    shell.events.register("post_run_cell", report)
