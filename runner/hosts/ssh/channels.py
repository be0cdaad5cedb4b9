"""Adapters between paramiko and streams, which put a bound on each of its waits."""

import contextlib
import errno
import time

import paramiko

from runner.hosts.protocol import Stream

FAILURES = (paramiko.SSHException, EOFError, OSError)
_SLICE = 0.1  # a channel has one timeout for both directions, so a sender must not set a long one
_GRACE = 3  # seconds for the keeper to clean up by itself


class Wire:
    """A stream as the socket that paramiko wants. On a real one it would retry a blocked write for ever."""

    def __init__(self, stream: Stream, patience: float) -> None:
        self._stream, self._patience = stream, patience
        self._buffer = b""
        self._closed = False  # paramiko reads this

    def send(self, data: bytes) -> int:
        try:
            self._stream.send(data, self._patience)
        except TimeoutError:
            self._closed = True
            raise OSError(errno.EPIPE, "the server takes nothing") from None
        return len(data)

    def recv(self, size: int) -> bytes:
        if not self._buffer and not self._closed:
            data = self._stream.receive(0.5)
            if data is None:
                raise TimeoutError
            self._buffer = data
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def settimeout(self, seconds: float) -> None:
        pass

    def close(self) -> None:
        """The stream stays open, for its diagnosis."""
        self._closed = True


class ChannelStream:
    def __init__(self, channel: paramiko.Channel, patience: float) -> None:
        self._channel, self._patience = channel, patience
        self._said = b""

    def send(self, data: bytes, timeout: float) -> None:
        sent, moved = 0, time.monotonic()
        while sent < len(data):
            self._channel.settimeout(_SLICE)
            try:
                taken = self._channel.send(data[sent : sent + (1 << 15)])
            except TimeoutError:
                if time.monotonic() - moved > timeout:
                    raise
                continue
            except (paramiko.SSHException, EOFError) as error:
                raise BrokenPipeError(str(error)) from None
            if not taken:
                raise BrokenPipeError
            sent, moved = sent + taken, time.monotonic()

    def receive(self, timeout: float) -> bytes | None:
        try:
            self._drain_errors()
            self._channel.settimeout(timeout)
            return self._channel.recv(1 << 20)
        except TimeoutError:
            return None
        except (paramiko.SSHException, EOFError) as error:
            raise BrokenPipeError(str(error)) from None

    def diagnosis(self) -> str:
        channel = self._channel
        channel.status_event.wait(1)
        with contextlib.suppress(*FAILURES):
            self._drain_errors()
        if said := self._said.decode("utf-8", "replace").strip():
            return said
        if not channel.get_transport().is_active():
            return "the SSH connection was lost"
        return f"it exited with status {channel.exit_status}" if channel.exit_status > 0 else ""

    def close(self) -> None:
        with contextlib.suppress(*FAILURES):
            self._channel.shutdown_write()
            self._channel.status_event.wait(min(_GRACE, self._patience))
            self._channel.close()

    def _drain_errors(self) -> None:
        """Both outputs share one window, so unread errors would stop the stream."""
        if self._channel.recv_stderr_ready():
            self._said = (self._said + self._channel.recv_stderr(4 << 20))[-2000:]
