"""A command's output as it arrives from the host, within the limit whatever the host sends."""

from collections.abc import Callable

OnOutput = Callable[[int, bytes], None]  # 0 for standard output, 1 for standard error


class Output:
    def __init__(self, limit: int, live: OnOutput | None) -> None:
        self._limit, self._live = limit, live
        self._kept = bytearray(), bytearray()
        self._head = limit - limit // 2

    def add(self, stream: int, data: bytes) -> None:
        kept = self._kept[stream]
        if len(kept) + len(data) > self._limit:
            raise ValueError("more output than the limit")
        if self._live and data and len(kept) < self._head:
            self._live(stream, data[: self._head - len(kept)])
        kept += data

    def finish(self, stream: int, size: int) -> str:
        """The text, with a line where the middle was left out. `size` is how much the command wrote."""
        data = bytes(self._kept[stream])
        if size > len(data):
            gap = f"\n[rehearse: {size - len(data)} bytes left out]\n".encode()
            data = data[: self._head] + gap + data[self._head :]
        if self._live and len(data) > self._head:
            self._live(stream, data[self._head :])
        return data.decode("utf-8", "replace")
