"""The host's end of the proxy: a port on loopback whose connections travel over the stream, unread."""

from __future__ import annotations

import contextlib
import select
import socket

from runner.worker.channel import Channel
from runner.worker.frames import MOST_CONNECTIONS, WINDOW, Header


class _Connection:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.unsent = bytearray()  # from the controller, for the command
        self.credit = WINDOW
        self.reading = True
        self.closing = False


class Relay:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.setblocking(False)
        self._connections: dict[int, _Connection] = {}
        self._count = 0
        self.port = self._listener.getsockname()[1]
        channel.watch(self._listener.fileno(), self._accept)
        channel.signals["net"] = self._from_controller

    def _accept(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            connected = self._listener.accept()[0]
            connected.setblocking(False)
            self._count += 1
            self._connections[self._count] = _Connection(connected)
            self._tell(self._count, "open")
            self._rewatch(self._count)
        if len(self._connections) >= MOST_CONNECTIONS:
            self._channel.forget(fd)  # the rest wait in the backlog

    def _from_controller(self, header: Header, payload: bytes) -> None:
        connection = self._connections.get(header["id"])
        if connection:
            connection.unsent += payload
            connection.credit += header.get("credit", 0)
            connection.closing = connection.closing or header["do"] == "close"
            self._move(header["id"])

    def _move(self, number: int) -> None:
        connection = self._connections[number]
        try:
            with contextlib.suppress(BlockingIOError):
                if connection.unsent:
                    sent = connection.socket.send(connection.unsent)
                    del connection.unsent[:sent]
                    self._tell(number, "credit", credit=sent)
            with contextlib.suppress(BlockingIOError):
                if connection.reading and connection.credit:
                    data = connection.socket.recv(min(connection.credit, 1 << 16))
                    connection.credit -= len(data)
                    connection.reading = bool(data)
                    self._tell(number, "data" if data else "end", data)
        except OSError:
            connection.closing, connection.unsent = True, bytearray()
        self._rewatch(number)

    def _rewatch(self, number: int) -> None:
        connection = self._connections[number]
        self._channel.forget(connection.socket.fileno())
        events = select.POLLOUT * bool(connection.unsent) | select.POLLIN * bool(
            connection.reading and connection.credit
        )
        if connection.closing and not connection.unsent:
            self._connections.pop(number).socket.close()
            self._tell(number, "close")
            self._channel.watch(self._listener.fileno(), self._accept)
        elif events:
            self._channel.watch(connection.socket.fileno(), lambda fd: self._move(number), events)

    def _tell(self, number: int, what: str, payload: bytes = b"", credit: int = 0) -> None:
        self._channel.send({"event": "net", "id": number, "do": what, "credit": credit}, payload)
