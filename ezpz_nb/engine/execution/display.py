"""Turns what a rank displays into events."""

from __future__ import annotations

from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from ezpz_nb.engine.execution import output_widget
from ezpz_nb.engine.execution.jsonable import jsonable
from ezpz_nb.engine.execution.widgets import RankWidgets
from ezpz_nb.protocol.events import WIDGET_VIEW, Clear, Display, WidgetDisplay


class Publisher(DisplayPublisher):
    widgets: RankWidgets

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
        data, metadata = jsonable(data), jsonable(metadata or {})
        display_id = (transient or {}).get("display_id")
        model = data.get(WIDGET_VIEW, {}).get("model_id", "")
        widget_class = self.widgets.follow(model, data.get("text/plain", "")) if model else None
        if not (widget_class and self.widgets.live):  # the page will not know this widget
            data.pop(WIDGET_VIEW, None)
        if output_widget.take_display(data, metadata, display_id, update) or outbox.cell is None:
            return
        if widget_class and not display_id:
            outbox.add(WidgetDisplay(outbox.cell, model, widget_class))
        else:
            outbox.add(Display(outbox.cell, data, metadata, display_id, update))

    def clear_output(self, wait: bool = False) -> None:
        outbox = self.shell.outbox  # type: ignore[union-attr]
        if not output_widget.take_clear(wait) and outbox.cell is not None:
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
        """The notebook stores the history."""
