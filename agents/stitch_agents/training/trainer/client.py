"""The line to the process that started this one."""

import os
import socket
import threading
from typing import Any

from stitch_agents.jobs.workers.channel import Channel


def _connected(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def _end_with(lifeline: socket.socket) -> None:
    try:
        lifeline.recv(1)
    finally:
        os._exit(1)


class Client:
    """Once the client has gone, this process ends too, and so frees its GPU."""

    def __init__(self, address: str) -> None:
        self._channel = Channel(_connected(address))
        threading.Thread(target=_end_with, args=(_connected(address),), daemon=True).start()

    def ask(self, request: str, **fields: object) -> Any:
        self._channel.send({"request": request, **fields})
        return self._channel.receive()["answer"]
