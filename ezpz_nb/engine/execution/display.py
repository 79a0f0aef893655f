"""Turns what a rank displays into events."""

from __future__ import annotations

from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from jupyter_client.jsonutil import json_default

from ezpz_nb.protocol.events import Clear, Display

_WIDGET = "application/vnd.jupyter.widget-view+json"


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    return value if value is None or isinstance(value, (str, int, float)) else json_default(value)


class Publisher(DisplayPublisher):
    def publish(  # type: ignore[override]
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *_: Any,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **__: Any,
    ) -> None:
        outbox = self.shell.outbox  # type: ignore[union-attr]
        if outbox.cell is not None:
            # A widget's model stays on the rank, so the browser gets its text.
            bundle = {mime: value for mime, value in data.items() if mime != _WIDGET}
            display_id = (transient or {}).get("display_id")
            outbox.add(Display(outbox.cell, _jsonable(bundle), _jsonable(metadata or {}), display_id, update))

    def clear_output(self, wait: bool = False) -> None:
        outbox = self.shell.outbox  # type: ignore[union-attr]
        if outbox.cell is not None:
            outbox.add(Clear(outbox.cell, wait))


class ResultHook(DisplayHook):
    source = ""

    def quiet(self) -> bool:
        return self.semicolon_at_end_of_expression(self.shell.transform_cell(self.source))  # type: ignore[union-attr]

    def write_output_prompt(self) -> None:
        """The notebook numbers its own cells."""

    def write_format_data(self, format_dict: dict[str, Any], md_dict: dict[str, Any] | None = None) -> None:
        self.shell.display_pub.publish(format_dict, md_dict)  # type: ignore[union-attr]

    def log_output(self, format_dict: dict[str, Any]) -> None:
        """The notebook keeps the history."""
