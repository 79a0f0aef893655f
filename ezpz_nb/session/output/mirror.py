"""A widget in the kernel that stands for one on rank 0. It holds the state, so a reloaded page finds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets

from ezpz_nb.session.output.busy_comms import Message, answer_early
from ezpz_nb.system.shell import current_shell

_open_models: set[str] = set()


class Mirror(ipywidgets.Widget):
    def __init__(
        self, model: str, data: Message, buffers: Sequence[Any], to_rank: Callable[[Message, Any], None]
    ) -> None:
        self._mirrored: Message = {}
        self._to_rank = to_rank
        self._remember(data, buffers)
        for name in self._mirrored.keys() & self.keys:  # they name the page's model and view
            self.set_trait(name, self._mirrored[name])
        super().__init__(model_id=model)
        self.comm.on_msg(self._from_page)
        _open_models.add(model)
        answer_early(current_shell().kernel, _open_models.__contains__)

    def close(self) -> None:
        if self.comm:
            _open_models.discard(self.model_id)
        super().close()

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> Message:
        return dict(self._mirrored)

    def from_rank(self, data: Message, buffers: Sequence[Any]) -> None:
        if self.comm:
            self.comm.send(data, buffers=buffers)
        self._remember(data, buffers)

    def _from_page(self, message: Message) -> None:
        data = message["content"]["data"]
        buffers = message["buffers"]
        if data.get("method") == "request_state":
            self.send_state()
            return
        self._to_rank(data, buffers)
        if data.get("method") == "update":  # for the notebook's other tabs
            self.from_rank({**data, "method": "echo_update"}, buffers)

    def _remember(self, data: Message, buffers: Sequence[Any]) -> None:
        state = data.get("state") or {}
        # Binary values travel outside the JSON, each with the path at which it belongs in the state.
        for path, buffer in zip(data.get("buffer_paths", ()), buffers):
            container = state
            for key in path[:-1]:
                container = container[key]
            container[path[-1]] = buffer
        self._mirrored = {**self._mirrored, **state}
