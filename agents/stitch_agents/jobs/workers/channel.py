"""JSON messages and raw bytes over a socket. Nothing is ever unpickled."""

import json
import socket
import time
from typing import Any

MAX_MESSAGE = 1 << 26


class ChannelError(Exception):
    """The other side has gone, or does not keep to the protocol."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._deadline: float | None = None

    def allow(self, seconds: float | None) -> None:
        """From now, raise `TimeoutError` on whatever is not done within this time."""
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def _arm(self) -> None:
        self.socket.settimeout(self._deadline and max(self._deadline - time.monotonic(), 1e-3))

    def write(self, data: bytes | memoryview) -> None:
        self._arm()
        try:
            self.socket.sendall(data)
        except ConnectionError as error:
            raise ChannelError("the connection was closed") from error

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            self._arm()
            try:
                count = self.socket.recv_into(buffer)
            except ConnectionError:
                count = 0
            if count == 0:
                raise ChannelError("the connection was closed")
            buffer = buffer[count:]

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def send(self, message: dict[str, Any]) -> None:
        data = json.dumps(message).encode()
        self.write(len(data).to_bytes(8, "little") + data)

    def receive(self) -> dict[str, Any]:
        length = int.from_bytes(self._read(8), "little")
        try:
            message = json.loads(self._read(length)) if length <= MAX_MESSAGE else None
        except ValueError:
            message = None
        if not isinstance(message, dict):
            raise ChannelError("a message was malformed")
        return message
