"""The controller's end of the link's two kinds of channel: a request, and a connection to the proxy.

The host is untrusted. A channel checks the type of each message, and raises ValueError to have the link fail.
"""

import contextlib
import errno
import functools
import threading
import types
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from runner.common.errors import HostError
from runner.hosts.link import Link
from runner.worker.frames import MOST_CONNECTIONS, WINDOW

R = TypeVar("R")

OnOutput = Callable[[int, bytes], None]  # 0 for standard output, 1 for standard error


class Refused(HostError):
    """The worker lives, but the kernel refused the request."""

    errno: int | None = None


class Request(Generic[R]):
    """One of `runner.worker.operations`. Its channel stays open until its reply, even if nobody waits any more."""

    _reply: R

    def __init__(self, link: Link, operation: Callable[..., R], arguments: tuple[object, ...]) -> None:
        self._link, self._operation, self._arguments = link, operation, arguments
        self._channel: int | None = None
        self._on_output: OnOutput | None = None
        self._refusal: Refused | None = None
        self._ended = self._cancelled = False

    def send(self) -> None:
        if self._channel is None:
            self._channel = self._link.open(self._receive)
            self._link.send(self._channel, "request", (self._operation.__name__, self._arguments))

    def result(
        self, seconds: float = 0, on_output: OnOutput | None = None, cancelled: Callable[[], bool] | None = None
    ) -> R:
        """Send it if need be, and wait for `seconds` beyond the silence limit. A cancelled command still replies."""

        def done() -> bool:
            if cancelled and cancelled():
                self._cancel()
            return self._ended

        with self._link.turn:
            self._on_output = on_output
            try:
                self.send()
                self._link.wait(done, self._link.silence + seconds)
            finally:
                self._on_output = None
                self._cancel()
        if self._refusal is not None:
            raise self._refusal
        return self._reply

    def _cancel(self) -> None:
        if self._channel and not (self._ended or self._cancelled):
            self._cancelled = True
            with contextlib.suppress(HostError):  # the next use of the link reports it
                self._link.send(self._channel, "close")

    def _receive(self, kind: str, value: object) -> None:
        if kind == "output":
            stream, data = reader(tuple[int, bytes])(value)
            if self._on_output:
                self._on_output(stream, data)
            return
        if kind == "reply":
            self._reply = _reply_reader(self._operation)(value)
        elif kind == "refusal":
            number, reason = reader(tuple[int | None, str])(value)
            self._refusal = Refused("the host's storage is full" if number == errno.ENOSPC else reason[:500])
            self._refusal.errno = number
        else:
            raise ValueError("a message is of no known kind")
        assert self._channel
        del self._link.channels[self._channel]
        self._ended = True


@functools.cache
def _reply_reader(operation: Callable[..., object]) -> Callable[[object], Any]:
    return reader(typing.get_type_hints(operation)["return"])


@functools.cache
def reader(wanted: Any) -> Callable[[Any], Any]:
    """A function that makes a decoded value into the `wanted` type, or raises ValueError."""
    origin, parts = typing.get_origin(wanted), [reader(part) for part in typing.get_args(wanted)]
    if origin in (types.UnionType, typing.Union):  # always with None
        return lambda value: None if value is None else parts[0](value)
    if origin is list:
        return lambda value: [parts[0](item) for item in _exactly(list, value)]
    if origin is dict:
        return lambda value: {key: parts[1](item) for key, item in _exactly(dict, value).items()}
    if origin is tuple:
        return lambda value: tuple([part(item) for part, item in zip(parts, _exactly(list, value), strict=True)])
    if hasattr(wanted, "_fields"):
        fields = reader(types.GenericAlias(tuple, tuple(typing.get_type_hints(wanted).values())))
        return lambda value: wanted(*fields(value))
    return functools.partial(_exactly, wanted)


def _exactly(wanted: type[R], value: object) -> R:
    if type(value) is not wanted:
        raise ValueError(f"{wanted.__name__} was expected, not {type(value).__name__}")
    return value


class Tunnel:
    """A connection that a command made. Each direction has a window of credit, so a slow reader costs no memory."""

    def __init__(self, link: Link, channel: int) -> None:
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._link, self._channel = link, channel
        self._changed = threading.Condition()
        self._received = bytearray()
        self._ended = False
        self._credit = WINDOW

    def receive(self, timeout: float | None = None) -> bytes:
        """b"" at the end, or after `timeout`. Without one, the wait ends with the host."""
        with self._changed:
            self._changed.wait_for(lambda: self._received or self._ended or self.closed, timeout)
            data, self._received = bytes(self._received), bytearray()
        if data:
            self._tell("credit", len(data))
        return data

    def send(self, data: bytes) -> None:
        while data:
            with self._changed:
                self._changed.wait_for(lambda: self._credit > 0 or self.closed)
                if self.closed:
                    raise BrokenPipeError
                part, data = data[: self._credit], data[self._credit :]
                self._credit -= len(part)
            self._tell("data", part)

    def close(self) -> None:
        """What was sent is still delivered."""
        if not self.closed:
            self.drop()
            self._tell("close")

    def drop(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        self.on_close()

    def take(self, kind: str, value: object) -> None:
        with self._changed:
            if kind == "credit":
                self._credit = min(WINDOW, self._credit + _exactly(int, value))
            elif kind == "end":
                self._ended = True
            elif kind != "data":
                raise ValueError("a message is of no known kind")
            elif not self.closed:
                self._received += _exactly(bytes, value)
            if len(self._received) > WINDOW:
                raise ValueError("a connection sent more than its window")
            self._changed.notify_all()

    def _tell(self, kind: str, value: object = None) -> None:
        with contextlib.suppress(HostError):  # the next request reports it
            self._link.send(self._channel, kind, value)


class Tunnels:
    """Calls `serve` in a new thread for each connection."""

    def __init__(self, link: Link, serve: Callable[[Tunnel], None]) -> None:
        self._link, self._serve = link, serve
        self._open: dict[int, Tunnel] = {}
        self._threads = threading.BoundedSemaphore(4 * MOST_CONNECTIONS)
        link.accept(self._accept)

    def close_all(self) -> None:
        for tunnel in list(self._open.values()):
            tunnel.close()

    def drop_all(self) -> None:
        for tunnel in list(self._open.values()):
            tunnel.drop()

    def _accept(self, channel: int) -> None:
        if len(self._open) >= MOST_CONNECTIONS:
            raise ValueError("too many connections")
        tunnel = self._open[channel] = Tunnel(self._link, channel)
        self._link.channels[channel] = functools.partial(self._receive, channel)
        if self._threads.acquire(blocking=False):
            threading.Thread(target=self._run, args=[tunnel], daemon=True).start()
        else:
            tunnel.close()

    def _receive(self, channel: int, kind: str, value: object) -> None:
        if kind == "close":
            del self._link.channels[channel]
            self._open.pop(channel).drop()
        else:
            self._open[channel].take(kind, value)

    def _run(self, tunnel: Tunnel) -> None:
        try:
            self._serve(tunnel)
        finally:
            tunnel.close()
            self._threads.release()
