"""The wire format, shared by both ends: two 32-bit lengths, a JSON object, then raw bytes."""

from __future__ import annotations

import json
import struct
from typing import Any, Dict

MAX_HEADER = 32 << 20
MAX_PAYLOAD = 32 << 20
CHUNK = 1 << 20  # how much of a file or an output travels in one frame
WINDOW = 1 << 19  # bytes in flight in each direction of one of the proxy's connections
MOST_CONNECTIONS = 128

Header = Dict[str, Any]

_LENGTHS = struct.Struct(">II")
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class FrameError(Exception):
    """The bytes are not a frame. The stream cannot be used further."""


def pack(header: Header, payload: bytes = b"") -> bytes:
    text = _encode(header).encode()
    return b"".join((_LENGTHS.pack(len(text), len(payload)), text, payload))


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> tuple[Header, bytes] | None:
        """The next whole frame, or None until more is fed."""
        if len(self._buffer) < _LENGTHS.size:
            return None
        header_size, payload_size = _LENGTHS.unpack_from(self._buffer)
        if header_size > MAX_HEADER or payload_size > MAX_PAYLOAD:
            raise FrameError(f"a frame of {header_size + payload_size} bytes is over the limit")
        middle = _LENGTHS.size + header_size
        end = middle + payload_size
        if len(self._buffer) < end:
            return None
        try:
            header = _decode(self._buffer[_LENGTHS.size : middle].decode())
        except (ValueError, RecursionError):
            raise FrameError("a frame's header is not JSON") from None
        if not isinstance(header, dict):
            raise FrameError("a frame's header is not an object")
        payload = bytes(self._buffer[middle:end])
        del self._buffer[:end]
        return header, payload
