"""The Jupyter server extension.

It serves plotly.js, keeps our pictures and tables in an HTML export, and corrects the outputs of jobs.
"""

from __future__ import annotations

from typing import Any

from jupyter_server.utils import url_path_join

from ezpz_nb.server.job_output_handler import JobOutputHandler
from ezpz_nb.server.plotly_handler import PlotlyHandler


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    root = url_path_join(server.base_url, "ezpz_nb")
    handlers = {r"plotly\.js": PlotlyHandler, "job-output": JobOutputHandler}
    server.web_app.add_handlers(".*$", [(url_path_join(root, path), each) for path, each in handlers.items()])
    _use_our_sanitizer(server.config.TemplateExporter)


def _use_our_sanitizer(exporter_config: Any) -> None:
    """A site that has configured its own sanitizer keeps it."""
    ours = {"clean_html": "ezpz_nb.server.sanitizing.clean_html"}
    configured = exporter_config.get("filters", {})
    if isinstance(configured, dict):
        exporter_config.filters = {**ours, **configured}
