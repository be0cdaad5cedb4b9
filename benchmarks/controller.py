"""One whole rehearsal in a new interpreter, because a process's peak memory never falls."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.support import Bench, make_policy, timed
from runner import Rehearsal


class Work(NamedTuple):
    repo: Path
    command: str = "true"  # {n} stands for the step's number
    steps: int = 1
    prints: int = 0  # bytes, in each step


def cost(bench: Bench, work: Work) -> tuple[float, float]:
    """Seconds from pin to receipt, and the controller's peak resident memory in MB. The state directory is empty."""
    arguments = json.dumps([bench.host, make_policy(bench, work.steps), *work], default=str)
    env = {**os.environ, "REHEARSE_HOME": tempfile.mkdtemp(dir=bench.scratch)}
    output = timed(sys.executable, "-m", __name__, arguments, cwd=Path(__file__).parents[1], env=env)[1]
    seconds, peak = json.loads(output)
    return seconds, peak


def _control(host: str, policy: str, repo: str, command: str, steps: int, prints: int) -> tuple[float, float]:
    started = time.perf_counter()
    with Rehearsal(repo, write=".", policy=policy, host=host) as rehearsal:
        for number in range(steps):
            result = rehearsal.bash(command.format(n=number))
            if not result.ok or result.stdout_bytes != prints:
                sys.exit(
                    f"`{command}` was {result.status} after {result.stdout_bytes} of {prints} bytes: {result.stderr}"
                )
    seconds = time.perf_counter() - started
    if rehearsal.receipt.exit_code:
        sys.exit(f"the rehearsal ended with exit {rehearsal.receipt.exit_code}")
    # getrusage's peak survives exec, so it could be the parent's.
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return seconds, int(kibibytes) * 1024 / 10**6


if __name__ == "__main__":
    print(json.dumps(_control(*json.loads(sys.argv[1]))))
