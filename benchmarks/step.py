"""The cost of a step, against a bare `bash -c` of the same command."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.support import Bench, Figure, MeasureError, make_repo
from runner import Rehearsal
from runner.bundle.inputs import shipped_policies

TARGET = 1.5
TREES = (20, 20_000)
WARM_UP, PAIRS = 20, 300

# Each command, and the number of files that it changes. The number in it keeps any cache of decisions from helping.
COMMANDS = {
    "builtin": ("echo {n}", 0),
    "pipeline": ("cat src/p0/m0.py | grep -c -e VALUE -e {n}", 0),
    "write": ("echo {n} > src/p0/m1.py", 1),
}


def measure(bench: Bench) -> Iterator[Figure]:
    policy = bench.scratch / "policy.json"
    rules = json.loads(shipped_policies()["python-tests"].read_text())
    policy.write_text(json.dumps({**rules, "limits": {"steps": len(COMMANDS) * (WARM_UP + PAIRS)}}))
    for files in TREES:
        repo = make_repo(bench.scratch / f"tree-{files}", files)
        with Rehearsal(repo, write="src", policy=policy, host=bench.host) as rehearsal:
            for name, (command, changes) in COMMANDS.items():
                pairs = [_pair(rehearsal, repo, command.format(n=n), changes, n) for n in range(WARM_UP + PAIRS)]
                step, bare = (median(times) * 1000 for times in zip(*pairs[WARM_UP:], strict=True))
                detail = f"{step:.2f} ms against {bare:.2f} ms"
                yield Figure(f"{name}, {files:,} files", step / bare, "x", TARGET, detail)


def _pair(rehearsal: Rehearsal, repo: Path, command: str, changes: int, turn: int) -> tuple[float, float]:
    """Seconds for the step and for bare bash. They take turns to go first."""
    seconds = {}
    for side in ("step", "bare") if turn % 2 else ("bare", "step"):
        started = time.perf_counter()
        if side == "step":
            result = rehearsal.bash(command)
        else:
            # No timeout: with one, subprocess polls and sleeps, which would flatter the step.
            bare = subprocess.run(["bash", "-c", command], cwd=repo, capture_output=True, check=True)
        seconds[side] = time.perf_counter() - started
    if not result.ok or result.stdout != bare.stdout.decode() or len(result.changed) != changes:
        raise MeasureError(f"`{command}` did not do in the host what it does outside: {result}")
    return seconds["step"], seconds["bare"]
