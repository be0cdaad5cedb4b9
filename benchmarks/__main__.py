"""Run the measures, and print each figure beside its target. Exits 1 if one is missed, and 2 if one cannot be taken."""

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from benchmarks import memory, step
from benchmarks.support import Bench, Figure, MeasureError
from runner import RehearseError

MEASURES = {"step": step, "memory": memory}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(MEASURES)} (default: all)")
    parser.add_argument("--host", default="local", help="as for `rehearse run` (default: local)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")

    print(f"{machine()}; host {args.host}")
    missed = False
    for name in args.names or MEASURES:
        print(f"\n{name}: {MEASURES[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
            os.environ["REHEARSE_HOME"] = f"{scratch}/state"
            try:
                for figure in MEASURES[name].measure(Bench(args.host, Path(scratch))):
                    print(row(figure), flush=True)
                    missed |= figure.missed
            except (MeasureError, RehearseError) as error:
                print(f"error: {error}", file=sys.stderr)
                return 2
    return int(missed)


def machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"load {os.getloadavg()[0]:.1f}; Linux {platform.release()}; Python {platform.python_version()}"
    )


def row(figure: Figure) -> str:
    verdict = "" if figure.target is None else f"{'MISSES' if figure.missed else 'meets'} {figure.target:g}"
    return f"  {figure.case:<26}{figure.value:>7.2f} {figure.unit:<4}{verdict:<12}{figure.detail}"


if __name__ == "__main__":
    sys.exit(main())
