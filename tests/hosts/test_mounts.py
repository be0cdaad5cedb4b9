"""The worker compares its mounts with those that were asked for. The container backends have their own tests."""

import os
import shutil

import pytest

from runner import ProtectionError, Rehearsal
from tests.support import write


@pytest.mark.parametrize("inside", ["/my data", "/tmp", "/workspace", "/workspace/extra", "/dev/extra"])
def test_a_bubblewrap_that_adds_a_mount_is_refused(project, tmp_path, monkeypatch, inside):
    wrapper = f"""#!/bin/bash
        words=("$@")
        for at in "${{!words[@]}}"; do [ "${{words[at]}}" = --remount-ro ] && break; done
        exec {shutil.which("bwrap")} "${{words[@]:0:at}}" --bind {tmp_path}/private '{inside}' "${{words[@]:at}}"
    """
    write(tmp_path, {"private/note": "hush", "bin/bwrap": wrapper})
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with pytest.raises(ProtectionError, match=f"filesystem .*mounts .'{inside}'"), Rehearsal(project, host="local"):
        pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("s/^--unshare-net$/--new-session/", "shares the machine's network"),
        ("/^--remount-ro$/{N;s/.*\\n\\/$/--new-session/}", "'/'. can be written to"),
    ],
)
def test_a_protection_that_bubblewrap_drops_is_found_by_trying_it(project, tmp_path, monkeypatch, change, reason):
    wrapper = f"""#!/bin/bash
        mapfile -t words < <(printf '%s\\n' "$@" | sed '{change}')
        exec {shutil.which("bwrap")} "${{words[@]}}"
    """
    write(tmp_path, {"bin/bwrap": wrapper})
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with pytest.raises(ProtectionError, match=reason), Rehearsal(project, host="local"):
        pass


@pytest.mark.skipif(os.getuid() != 0, reason="only root's commands can stay root")
def test_commands_that_stay_root_are_refused_for_what_they_can_change(project, tmp_path, monkeypatch):
    def bubblewrap(change):
        wrapper = f"""#!/bin/bash
            case " $* " in *" --cap-add "*) exit 1;; esac
            mapfile -t words < <(printf '%s\\n' "$@" | sed '{change}')
            exec {real} "${{words[@]}}"
        """
        write(tmp_path, {"bin/bwrap": wrapper})

    real = shutil.which("bwrap")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    bubblewrap("")
    with pytest.raises(ProtectionError, match=r"change .'/dev/.*/dev/tty"), Rehearsal(project, host="local"):
        pass
    with Rehearsal(project, host="local", waive=["filesystem"]) as r:
        assert r.bash("id -u; test -w /proc/sys/kernel/hostname && echo writable").stdout == "0\n"
    bubblewrap("/^--remount-ro$/{N;s/.*\\n\\/proc$/--new-session/}")
    with pytest.raises(ProtectionError, match=r"can change .*kernel/hostname"), Rehearsal(project, host="local"):
        pass
