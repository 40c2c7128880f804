"""Blocking work under an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[], T], cancel: Callable[[], None]) -> T:
    """If the caller is cancelled, so is the work, and its end is waited for."""
    thread = ThreadPoolExecutor(1)  # the event loop's few must stay free for short work
    running = asyncio.wrap_future(thread.submit(work))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancel()
        await asyncio.wait([running])
        raise
