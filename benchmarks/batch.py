"""A batch on each kind of host, killed once and resumed. Exits 1 if a check fails, and 2 if a batch cannot be run."""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean
from unittest import mock
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import machine
from benchmarks.batch_controller import Command, watch
from benchmarks.support import Figure, MeasureError, make_repo
from tests.backends import Target
from tests.support import REHEARSE, load, transcript
from tests.testbeds import docker, kubernetes, ssh

SIZES = {"local": (500, 16), "docker": (100, 8), "ssh": (100, 8), "kubernetes": (50, 8)}  # entries, and jobs
MOST_MEMORY, MOST_GROWTH = 300, 5  # MB
LONG_LIST = 10_000
KILLED_AFTER = 0.2  # of the entries
PR_SET_CHILD_SUBREAPER = 36


def measure(target: Target, scratch: Path, entries: int, jobs: int) -> Iterator[Figure]:
    """Each rehearsal writes its own number on one host, and proves the patch on a second."""
    make_repo(scratch / "repo", 20)
    (scratch / "ledger.yaml").write_text("write: src\nprove: grep -q ENTRY src/p0/m0.py\n")
    out, leases = scratch / "out", scratch / "state/leases"
    arguments = [_listing(target, scratch, entries), "--out", out, "--jobs", jobs]

    def under_way() -> int:
        return len(list(leases.glob("*.jsonl")))

    killed = watch(scratch, arguments, lambda finished: finished >= entries * KILLED_AFTER and under_way() > jobs / 2)
    cut_off, before = under_way(), _passes(out).total()
    if killed.code != -9 or not cut_off:
        raise MeasureError(f"the batch was not killed in mid-run: {killed.said}")
    resumed = watch(scratch, arguments)
    if not (resumed.usage and (out / "summary.json").exists()):
        raise MeasureError(f"the batch did not resume: {resumed.said}")

    yield Figure("Rehearsals", entries, "", None, "")
    yield Figure("At a time", jobs, "", None, "")
    yield Figure("Finished at the kill", before, "", None, "")
    yield Figure("Cut off by the kill", cut_off, "", None, "")
    yield from results(out, entries)
    yield Figure("Exit code of the resumed command", abs(resumed.code), "", 0, resumed.said)
    yield audit(target, out, under_way())
    yield from resources(killed, resumed, jobs)
    listed = watch(scratch, [_listing(target, scratch, LONG_LIST), "--check"])
    if listed.code:
        raise MeasureError(f"the long list was refused: {listed.said}")
    yield Figure(f"Memory to check a list of {LONG_LIST:,}", listed.usage["peak"], "MB", MOST_MEMORY, "")
    yield from _costs(resumed, entries - before)


