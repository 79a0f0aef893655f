"""The Jupyter server extension. It serves plotly.js, and keeps our pictures and tables in an HTML export."""

from __future__ import annotations

from typing import Any

from jupyter_server.utils import url_path_join

from ezpz_nb.server.plotly_handler import PlotlyHandler


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    root = url_path_join(server.base_url, "ezpz_nb")
    server.web_app.add_handlers(".*$", [(url_path_join(root, r"plotly\.js"), PlotlyHandler)])
    _use_our_sanitizer(server.config.TemplateExporter)


def _use_our_sanitizer(exporter_config: Any) -> None:
    """A site that has configured its own sanitizer keeps it."""
    ours = {"clean_html": "ezpz_nb.server.sanitizing.clean_html"}
    configured = exporter_config.get("filters", {})
    if isinstance(configured, dict):
        exporter_config.filters = {**ours, **configured}
