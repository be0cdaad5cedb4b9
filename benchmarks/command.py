"""The whole `rehearse run -c true`, from starting the process to its exit."""

import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.repositories import READ, SMALL, WRITTEN, git_environment, repository
from benchmarks.support import POLICY, REHEARSE, Bench, Figure, Trial, compare, interleave, timed


def start(bench: Bench) -> Iterator[Figure]:
    tree = bench.scratch / "tree"
    _clone(repository(SMALL), tree)
    srt = peers.srt(bench, tree)
    trials = {"rehearse": lambda: _run(bench, tree), "srt": lambda: srt("true")[0]}
    times = interleave(trials, bench.size(31, 2))
    yield compare(f"Whole command, {SMALL} files", times["rehearse"], times["srt"], "`srt -c true`", 0.8)


def clone(bench: Bench) -> Iterator[Figure]:
    files = bench.size(20_000, 200)
    repo = repository(files)
    places = (bench.scratch / str(number) for number in itertools.count())

    def in_memory() -> float:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir="/dev/shm") as place:
            return _clone(repo, Path(place))

    # What is on disk stays until the end: ext4 is slow to make files just after many were removed.
    trials = {
        "first time": lambda: _run(bench, repo, state=next(places)),
        "again at that pin": lambda: _run(bench, repo),
        "disk": lambda: _clone(repo, next(places)),
        "memory": in_memory,
    }
    times = interleave({name: _after_sync(trial) for name, trial in trials.items()}, bench.size(9, 1))
    for name, target in (("first time", 2.0), ("again at that pin", 0.5)):
        yield compare(f"Whole command, {files:,} files, {name}", times[name], times["disk"], "`git clone`", target)
    yield compare("`git clone` into memory", times["memory"], times["disk"], "onto disk")


def narrow(bench: Bench) -> Iterator[Figure]:
    files = bench.size(200_000, 2000)
    scope = ("--read", READ, "--write", WRITTEN)
    places = (bench.scratch / str(number) for number in itertools.count())

    def trial(repo: Path) -> float:
        return _run(bench, repo, scope, state=next(places))

    trials = {"large": repository(files), "small": repository(SMALL)}
    times = interleave({name: functools.partial(trial, repo) for name, repo in trials.items()}, bench.size(9, 2))
    yield compare(f"Whole command, 2 files of {files:,}", times["large"], times["small"], f"2 of {SMALL}", 1.5)


def _run(bench: Bench, repo: Path, scope: tuple[str, ...] = ("--write", "."), state: Path | None = None) -> float:
    state = state or bench.scratch / "state"
    words = ("run", *scope, "--policy", POLICY, "--host", bench.host, "-c", "true")
    return timed(REHEARSE, *words, cwd=repo, env={**os.environ, "REHEARSE_HOME": str(state)})[0]


def _clone(repo: Path, place: Path) -> float:
    return timed("git", "clone", "--quiet", repo, place, env=git_environment())[0]


def _after_sync(trial: Trial) -> Trial:
    """So that nobody pays for writing out the files of the one before."""

    def synced() -> float:
        os.sync()
        return trial()

    return synced
