"""Spreading attempts over several hosts."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence

_REST = 30  # seconds. A dead host is never busy, so without a rest it would be everyone's first choice


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy: Counter[str] = Counter()
        self._used: Counter[str] = Counter()
        self._resting_until: dict[str, float] = {}

    @contextlib.contextmanager
    def take(self, hosts: Sequence[str], tried: Sequence[str]) -> Iterator[str]:
        """The least busy of `hosts`, avoiding those that have failed this entry, then those that failed lately."""
        with self._lock:
            now = time.monotonic()
            host = min(
                hosts,
                key=lambda h: (tried.count(h), self._resting_until.get(h, now) > now, self._busy[h], self._used[h]),
            )
            self._busy[host] += 1
            self._used[host] += 1
        try:
            yield host
        finally:
            with self._lock:
                self._busy[host] -= 1

    def failed(self, host: str) -> None:
        with self._lock:
            self._resting_until[host] = time.monotonic() + _REST
