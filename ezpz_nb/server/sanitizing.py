"""Sanitizes our own outputs for an HTML export, in place of nbconvert, which shows them as raw markup.

Any notebook can claim that an output is ours. So the HTML is written anew, from parts that can neither run a
script nor fetch anything. An SVG inside an <img> can do neither, and nbconvert lets it pass as an output.
"""

from __future__ import annotations

import html
import re
from html.parser import HTMLParser

from nbconvert import filters

# The last is how a DataFrame begins, such as that of %ezpz_metrics.
_OURS = re.compile(r'<ezpz-|<\w+ class="ezpz-|<div>\s*<style scoped>\s*\.dataframe')
_EMPTY_TAGS = {"br", "img", "wbr"}
_TAGS = {
    *_EMPTY_TAGS,
    *("div", "p", "pre", "details", "summary", "ul", "li"),
    *("span", "b", "i", "code", "small"),
    *("table", "thead", "tbody", "tr", "th", "td"),
}
_PROPERTIES = (
    "align-items|background|border|color|cursor|display|flex|font|gap|grid|height|line-height|list-style|"
    "margin|max-width|min-width|opacity|overflow|padding|text-align|vertical-align|white-space|width"
)
_DECLARATION = re.compile(rf"\s*({_PROPERTIES})[-a-z]*:[-\w #%.,]+")  # without brackets, there is no url()
_PICTURE = re.compile(r"data:image/svg\+xml;base64,[A-Za-z0-9+/=]+")


def clean_html(markup: str | bytes) -> str:
    """Replaces nbconvert's filter of this name, and leaves all other HTML to it."""
    if not isinstance(markup, str) or not _OURS.match(markup):
        return str(filters.clean_html(markup))
    writer = _Writer()
    writer.feed(markup)
    writer.close()
    return "".join(writer.parts)


def _allowed_value(name: str, value: str) -> str | None:
    if name == "style":
        return ";".join(filter(_DECLARATION.fullmatch, value.split(";")))
    if name == "src":
        return value if _PICTURE.fullmatch(value) else None
    return value if name in ("alt", "class", "colspan", "rowspan", "open", "title") else None


class _Writer(HTMLParser):
    """Writes the allowed tags and all text, except that of styles and scripts."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._open: list[str] = []
        self._is_in_code = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._is_in_code = tag in ("script", "style")
        if tag not in _TAGS:
            return
        values = [(name, _allowed_value(name, value or "")) for name, value in attrs]
        written = "".join(f' {name}="{html.escape(value)}"' for name, value in values if value is not None)
        self.parts.append(f"<{tag}{written}>")
        if tag not in _EMPTY_TAGS:
            self._open.append(tag)

    def handle_endtag(self, tag: str) -> None:
        self._is_in_code = False
        if self._open[-1:] == [tag]:  # any other would close an element of the page around the output
            self.parts.append(f"</{self._open.pop()}>")

    def handle_data(self, data: str) -> None:
        if not self._is_in_code:
            self.parts.append(html.escape(data))

    def close(self) -> None:
        super().close()
        self.parts += [f"</{tag}>" for tag in reversed(self._open)]
