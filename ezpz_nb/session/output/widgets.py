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
class View:
    """A place under a cell. Another widget may take it over."""

    output: Output
    model: str = ""
    label: str = ""
    text: str = ""  # with the label; empty once the widget is closed
    shown: dict[str, Any] | None = None
    display_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        return self.text and f"{self.text}\n"


class Widgets:
    def __init__(self, tell_first_rank: Callable[[TellWidget], None]) -> None:
        self._tell = tell_first_rank
        self._mirrors: dict[str, Mirror] = {}
        self._texts: dict[str, str] = {}
        self._views: dict[str, list[View]] = {}
        self._outdated: set[View] = set()

    def take(self, rank: int, event: events.Event) -> None:
        if isinstance(event, events.WidgetMessage):
            self._relay(event)
        elif isinstance(event, events.WidgetText):
            self._retell(event.model, event.text)
        elif isinstance(event, events.Died) and rank == 0:
            self._freeze()

    def is_open(self, model: str) -> bool:
        return model in self._texts

    def show(self, view: View, model: str, label: str) -> None:
        self.forget(view)
        view.model, view.label = model, label
        self._views.setdefault(model, []).append(view)
        self._draw(view)

    def forget(self, view: View) -> None:
        self._outdated.discard(view)
        if view in (views := self._views.get(view.model, [])):
            views.remove(view)

    def save_texts(self) -> None:
        """Bring the text behind live widgets up to date. The page draws them anew, so this is done rarely."""
        for view in list(self._outdated):
            self._draw(view)

    def _relay(self, message: events.WidgetMessage) -> None:
        model, buffers = message.model, events.unpack_buffers(message.buffers)
        if message.kind == "comm_open" and hasattr(current_shell(), "kernel"):
            from ezpz_nb.session.output.mirror import Mirror  # ipywidgets loads with the first widget

            def to_rank(data: dict[str, Any], buffers: Any) -> None:
                self._tell(TellWidget(model, copy.deepcopy(data), events.pack_buffers(buffers)))

            self._mirrors[model] = Mirror(model, message.data, buffers, to_rank)
        elif message.kind == "comm_close" and model in self._mirrors:
            self._mirrors.pop(model).close()
        elif model in self._mirrors:
            self._mirrors[model].from_rank(message.data, buffers)

    def _retell(self, model: str, text: str | None) -> None:
        if text is None:
            self._texts.pop(model, None)
        else:
            self._texts[model] = text
        for view in self._views.pop(model, []) if text is None else self._views.get(model, []):
            if model in self._mirrors and view.output.rich:
                view.text = with_label(view.label, text or "")
                self._outdated.add(view)
            else:
                self._draw(view)

    def _freeze(self) -> None:
        """A slider that still moved would seem to do something."""
        mirrors, self._mirrors = self._mirrors, {}
        for model, mirror in mirrors.items():
            for view in self._views.get(model, ()):
                self._draw(view)
            mirror.close()

    def _draw(self, view: View) -> None:
        self._outdated.discard(view)
        view.text = with_label(view.label, self._texts.get(view.model, ""))
        text: dict[str, Any] = {"text/plain": view.text} if view.text else {}
        live = {events.WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": view.model}}
        bundle = {**text, **live} if view.model in self._mirrors else text
        if not view.output.rich or bundle == view.shown:
            return
        if view.shown is None:
            view.output.display(bundle, display_id=view.display_id)
        else:
            if events.WIDGET_VIEW in bundle and events.WIDGET_VIEW in view.shown:
                view.output.update(text, view.display_id)  # or JupyterLab keeps the old view alive, unseen
            view.output.update(bundle, view.display_id)
        view.shown = bundle
