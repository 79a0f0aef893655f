"""Corrects a job's output notebook as a page opens it, if the job has ended and could not say so itself."""

from __future__ import annotations

import asyncio

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ezpz_nb.protocol.errors import UsageError


def _correct(submission: str) -> bool:
    from ezpz_nb.batch import listing  # most servers never open a job's output

    return listing.correct_output_of(submission)


class JobOutputHandler(APIHandler):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def post(self) -> None:
        """The name of the submission comes from the notebook. It only chooses among this user's own jobs."""
        try:
            corrected = await asyncio.to_thread(_correct, self.get_query_argument("submission"))
        except UsageError as error:
            raise web.HTTPError(500, "%s", error) from None
        await self.finish({"corrected": corrected})
