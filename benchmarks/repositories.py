"""Generated repositories. Each is made once, the same on every machine, and kept."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support import CACHE, MeasureError

SMALL = 20
READ, WRITTEN = "src/p0/m0.py", "src/p0/m1.py"  # in every repository, with the same contents

_RECIPE = 1  # raise it when the contents change
_REALISTIC = 20_000  # files past this many are one line, to spare the disk


def git_environment() -> dict[str, str]:
    """The user's settings and hooks stay out."""
    return {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}


def repository(files: int) -> Path:
    """One packed commit and its working tree, a hundred files to a folder. Leave it unchanged."""
    path = CACHE / "repositories" / f"{files}-files-v{_RECIPE}"
    if not path.exists():
        print(f"generating {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as partial:
            _generate(Path(partial, "tree"), files)
            Path(partial, "tree").rename(path)
    return path


def _generate(path: Path, files: int) -> None:
    def git(*args: str, stdin: bytes = b"") -> None:
        done = subprocess.run(["git", *args], cwd=path, env=git_environment(), input=stdin, capture_output=True)
        if done.returncode:
            raise MeasureError(f"cannot generate a repository: {done.stderr.decode(errors='replace')}")

    path.mkdir()
    git("init", "--quiet", "--initial-branch=main")
    git("-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", stdin=b"".join(_commit(files)))
    git("read-tree", "--reset", "-u", "HEAD")
    time.sleep(1)  # git reads again, every time, any file that is as new as the index
    git("status")
    os.sync()


def _commit(files: int) -> Iterator[bytes]:
    chance = random.Random(0)
    text = _source_text(chance)
    yield b"commit refs/heads/main\ncommitter Benchmark <benchmark@example.com> 1700000000 +0000\ndata 6\nStart\n"
    for number in range(files):
        data = b"VALUE = %d\n" % number
        if number < _REALISTIC:
            size = min(int(chance.lognormvariate(7.8, 1.2)), 500_000)  # a median of 2.4 kB, and a mean of 5 kB
            start = chance.randrange(len(text) - size)
            data += text[start : start + size] + b"\n"
        yield b"M 100644 inline src/p%d/m%d.py\ndata %d\n%s\n" % (*divmod(number, 100), len(data), data)


def _source_text(chance: random.Random) -> bytes:
    """Lines whose names recur nearby, so that they compress about as well as code does."""
    words = ["".join(chance.choices("etaoinshrdlucmp", k=chance.randint(3, 9))) for _ in range(2000)]
    forms = [
        "def {}({}, {}):",
        "    {} = self.{}({})",
        "    if {} is not None and {} in {}:",
        "        return {}.{}[{}]",
    ]
    lines = []
    for _ in range(2000):
        names = ["_".join(chance.sample(words, 2)) for _ in range(15)]
        lines += [chance.choice(forms).format(*chance.choices(names, k=3)) for _ in range(60)]
    return "\n".join(lines).encode()
