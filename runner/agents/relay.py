"""The MCP server as an agent starts it: it copies bytes between its standard streams and a socket of rehearse.

It runs as a script on the standard library alone, so it starts at once. Nothing of its environment, which may hold
the model key, goes any further.
"""

import contextlib
import os
import socket
import sys
import threading


def _send(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            peer.sendall(data)
    hang_up(peer)


def hang_up(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_WR)


def relay(peer: socket.socket) -> None:
    """Return when the socket's other end closes, or standard output does."""
    threading.Thread(target=_send, args=(peer,), daemon=True).start()
    with contextlib.suppress(OSError):
        while data := peer.recv(1 << 16):
            while data:
                data = data[os.write(1, data) :]
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        if code := connection.connect_ex(sys.argv[1]):
            sys.exit(f"the rehearsal cannot be reached: {os.strerror(code)}")
        relay(connection)
