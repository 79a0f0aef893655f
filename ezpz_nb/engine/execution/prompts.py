"""`input()` and the debugger on a rank, answered from the notebook's input box."""

from __future__ import annotations

import builtins
import getpass
import os
import pdb
import queue
import sys
from collections import Counter
from types import FrameType
from typing import Any

from IPython.core.debugger import Pdb

from ezpz_nb.engine.execution.outbox import Outbox
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.events import Prompt, Resumed


class _Debugger(Pdb):
    def __init__(self, prompts: Prompts, key: str) -> None:
        super().__init__()
        self._prompts = prompts
        self._key = key
        self.nosigint = True  # pdb must not replace the engine's handler for Stop
        self.use_rawinput = True

    def cmdloop(self, intro: Any = None) -> None:
        self._prompts.debugging = True
        try:
            super().cmdloop()
        except KeyboardInterrupt:  # pdb would swallow it and ask again
            self.set_quit()
        finally:
            self._prompts.debugging = False
            # The ranks held at this breakpoint must run too, or stepping over a collective would hang.
            self._prompts.resumed(self._key)


class Prompts:
    def __init__(self, outbox: Outbox, interrupts: Interrupts) -> None:
        self.debugging = False
        self.open: Prompt | None = None  # the prompt that awaits its answer
        self._outbox = outbox
        self._interrupts = interrupts
        self._answers: queue.Queue[tuple[str, str | None]] = queue.Queue()
        self._visits: Counter[str] = Counter()
        self._pid = os.getpid()
        builtins.input = self._input  # type: ignore[assignment]
        getpass.getpass = self._password
        sys.breakpointhook = pdb.set_trace = self._breakpoint

    def begin(self) -> None:
        self._visits.clear()
        self._answers = queue.Queue()

    def answer(self, key: str, text: str | None) -> None:
        self._answers.put((key, text))

    def resumed(self, key: str) -> None:
        if self._outbox.cell is not None:
            self._outbox.send(Resumed(self._outbox.cell, key))

    def post_mortem(self, error: BaseException | None) -> None:
        trace = error.__traceback__ if error else None
        if trace is None:
            raise UsageError("This rank has no failed cell to look into.")
        debugger = _Debugger(self, "")
        debugger.reset()
        debugger.interaction(None, trace.tb_next or trace)

    def _input(self, prompt: object = "") -> str:
        return self._text("debugger" if self.debugging else "input", str(prompt))

    def _password(self, prompt: str = "Password: ", stream: Any = None, **_: Any) -> str:
        return self._text("password", prompt)

    def _text(self, kind: str, prompt: str) -> str:
        text = self._ask(self._key(sys._getframe(2)), kind, prompt)
        if text is None:
            raise EOFError("This front end cannot ask for input.")
        return text

    def _breakpoint(self, *_: Any, **__: Any) -> None:
        frame = sys._getframe(1)
        key = self._key(frame)
        if os.environ.get("PYTHONBREAKPOINT") != "0" and self._ask(key, "breakpoint") is not None:
            _Debugger(self, key).set_trace(frame)

    def _key(self, caller: FrameType) -> str:
        """Identify a prompt by its line and how often that has run, so that ranks can share one answer."""
        site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self._visits[site] += 1
        return f"{site}:{self._visits[site]}"

    def _ask(self, key: str, kind: str, text: str = "") -> str | None:
        cell = self._outbox.cell
        if cell is None or os.getpid() != self._pid:
            return None
        self.open = Prompt(cell, key, kind, text)
        try:
            self._outbox.send(self.open)
            return self._await_answer(cell, key)
        finally:
            self.open = None

    def _await_answer(self, cell: int, key: str) -> str | None:
        while self._outbox.cell == cell:
            self._interrupts.check()
            try:
                answered, answer = self._answers.get(timeout=0.05)
            except queue.Empty:
                continue
            if answered == key:
                return answer
        return None