def _listing(target: Target, scratch: Path, entries: int) -> Path:
    lines = [{"defaults": {"repo": "repo", "ledger": "ledger.yaml", **target.arguments}}]
    lines += [{"name": f"e{n}", "command": f"echo ENTRY = {n} >> src/p0/m0.py"} for n in range(entries)]
    (path := scratch / f"batch-{entries}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def results(out: Path, entries: int) -> Iterator[Figure]:
    listed, passes = load(out, "summary.json")["entries"], _passes(out)
    by_name = {each["name"]: each for each in listed}
    cases = Counter(case.get("name") for case in ElementTree.parse(out / "junit.xml").iter("testcase"))
    lost = [n for n in range(entries) if not (cases[f"e{n}"] and _has_result(out, by_name.get(f"e{n}"), n))]
    why = next((each["detail"] for each in listed if each["detail"]), "")
    yield Figure("Results lost", len(lost), "", 0, f"entries {lost[:10]}. {why}")
    counts = passes | cases | Counter(each["name"] for each in listed)
    doubled = [name for name, count in counts.items() if count > 1]
    yield Figure("Results doubled", len(doubled), "", 0, ", ".join(doubled[:10]))


def _passes(out: Path) -> Counter[str]:
    """How often each entry has run to a passing end, by the transcripts of all attempts."""
    attempts = [(path.name, path) for path in out.glob("runs/*")]
    attempts += [(path.parent.name, path) for path in out.glob("earlier/*/*")]
    return Counter(name for name, path in attempts for end in transcript(path, "end") if not end["exit_code"])


def _has_result(out: Path, entry: dict | None, number: int) -> bool:
    if not entry or entry["headline"] != "Proven" or not entry["verified"]:
        return False
    run = out / entry["directory"]
    try:
        named = load(run)["id"] == entry["run"] and entry["run"] in (out / entry["report"]).read_text()
        return named and f"+ENTRY = {number}\n" in (run / "patch.diff").read_text()
    except OSError:
        return False


def audit(target: Target, out: Path, leases: int) -> Figure:
    """An engine or a cluster is private. This machine is not, so there other people's runs do not count."""
    ours = {load(path.parent, path.name)["run"] for path in out.glob("state/*.json")}
    ours |= {line["id"] for path in out.glob("earlier/*/*") for line in transcript(path, "start")}
    flags = ["--host", target.host, *(["--ssh-config", target.ssh_config] if target.ssh_config else [])]
    done = subprocess.run([REHEARSE, "audit", "--json", *flags], capture_output=True, timeout=300)
    if done.returncode not in (0, 4):
        raise MeasureError(f"the audit failed: {done.stderr.decode()}")
    shared = target.host.startswith(("local", "ssh"))
    found = [host for host in json.loads(done.stdout)["hosts"] if not shared or host["run"] in {*ours, None}]
    return Figure("Hosts that `audit` finds, and leases left", len(found) + leases, "", 0, f"{leases} leases; {found}")


def resources(killed: Command, resumed: Command, jobs: int) -> Iterator[Figure]:
    samples, half = [*killed.samples, *resumed.samples], resumed.samples[-1].finished / 2
    early = [sample for sample in resumed.samples if sample.finished <= half]
    late = resumed.samples[len(early) :]
    if not late:
        raise MeasureError("the batch was too short to show growth")
    main = max(resumed.usage["peak"], *(sample.peak for sample in samples))
    yield Figure(
        "Peak memory: controller, all processes", main + max(s.helpers for s in samples), "MB", MOST_MEMORY, ""
    )
    yield Figure("Peak memory: its main process", main, "MB", None, "")
    yield Figure("Peak memory: local hosts", max(sample.hosts for sample in samples), "MB", None, "")
    yield Figure("Memory growth in the second half", resumed.usage["peak"] - early[-1].peak, "MB", MOST_GROWTH, "")
    first, second = (max(sample.descriptors for sample in part) for part in (early, late))
    yield Figure("Peak descriptors", max(first, second), "", None, "")
    # The peak depends on how the jobs' phases happen to line up. The count at exit is exact.
    yield Figure("Descriptor growth in the second half", max(0, second - first), "", 3 * jobs, f"{first} to {second}")
    yield Figure("Descriptors left open at exit", resumed.usage["left_open"], "", 0, "")


def _costs(resumed: Command, ran: int) -> Iterator[Figure]:
    yield Figure("Rehearsals an hour", ran / resumed.seconds * 3600, "", None, "")
    yield Figure("Mean load average", mean(sample.load for sample in resumed.samples), "", None, "")
    seconds = {
        "controller's main process": resumed.usage["own"],
        "its children (git, local hosts)": resumed.usage["children"],
        "other hosts and their services": resumed.services,
    }
    for name, spent in {**seconds, "sum": sum(seconds.values()), "whole machine": resumed.machine}.items():
        yield Figure(f"CPU a rehearsal: {name}", spent / ran, "s", None, "")


@contextlib.contextmanager
def testbed(kind: str) -> Iterator[Target]:
    if kind == "docker":
        with docker.running_engine() as engine:
            yield Target("docker", image=docker.DEBIAN, env=engine.env)
    elif kind == "ssh":
        with ssh.serving() as server:
            yield Target("ssh://testbed", ssh_config=server.ssh_config)
    elif kind == "kubernetes":
        with kubernetes.running_cluster() as cluster:
            yield cluster.target()
    else:
        yield Target("local")


def take(kind: str, entries: int, jobs: int) -> list[Figure]:
    # /tmp is often in memory.
    with testbed(kind) as target, tempfile.TemporaryDirectory(prefix="benchmark-", dir="/var/tmp") as scratch:
        env = {"REHEARSE_HOME": f"{scratch}/state", "REHEARSE_CONFIG": os.devnull, **target.env}
        with mock.patch.dict(os.environ, env):
            return list(measure(target, Path(scratch), entries, jobs))


def table(columns: Mapping[str, Sequence[Figure]]) -> Iterator[str]:
    yield f"| | {' | '.join(columns)} | At most |\n|---|{'--:|' * (len(columns) + 1)}"
    for figures in zip(*columns.values(), strict=True):
        cells = [f"**{_number(each)}, missed**" if each.missed else _number(each) for each in figures]
        limits = dict.fromkeys(f"{each.target:g} {each.unit}".strip() for each in figures if each.target is not None)
        yield f"| {figures[0].case} | {' | '.join(cells)} | {', '.join(limits)} |"


def _number(figure: Figure) -> str:
    places = 2 if figure.unit == "s" else 1 if isinstance(figure.value, float) and 0 < figure.value < 10 else 0
    return f"{figure.value:,.{places}f} {figure.unit}".strip()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(SIZES)} (default: all)")
    parser.add_argument("--entries", type=int, metavar="N", help="in place of each kind's own number")
    parser.add_argument("--jobs", type=int, metavar="N", help="in place of each kind's own number")
    args = parser.parse_args()
    if unknown := [kind for kind in args.kinds if kind not in SIZES]:
        parser.error(f"there is no kind {unknown[0]!r}; choose from {', '.join(SIZES)}")
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        parser.error("this process cannot adopt orphans, so their CPU time would be missed")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    started, columns, code = time.monotonic(), {}, 0
    for kind in args.kinds or SIZES:
        entries, jobs = args.entries or SIZES[kind][0], args.jobs or SIZES[kind][1]
        print(f"[{time.monotonic() - started:.0f} s] {kind}: {entries} rehearsals, {jobs} at a time", file=sys.stderr)
        try:
            columns[kind] = take(kind, entries, jobs)
        except (MeasureError, pytest.skip.Exception, pytest.fail.Exception) as error:
            print(f"error: {kind}: {error}", file=sys.stderr)
            code = 2
        for figure in columns.get(kind, ()):
            if figure.missed:
                print(f"missed: {kind}: {figure.case} is {_number(figure)}. {figure.detail}", file=sys.stderr)
                code = max(code, 1)
    if columns:
        print(f"{machine()}. It took {time.monotonic() - started:.0f} s.\n", *table(columns), sep="\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
