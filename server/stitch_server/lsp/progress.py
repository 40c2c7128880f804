"""Shows a job's stages in the client, where it can show progress."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from stitch_agents.workers.pool import Progress


@asynccontextmanager
async def showing_progress(
    server: LanguageServer, title: str, cancel: Callable[[], None]
) -> AsyncIterator[Progress]:
    """The reporter may be called from any thread. `cancel` is called if the user asks."""
    window = server.client_capabilities.window
    if not (window and window.work_done_progress):
        yield lambda _: None
        return
    progress, token, loop = server.work_done_progress, str(uuid.uuid4()), asyncio.get_running_loop()
    await progress.create_async(token)
    progress.tokens[token].add_done_callback(lambda _: cancel())
    progress.begin(token, types.WorkDoneProgressBegin(title=title, cancellable=True))

    def report(stage: str) -> None:
        update = types.WorkDoneProgressReport(message=stage, cancellable=True)
        loop.call_soon_threadsafe(progress.report, token, update)

    try:
        yield report
    finally:
        progress.end(token, types.WorkDoneProgressEnd())
