"""A pod's standard streams, over a WebSocket whose messages each start with a stream's number.

The client's own `stream` will not do: it patches the object that it is called on, has no timeout, keeps all that it
reads, and reads and writes one TLS connection from two threads at once.
"""

import contextlib
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

import websocket
from kubernetes.stream.ws_client import websocket_proxycare

from runner.hosts.kubernetes.api import Api, retry_after
from runner.hosts.kubernetes.manifests import WORKER
from runner.hosts.kubernetes.watch import PodWatch

_STDIN, _STDOUT = b"\0", b"\1"
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_BROKEN = (OSError, websocket.WebSocketException)
_STATUS_DELAY = 10  # seconds that a kubelet may take to say why a container ended


def connect(api: Api, pod: str, deadline: float, waiting: Callable[[str], None]) -> socket.socket:
    configuration = api.credentials.configuration
    url = "ws" + api.url(f"pods/{pod}/attach", container=WORKER, stdin=1, stdout=1, stderr=1).removeprefix("http")
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        "ca_certs": configuration.ssl_ca_cert,
        "certfile": configuration.cert_file,
        "keyfile": configuration.key_file,
        "server_hostname": configuration.tls_server_name,
    }
    proxy = websocket_proxycare({}, configuration, url, None)  # type: ignore[no-untyped-call]
    while True:
        made: Any = websocket.WebSocket(sslopt={key: value for key, value in tls.items() if value is not None})
        try:
            headers = api.credentials.headers()
            made.connect(url, header=headers, subprotocols=["v4.channel.k8s.io"], timeout=30, redirect_limit=0, **proxy)
        except websocket.WebSocketBadStatusException as error:
            failure = api.refusal(error.status_code, error.resp_body or b"")
            if error.status_code != 429 or time.monotonic() > deadline:
                raise failure from None
            waiting(failure.message)
            time.sleep(retry_after(error.resp_headers or {}) or 1)
        except _BROKEN as error:
            raise api.unreachable(error) from None
        else:
            connection: socket.socket = made.sock
            return connection


class Attachment:
    def __init__(self, connection: socket.socket, watch: PodWatch) -> None:
        self._socket, self._watch = connection, watch
        connection.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        self._turn = threading.Lock()  # a TLS connection takes one thread at a time
        self._frames: Any = websocket.frame_buffer(self._read, skip_utf8_validation=True)  # it resumes a partial one
        self._pong: bytes | None = None
        self._stream, self._errors, self._ended = b"", b"", False

    def send(self, data: bytes, timeout: float) -> None:
        pong, self._pong = self._pong, None
        if pong is not None:  # it waits for the next heartbeat, since only one thread may write
            self._write(pong, websocket.ABNF.OPCODE_PONG, timeout)
        for at in range(0, len(data), 1 << 16):
            self._write(_STDIN + data[at : at + (1 << 16)], websocket.ABNF.OPCODE_BINARY, timeout)

    def receive(self, timeout: float) -> bytes | None:
        deadline = time.monotonic() + timeout
        while not self._ended:
            try:
                if output := self._take(self._frames.recv_frame()):
                    return output
            except _NOT_YET:
                if not self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
                    return None
            except (*_BROKEN, ValueError):
                self._ended = True
            if time.monotonic() > deadline + 1:
                return None
        return b""

    def diagnosis(self) -> str:
        deadline = time.monotonic() + 0.5
        while self.receive(0.2) and time.monotonic() < deadline:
            pass
        self._watch.wait(lambda: self._watch.ending, _STATUS_DELAY * self._ended)
        cause = self._watch.ending or ("the connection to the pod was lost" if self._ended else "")
        return "\n".join(filter(None, [self._errors.decode("utf-8", "replace").strip(), cause]))

    def close(self) -> None:
        with self._turn:
            self._ended = True
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own would send later data bare
            self._socket.close()
        self._watch.close()

    def _read(self, size: int) -> bytes:
        with self._turn:
            data = self._socket.recv(size)
        if not data:
            raise ConnectionResetError
        return data

    def _write(self, data: bytes, opcode: int, timeout: float) -> None:
        view = memoryview(websocket.ABNF.create_frame(data, opcode).format())
        while view:
            try:
                with self._turn:
                    view = view[self._socket.send(view) :]
            except _NOT_YET:
                if not self._writable.poll(timeout * 1000):
                    raise TimeoutError from None

    def _take(self, frame: Any) -> bytes:
        """The output in a frame. Only the end of the errors is kept."""
        data: bytes = frame.data
        if frame.opcode == websocket.ABNF.OPCODE_BINARY:
            self._stream, data = data[:1], data[1:]
        elif frame.opcode != websocket.ABNF.OPCODE_CONT:
            self._ended = self._ended or frame.opcode == websocket.ABNF.OPCODE_CLOSE
            self._pong = data if frame.opcode == websocket.ABNF.OPCODE_PING else self._pong
            return b""
        if self._stream == b"\2":
            self._errors = (self._errors + data)[-2000:]
        return data if self._stream == _STDOUT else b""
