"""What every measure is given, and what it gives back."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


class MeasureError(Exception):
    """The work that was to be measured did not happen, so there is no figure."""


@dataclass(frozen=True)
class Bench:
    host: str  # as for `rehearse run --host`
    scratch: Path  # empty, and removed afterwards


@dataclass(frozen=True)
class Figure:
    case: str
    value: float
    unit: str
    target: float | None  # the most that it may be
    detail: str

    @property
    def missed(self) -> bool:
        return self.target is not None and self.value > self.target


def make_repo(path: Path, files: int) -> Path:
    """One commit of small files, a hundred to a folder."""
    for number in range(files):
        file = path / f"src/p{number // 100}/m{number % 100}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"VALUE = {number}\n")
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    # Left on, git would repack a large tree in the background during the measure.
    settings = ["user.name=Benchmark", "user.email=benchmark@example.com", "gc.auto=0", "maintenance.auto=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for args in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "Start"]):
        subprocess.run([*git, *args], cwd=path, env=env, check=True, timeout=300)
    return path
