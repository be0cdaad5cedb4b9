"""How a local host's limits look from inside and outside."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from runner import Rehearsal
from runner.worker import disk
from tests.backends import Target
from tests.support import rehearse, start, transcript, unavailable, wait_for, write


@pytest.fixture
def limited(project, tmp_path):
    def make(env=None, **limits):
        write(tmp_path, {"policy.json": json.dumps({"allow": ["Read", "Edit", "Bash"], "limits": limits})})
        write(tmp_path, {"ledger.json": json.dumps({"write": "src", "env": env or {}})})
        return Rehearsal(project, host="local", policy=tmp_path / "policy.json", ledger=tmp_path / "ledger.json")

    return make


def test_node_and_the_jvm_size_their_heaps_from_the_limit(limited):
    if not (shutil.which("node") and shutil.which("java")):
        unavailable("it needs Node and Java")
    with limited({"JAVA_TOOL_OPTIONS": "-XX:MaxRAMPercentage=50"}, memory="1g") as r:
        node = r.bash("node -p 'v8.getHeapStatistics().heap_size_limit'")
        java = r.bash("java -XX:+PrintFlagsFinal -version")
    assert 256 << 20 < int(node.stdout) < 1 << 30
    assert int(re.search(r" MaxHeapSize += (\d+)", java.stdout)[1]) == 512 << 20


def test_a_command_that_goes_over_the_disk_limit_fails_and_the_next_can_make_room(limited):
    with limited(disk="30m") as r:
        for command in (
            "head -c 45M /dev/zero > ~/a",
            "mkdir -p .git/x; cd .git/x; exec 3> b; chmod 0 .; head -c 45M /dev/zero >&3; sleep 60",
            "exec 3> c; rm c; head -c 45M /dev/zero >&3; sleep 60",
        ):
            result = r.bash(command)
            assert (result.status, "`limits.disk`" in result.stderr) == ("failed", True), command
            assert r.bash("rm -rf ~/a .git/x").ok
        assert r.bash("head -c 15M /dev/zero > ~/a; ln ~/a ~/b; ln ~/a ~/c; truncate -s 1T ~/sparse").ok
    assert r.receipt.hosts[0].limits["disk"] == "watched"


def test_with_no_disk_the_files_are_in_memory(limited):
    with limited(disk=0, memory="300m") as r:
        said = r.bash("df -m --output=fstype,size /workspace ~ /tmp").stdout.split()
    assert said[2::2] == ["tmpfs"] * 3
    if "--size" in subprocess.run(["bwrap", "--help"], capture_output=True, text=True).stdout:
        assert (said[3::2], r.receipt.hosts[0].limits["disk"]) == (["200"] * 3, "memory")


def test_the_files_are_private_and_are_reaped_when_every_process_was_killed(project, tmp_path):
    command = "mkdir -p ~/a/b; chmod 0 ~/a; echo started; sleep 300"
    with start("run", "--out", tmp_path / "out", "-c", command, cwd=project) as process:
        assert "started\n" in iter(process.stdout.readline, "")
        run = transcript(tmp_path / "out")[0]["id"]
        remnants = Target("local").remnants(run)
        pids = [process.pid, *(int(each.detail.split(":")[0]) for each in remnants if each.kind == "process")]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
    [directory] = [Path(each.detail) for each in remnants if each.detail.startswith(disk.FOLDERS)]
    assert (directory.stat().st_mode & 0o777, (directory / "workspace/src/calc.py").exists()) == (0o700, True)
    wait_for(lambda: not any(each.serving for each in Target("local").remnants(run)))
    audit = rehearse("audit", "--json")
    assert (audit.returncode, str(directory) in audit.stdout) == (4, True)
    rehearse("reap")
    assert (directory.exists(), Target("local").remnants(run)) == (False, [])
