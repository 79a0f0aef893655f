"""Decides which of the ranks' requests for input reach the user."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ezpz_nb.protocol.events import Prompt
from ezpz_nb.protocol.requests import Answer
from ezpz_nb.session.ranks.client import Ranks

# How long a rank at a breakpoint waits for a lower one to reach it too.
_BREAKPOINT_SECONDS = 1.0


@dataclass
class Question:
    """One prompt, and the ranks that wait at it."""

    prompt: Prompt
    ranks: list[int]
    since: float


class Prompter:
    def __init__(self, ranks: Ranks, ask_user: Callable[[Prompt], None]) -> None:
        self._ranks = ranks
        self._ask_user = ask_user
        self._waiting: dict[str, Question] = {}
        self._answers: dict[str, str | None] = {}  # for ranks that ask later
        self._asked: str | None = None  # the key of the prompt that the user is answering
        self._debugging: str | None = None  # the key of the breakpoint at which the debugger is open

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._debugging)

    def add(self, rank: int, prompt: Prompt, now: float) -> None:
        if prompt.kind != "debugger" and prompt.key in self._answers:
            self._ranks.tell([rank], Answer(prompt.key, self._answers[prompt.key]))
        else:
            self._waiting.setdefault(prompt.key, Question(prompt, [], now)).ranks.append(rank)

    def settle(self, key: str, text: str | None) -> None:
        """Give the user's answer, or end the wait of the ranks held at a breakpoint."""
        if key == self._asked:
            self._asked = None
        if key == self._debugging:
            self._debugging = None
        if question := self._waiting.pop(key, None):
            self._answers[key] = text
            self._ranks.tell(question.ranks, Answer(key, text))

    def tick(self, now: float, running: Collection[int]) -> None:
        """Show the user the next prompt, or give the debugger to the lowest rank at a breakpoint."""
        for key, question in self._waiting.items():
            if self._asked:
                return
            if question.prompt.kind != "breakpoint":
                if not self._debugging or question.prompt.kind == "debugger":
                    self._asked = key
                    self._ask_user(question.prompt)
            elif not self._debugging:
                lowest = min(question.ranks)
                is_lowest_running = all(rank >= lowest for rank in running)
                if is_lowest_running or now - question.since > _BREAKPOINT_SECONDS:
                    self._debugging = key
                    question.ranks.remove(lowest)
                    self._ranks.tell([lowest], Answer(key, "debug"))
