"""The controller's peak resident memory while a command prints 1 GB."""

from collections.abc import Iterator

from benchmarks.controller import Work, cost
from benchmarks.repositories import SMALL, repository
from benchmarks.support import Bench, Figure, duration

TARGET = 150


def lines(size: int) -> Work:
    return Work(repository(SMALL), f"yes 'a line of output' | head -c {size}", prints=size)


def measure(bench: Bench) -> Iterator[Figure]:
    size = bench.size(10**9, 10**7)
    cases = {
        "no output": Work(repository(SMALL)),
        f"{size // 10**6:,} MB of lines": lines(size),
        f"{size // 10**6:,} MB of NULs": Work(repository(SMALL), f"head -c {size} /dev/zero", prints=size),
    }
    for name, work in cases.items():
        seconds, peak = cost(bench, work)
        yield Figure(f"Peak memory, {name}", peak, "MB", TARGET, duration(seconds))
