"""A pod's standard streams, over a WebSocket whose messages each start with a stream's number."""

import socket
import time
from collections.abc import Callable
from typing import Any

import websocket
from websocket import ABNF

from runner.hosts.attachment import Attachment
from runner.hosts.kubernetes.api import Api, message, retry_after
from runner.hosts.kubernetes.manifests import WORKER
from runner.hosts.kubernetes.status import PodWatch

_STDIN, _STDOUT, _STDERR, _OUTCOME = b"\0", b"\1", b"\2", b"\3"
_BROKEN = (OSError, websocket.WebSocketException)
_STATUS_DELAY = 10  # seconds that a kubelet may take to say why a container ended
_NEW_NODE = 60  # seconds for which a new node may run pods before it has a certificate or a tunnel


def connect(api: Api, pod: str, deadline: float, waiting: Callable[[str], None]) -> socket.socket:
    url = "ws" + api.url(f"pods/{pod}/attach", container=WORKER, stdin=1, stdout=1, stderr=1).removeprefix("http")
    options = {
        "subprotocols": ["v4.channel.k8s.io"],
        "redirect_limit": 0,
        "suppress_host": True,
        "suppress_origin": True,
    }
    renewed, started = False, time.monotonic()
    while True:
        identity = api.credentials.current()
        made: Any = websocket.WebSocket()
        try:
            connection = api.dial(identity.context)
            connection.settimeout(30)
            made.connect(url, socket=connection, header=[": ".join(pair) for pair in api.headers(identity)], **options)
        except websocket.WebSocketBadStatusException as error:
            if error.status_code == 401 and not renewed and api.credentials.renew(identity):
                renewed = True
                continue
            failure = api.refusal(error.status_code, error.resp_body or b"")
            too_soon = "error dialing backend" in failure.message and time.monotonic() < started + _NEW_NODE
            if not (too_soon or error.status_code == 429) or time.monotonic() > deadline:
                raise failure from None
            waiting(failure.message)
            time.sleep(retry_after(error.resp_headers or {}) or 1)
        except _BROKEN as error:
            raise api.unreachable(error) from None
        else:
            return connection


class PodStream(Attachment):
    def __init__(self, connection: socket.socket, watch: PodWatch) -> None:
        super().__init__(connection)
        self._watch = watch
        self._frames: Any = websocket.frame_buffer(self._read, skip_utf8_validation=True)  # it resumes a partial one
        self._pong: bytes | None = None
        self._stream, self._fault = b"", "the connection to the pod was lost"

    def send(self, data: bytes, timeout: float) -> None:
        pong, self._pong = self._pong, None
        if pong is not None:  # it waits for the next heartbeat, since only one thread may write
            self._write(ABNF.create_frame(pong, ABNF.OPCODE_PONG).format(), timeout)
        for at in range(0, len(data), 1 << 16):
            self._write(ABNF.create_frame(_STDIN + data[at : at + (1 << 16)], ABNF.OPCODE_BINARY).format(), timeout)

    def close(self) -> None:
        super().close()
        self._watch.close()

    def _next_output(self) -> bytes:
        try:
            frame = self._frames.recv_frame()
        except (websocket.WebSocketException, ValueError):
            raise ConnectionResetError from None
        data: bytes = frame.data
        if frame.opcode == ABNF.OPCODE_CLOSE:
            raise ConnectionResetError
        if frame.opcode == ABNF.OPCODE_PING:
            self._pong = data
        if frame.opcode == ABNF.OPCODE_BINARY:
            self._stream, data = data[:1], data[1:]
        elif frame.opcode != ABNF.OPCODE_CONT:
            return b""
        if self._stream == _STDERR:
            self._keep_errors(data)
        if self._stream == _OUTCOME and b'"Failure"' in data:
            self._fault = message(data)
        return data if self._stream == _STDOUT else b""

    def _cause_of_end(self) -> str:
        if not self.ended:
            return self._watch.ending
        self._watch.wait(lambda: self._watch.ending, _STATUS_DELAY)
        return self._watch.ending or self._fault
