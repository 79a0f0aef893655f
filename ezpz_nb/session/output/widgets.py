"""The widgets of one launch, which outlive their cells: rank 0's are live, and the others' are text."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ezpz_nb.protocol import events
from ezpz_nb.protocol.requests import TellWidget
from ezpz_nb.session.output.target import Output, with_label
from ezpz_nb.system.shell import current_shell

if TYPE_CHECKING:
    from ezpz_nb.session.output.mirror import Mirror


@dataclass(eq=False)
class WidgetView:
    """The place under a cell in which a widget is shown. Another widget may take it over."""

    output: Output
    model: str = ""  # the widget's model id
    label: str = ""
    text: str = ""  # with the label; empty once the widget is closed
    shown: dict[str, Any] | None = None
    display_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        return f"{self.text}\n" if self.text else ""


class Widgets:
    def __init__(self, tell_first_rank: Callable[[TellWidget], None]) -> None:
        self._tell_first_rank = tell_first_rank
        self._mirrors: dict[str, Mirror] = {}
        self._texts: dict[str, str] = {}
        self._views: dict[str, list[WidgetView]] = {}
        self._outdated: set[WidgetView] = set()
        self._watchers: dict[str, list[Callable[[str | None], None]]] = {}
        self._before_saving: set[Callable[[], None]] = set()

    def take(self, rank: int, event: events.Event) -> None:
        if isinstance(event, events.WidgetMessage):
            self._relay(event)
        elif isinstance(event, events.WidgetText):
            self._update_text(event.model, event.text)
        elif isinstance(event, events.Died) and rank == 0:
            self._replace_with_text()

    def text_of(self, model: str) -> str | None:
        """None once the widget is closed."""
        return self._texts.get(model)

    def watch(self, model: str, on_text: Callable[[str | None], None]) -> None:
        self._watchers.setdefault(model, []).append(on_text)

    def before_saving(self, call: Callable[[], None]) -> None:
        """Have `call` called once, at the end of the running or next cell."""
        self._before_saving.add(call)

    def set_label(self, model: str, label: str) -> None:
        for view in self._views.get(model, ()):
            view.label = label
            self._outdated.add(view)

    def show(self, view: WidgetView, model: str, label: str) -> None:
        self.forget(view)
        view.model = model
        view.label = label
        self._views.setdefault(model, []).append(view)
        self._draw(view)

    def forget(self, view: WidgetView) -> None:
        self._outdated.discard(view)
        views = self._views.get(view.model, [])
        if view in views:
            views.remove(view)

    def save_texts(self) -> None:
        """Update the text that is saved with live widgets. This is rare, as the page then redraws them."""
        while self._before_saving:
            self._before_saving.pop()()
        for view in list(self._outdated):
            self._draw(view)

    def _relay(self, message: events.WidgetMessage) -> None:
        model = message.model
        buffers = events.unpack_buffers(message.buffers)
        if message.kind == "comm_open" and hasattr(current_shell(), "kernel"):
            from ezpz_nb.session.output.mirror import Mirror  # ipywidgets loads with the first widget

            def to_rank(data: dict[str, Any], buffers: Any) -> None:
                self._tell_first_rank(TellWidget(model, copy.deepcopy(data), events.pack_buffers(buffers)))

            self._mirrors[model] = Mirror(model, message.data, buffers, to_rank)
        elif message.kind == "comm_close" and model in self._mirrors:
            self._mirrors.pop(model).close()
        elif model in self._mirrors:
            self._mirrors[model].from_rank(message.data, buffers)

    def _update_text(self, model: str, text: str | None) -> None:
        """`text` is None once the widget is closed."""
        for on_text in self._watchers.get(model, ()):
            on_text(text)
        if text is None:
            self._texts.pop(model, None)
            self._watchers.pop(model, None)
            views = self._views.pop(model, [])
        else:
            self._texts[model] = text
            views = self._views.get(model, [])
        for view in views:
            if model in self._mirrors and view.output.rich:
                view.text = with_label(view.label, text or "")
                self._outdated.add(view)
            else:
                self._draw(view)

    def _replace_with_text(self) -> None:
        """Rank 0 has died. Show its widgets as text, since a live slider would seem to have an effect."""
        mirrors = self._mirrors
        self._mirrors = {}
        for model, mirror in mirrors.items():
            for view in self._views.get(model, ()):
                self._draw(view)
            mirror.close()

    def _draw(self, view: WidgetView) -> None:
        self._outdated.discard(view)
        view.text = with_label(view.label, self._texts.get(view.model, ""))
        text: dict[str, Any] = {"text/plain": view.text} if view.text else {}
        bundle = dict(text)
        if view.model in self._mirrors:
            bundle[events.WIDGET_VIEW] = {"version_major": 2, "version_minor": 0, "model_id": view.model}
        if not view.output.rich or bundle == view.shown:
            return
        if view.shown is None:
            view.output.display(bundle, display_id=view.display_id)
        else:
            if events.WIDGET_VIEW in bundle and events.WIDGET_VIEW in view.shown:
                # Without this step, JupyterLab would leave the old widget's view alive and hidden.
                view.output.update(text, view.display_id)
            view.output.update(bundle, view.display_id)
        view.shown = bundle
