"""Serves plotly.js as a file, which a browser keeps from one page to the next."""

from __future__ import annotations

import asyncio

from jupyter_server.base.handlers import JupyterHandler
from tornado import web

from ezpz_nb.views import plotly_library


class PlotlyHandler(JupyterHandler):
    @web.authenticated
    async def get(self) -> None:
        library = await asyncio.to_thread(plotly_library.compressed)
        self.set_header("Content-Type", "text/javascript")
        self.set_header("Content-Encoding", "gzip")
        # The browser asks each time whether its copy is current, and tornado answers by the ETag.
        self.set_header("Cache-Control", "private, no-cache")
        await self.finish(library)
