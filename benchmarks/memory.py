"""The controller's peak resident memory while a command prints 1 GB."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.support import Bench, Figure, MeasureError, make_repo
from runner import Rehearsal

TARGET = 150
SIZE = 10**9

# Each command, and the bytes that it prints.
COMMANDS = {
    "no output": ("true", 0),
    "1 GB of lines": (f"yes 'a line of output' | head -c {SIZE}", SIZE),
    "1 GB of NULs, no newline": (f"head -c {SIZE} /dev/zero", SIZE),
}


def measure(bench: Bench) -> Iterator[Figure]:
    repo = make_repo(bench.scratch / "tree", 20)
    for name, (command, size) in COMMANDS.items():
        # A peak never falls, so each case needs a new interpreter.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, seconds = pool.submit(_control, repo, bench.host, command, size).result()
        yield Figure(name, peak / 10**6, "MB", TARGET, f"the step took {seconds:.2f} s")


def _control(repo: Path, host: str, command: str, size: int) -> tuple[int, float]:
    with Rehearsal(repo, read=".", host=host) as rehearsal:
        started = time.perf_counter()
        result = rehearsal.bash(command)
        seconds = time.perf_counter() - started
    if not result.ok or result.stdout_bytes != size:
        raise MeasureError(f"`{command}` ended as {result.status} after {result.stdout_bytes} of {size} bytes")
    # getrusage's peak survives exec, so it could be the parent's.
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024, seconds
