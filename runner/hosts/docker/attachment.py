"""A container's standard streams. The engine sends output and errors on one socket, in frames."""

import contextlib
import json
import select
import socket
import ssl
import struct
import threading
import time
from typing import Any

from runner.hosts.docker.engine import FAILURES, Engine

_HEADER = struct.Struct(">BxxxI")  # the stream's number, and the frame's length
_STDOUT = 1
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Attachment:
    """Made before the container starts, so that no output is missed or left in the HTTP client's buffer."""

    def __init__(self, engine: Engine, container: str) -> None:
        self._engine, self._container = engine, container
        # Podman detaches at Ctrl-P Ctrl-Q even without a terminal, unless the keys are empty.
        wanted = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1, "detachKeys": ""}
        self._raw: Any = engine.attach_socket(container, wanted)
        self._socket: socket.socket = getattr(self._raw, "_sock", self._raw)
        self._socket.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)
        self._turn = threading.Lock()  # a TLS connection takes one thread at a time
        self._header, self._stream, self._left = b"", 0, 0
        self._errors, self._ended = b"", False

    def send(self, data: bytes, timeout: float) -> None:
        view = memoryview(data)
        while view:
            try:
                with self._turn:
                    view = view[self._socket.send(view[: 1 << 18]) :]
            except _NOT_YET:
                if not self._writable.poll(timeout * 1000):
                    raise TimeoutError from None

    def receive(self, timeout: float) -> bytes | None:
        deadline = time.monotonic() + timeout
        # A read this large takes a whole TLS record, so nothing waits where poll cannot see it.
        while not self._ended and self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
            try:
                with self._turn:
                    data = self._socket.recv(1 << 16)
                self._ended = not data
                if output := self._separate(data):
                    return output
            except _NOT_YET:
                pass
            except OSError:
                self._ended = True
            if time.monotonic() > deadline:
                break
        return b"" if self._ended else None

    def last_words(self) -> str:
        return self._errors.decode("utf-8", "replace").strip()

    def diagnosis(self) -> str:
        deadline = time.monotonic() + 0.5
        while self.receive(0.2) and time.monotonic() < deadline:
            pass
        return "\n".join(filter(None, [self.last_words(), self._cause_of_death() if self._ended else ""]))

    def close(self) -> None:
        with self._turn:
            self._ended = True
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own would send later data bare
            with contextlib.suppress(*FAILURES, ValueError):
                self._raw._response.close()
            self._socket.close()

    def _separate(self, data: bytes) -> bytes:
        """The output in `data`. Only the end of the errors is kept."""
        data, at, output = self._header + data, 0, []
        while at < len(data) and (self._left or len(data) - at >= _HEADER.size):
            if not self._left:
                self._stream, self._left = _HEADER.unpack_from(data, at)
                at += _HEADER.size
            piece = data[at : at + self._left]
            at, self._left = at + len(piece), self._left - len(piece)
            if self._stream == _STDOUT:
                output.append(piece)
            else:
                self._errors = (self._errors + piece)[-2000:]
        self._header = data[at:]
        return b"".join(output)

    def _cause_of_death(self) -> str:
        """From the engine's events, since the container has removed itself by now."""
        seen: dict[str, dict[str, Any]] = {}
        query = {"since": "1", "filters": json.dumps({"container": [self._container]})}
        url = f"{self._engine.base_url}/v{self._engine.api_version}/events"
        with (
            contextlib.suppress(*FAILURES, ValueError, LookupError),
            self._engine.get(url, params=query, stream=True, timeout=2) as response,
        ):
            for event in map(json.loads, filter(None, response.iter_lines())):
                seen[event["Action"]] = event
                if event["Action"] == "die":
                    break
        if "die" not in seen:
            return "the connection to the engine was lost"
        status = str(seen["die"].get("Actor", {}).get("Attributes", {}).get("exitCode"))
        if "kill" in seen:
            return "the container was stopped from outside"
        # An older event of this kind was a command's death, which the worker outlived.
        if status == "137" and seen["die"].get("time", 0) - seen.get("oom", {}).get("time", 0) <= 5:
            return "the container ran out of memory; its files count towards the policy's `limits.memory`"
        return f"the container exited with status {status}"
