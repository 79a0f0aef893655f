"""A rank's side of %ezpz_whos and %ezpz_inspect, and the expressions of a pull. They run on side threads."""

from __future__ import annotations

import collections
import fnmatch
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ezpz_nb.dist import accelerator
from ezpz_nb.inspection import expressions, variables
from ezpz_nb.inspection.function_locals import Locals, resolve, with_locals
from ezpz_nb.inspection.holdings import Holdings
from ezpz_nb.inspection.models import Describer
from ezpz_nb.inspection.watchdog import Watchdog
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import Brief, Details, VariableView, names_a_part, split

_SECONDS = 10.0


class Looks:
    def __init__(
        self,
        shell: Any,
        standard: Mapping[str, Any],
        device: torch.device,
        memory: Callable[[], tuple[int, int]],
        function_locals: Callable[[], Locals],
    ) -> None:
        self.evaluated: dict[str, Any] = {}  # for a pull, by the name that it is to get
        self._shell, self._standard, self._device, self._memory = shell, standard, device, memory
        self._function_locals = function_locals
        self._ended = collections.deque[str](maxlen=64)
        self._details: dict[str, Details] = {}  # by job
        self._summarisers: dict[str, variables.Summariser] = {}  # by job

    def list_variables(self, request: requests.ListVariables) -> dict[str, VariableView]:
        if request.paths is not None:
            return self._summarisers[request.job].summarise_parts(request.paths)
        watchdog, namespace = self._watchdog(request), self._shell.variables()
        named = with_locals({}, self._function_locals()) if request.patterns else {}
        namespace = {**{name: named[name] for name in request.patterns if name in named}, **namespace}
        found = variables.chosen(
            namespace, {**self._shell.user_ns_hidden, **self._standard}, request.patterns
        )
        for pattern in filter(names_a_part, request.patterns):
            if fnmatch.filter(found, pattern):  # `loss[12]` has matched `loss1`
                continue
            try:
                found[pattern], _ = self._value_of(pattern, watchdog, request.still)
            except expressions.Absent:
                continue  # another rank may have it
        holdings = Holdings({**namespace, **found})
        summariser = variables.Summariser(found, set(request.patterns), holdings, watchdog, request.still)
        self._summarisers[request.job] = summariser
        if request.job in self._ended:
            self._summarisers.pop(request.job, None)
        return summariser.summarise()

    def _value_of(self, source: str, watchdog: Watchdog, still: bool) -> tuple[Any, dict[str, Any]]:
        """Return the value of an expression, and the variables that it could name."""
        expression, namespace = resolve(source, self._shell.variables(), self._function_locals())
        try:
            value = expressions.evaluate(expression, namespace, watchdog, _SECONDS, still=still, alone=True)
        except expressions.Communicates:
            raise UsageError(
                f"`{expression}` takes a collective: compute it in a cell, and inspect that."
            ) from None
        return value, namespace

    def describe(self, request: requests.Describe) -> tuple[Brief, str]:
        watchdog = self._watchdog(request)
        value, namespace = self._value_of(request.expression, watchdog, request.still)
        describer = Describer(Holdings({**namespace, "the result": value}), watchdog, request.still)
        on_host, on_device = self._memory()
        used = on_device if accelerator.is_accelerator(self._device.type) else on_host
        brief, digest, self._details[request.job] = split(describer.describe(value, self._device, used))
        if request.job in self._ended:
            self._details.pop(request.job, None)
        return brief, digest

    def details(self, request: requests.SendDetails) -> Details:
        return self._details[request.job]

    def evaluate(self, request: requests.Evaluate) -> bool:
        expression, namespace = resolve(request.expression, self._shell.variables(), self._function_locals())
        alone = not request.may_communicate
        try:
            value = expressions.evaluate(
                expression, namespace, self._watchdog(request), math.inf, still=True, alone=alone
            )
        except expressions.Communicates:
            return False
        self.evaluated = {} if request.job in self._ended else {request.name: value}
        return True

    def end(self, job: str) -> None:
        self._ended.append(job)
        self._details.pop(job, None)
        self._summarisers.pop(job, None)
        self.evaluated = {}

    def _watchdog(self, request: requests.Look) -> Watchdog:
        return Watchdog(self._device, lambda: request.job in self._ended)
