import contextlib
import json
import os
import pty
import select
import signal
import subprocess

import pytest

from runner.cli.shell import is_unfinished
from tests.support import FIX, REHEARSE, commit, load, snapshot, transcript, wait_for

PROMPT = "rehearse> "


class Person:
    """`rehearse shell` on a terminal of its own."""

    def __init__(self, cwd, out, *flags):
        self.out, self.unread = out, ""
        self.fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", REHEARSE, "shell", "--out", out, *flags],
            cwd=cwd,
            env={**os.environ, "TERM": "dumb", "INPUTRC": os.devnull},
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)

    def expect(self, text):
        def arrived():
            with contextlib.suppress(OSError):
                if select.select([self.fd], [], [], 0)[0]:
                    self.unread += os.read(self.fd, 1 << 16).decode(errors="replace")
            return text in self.unread

        wait_for(arrived)
        before, _, self.unread = self.unread.partition(text)
        return before

    def type(self, keys, until=PROMPT):
        os.write(self.fd, keys.encode())
        return self.expect(until)

    def finish(self):
        self.type("\x04", "directory")
        return self.process.wait(60)

    def hang_up(self):
        """Only once, since by a second time the number may be another file's."""
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


@pytest.fixture
def sit(project, tmp_path):
    seated = []

    def sit(*flags):
        seated.append(Person(project, tmp_path / f"run{len(seated)}", *flags))
        seated[-1].expect(PROMPT)
        return seated[-1]

    yield sit
    for person in seated:
        person.process.terminate()
        try:
            person.process.wait(60)
        finally:
            person.process.kill()
            person.hang_up()


def piped(project, text, *flags):
    out = project.parent / "run"
    data = text if isinstance(text, bytes) else text.encode()
    done = subprocess.run([REHEARSE, "shell", "--out", out, *flags], cwd=project, input=data, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode(), out


def steps(out):
    return [(line["args"].get("command", line["name"]), line["result"]["status"]) for line in transcript(out, "tool")]


def test_a_person_fixes_a_test_after_a_failure_and_a_denial(sit, project):
    before = snapshot(project)
    person = sit("--policy", "python-tests")
    assert "1 failed" in person.type("python -m pytest -q tests\n")
    assert "was denied" in person.type("hostname\n")
    assert "changed src/calc.py" in person.type(":edit src/calc.py 'a - b' 'a + b'\n")
    assert "+    return a + b" in person.type(":diff\n")
    assert person.finish() == 0
    assert [status for _, status in steps(person.out)] == ["failed", "denied", "ok"]
    assert (load(person.out)["verdict"], load(person.out)["mode"]) == ("proven", "shell")
    assert snapshot(project) == before


def test_cd_lasts_on_a_terminal_and_is_recorded_with_each_step(sit):
    person = sit()
    person.type("cd src\n", f"src {PROMPT}")
    person.type("cd nowhere\n", f"src {PROMPT}")
    assert "return a - b" in person.type("cat calc.py # a comment\n")
    person.type("cd ..\n")
    person.type(f"{FIX}\n")
    assert person.finish() == 0
    assert steps(person.out)[2] == ("cd src && { cat calc.py # a comment\n}", "ok")
    assert steps(person.out)[4] == (FIX, "ok")


def test_ctrl_c_kills_the_running_command_and_nothing_else(sit):
    person = sit()
    person.type("sleep 300 & echo $! > /tmp/spared\n")
    person.type("echo $((6 * 7))!; sleep 300\n", "42!")
    assert "killed" in person.type("\x03")
    person.type("echo 'never\n", "... ")
    person.type("half typed", "half typed")
    wait_for(lambda: ") S " in open(f"/proc/{person.process.pid}/stat").read())  # noqa: SIM115
    person.type("\x03")
    person.type(f"sleep 0.3; kill -0 $(cat /tmp/spared) && {FIX}\n")
    assert person.finish() == 0
    assert [status for _, status in steps(person.out)] == ["ok", "failed", "ok"]
    assert transcript(person.out, "tool")[1]["interrupted"]


def test_history_lasts_is_redacted_and_keeps_a_block_whole(sit, home):
    first = sit()
    first.type("API_TOKEN=correct-horse true\n")
    first.type(" echo private\n")
    first.type("for i in 1 2; do\n", "... ")
    assert "n2" in first.type("echo n$i; done\n")
    first.finish()
    history = home / "shell/history.jsonl"
    block = "for i in 1 2; do\necho n$i; done"
    assert list(map(json.loads, history.read_text().splitlines())) == ["API_TOKEN=[REDACTED] true", block]
    assert history.stat().st_mode & 0o777 == 0o600
    history.write_bytes(b"\xff damaged\n7\n" * 1500 + history.read_bytes())
    second = sit()
    second.type("\x10\n", "n2")  # libedit prints the prompt again as it recalls a line
    second.expect(PROMPT)
    assert steps(second.out) == [(block, "ok")]
    assert len(history.read_bytes().splitlines()) == 1001
    second.finish()


@pytest.mark.parametrize(
    ("number", "preloaded"), [(signal.SIGTERM, ""), (signal.SIGHUP, ""), (signal.SIGHUP, "libedit.so.2")]
)
def test_a_signal_or_a_closed_terminal_tears_down_and_keeps_the_work(sit, monkeypatch, number, preloaded):
    """Some builds of Python edit lines with libedit. It comes with OpenSSH's client."""
    monkeypatch.setenv("LD_PRELOAD", preloaded)
    person = sit()
    with open(f"/proc/{person.process.pid}/maps") as loaded:
        assert preloaded in loaded.read()
    person.type(f"{FIX}\n")
    person.type("touch src/half", "src/half")
    wait_for(lambda: ") S " in open(f"/proc/{person.process.pid}/stat").read())  # noqa: SIM115
    person.hang_up() if number == signal.SIGHUP else person.process.terminate()
    person.process.wait(60)
    receipt = load(person.out)
    assert person.process.returncode == receipt["exit_code"] == 128 + number
    assert (receipt["patch"]["files"], receipt["residue"]["status"]) == (["src/calc.py"], "clean")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_input_as_people_save_it(project, encoding):
    text = f"false\n\n# why\ncat > src/é.txt <<'END'\n:stop\n\nEND\ncat\n{FIX}".replace("\n", "\r\n")
    code, said, _, out = piped(project, text.encode(encoding), "--json")
    assert (code, json.loads(said)["patch"]["files"]) == (0, ["src/calc.py", "src/é.txt"])
    assert [status for _, status in steps(out)] == ["failed", "ok", "ok", "ok"]
    assert "+:stop\n+\n" in (out / "patch.diff").read_text()


def test_the_other_tools_and_stop(project, tmp_path):
    (tmp_path / "a.diff").write_text("--- a/src/new.txt\n+++ b/src/new.txt\n@@ -1,2 +1,2 @@\n one\n-two\n+three\n")
    text = f":write src/new.txt\none\ntwo\n.\n:patch {tmp_path}/a.diff\n:READ src/new.txt 2\n:glob src/*\n"
    code, said, _, out = piped(project, text + ":grep 'a - b'\n:help\n: > src/x\n:stop who's right?\necho never\n")
    assert [name for name, _ in steps(out)] == ["Write", "Patch", "Read", "Glob", "Grep", ": > src/x"]
    for shown in ("src/new.txt\nthree\n", "src/calc.py\nsrc/new.txt\n", "src/calc.py:2:", ":edit PATH OLD NEW"):
        assert shown in said
    receipt = load(out)
    assert (code, receipt["outcomes"], receipt["proofs"]) == (6, ["stopped"], [])
    assert "STOP: who's right?" in said


def test_mistakes_are_explained_and_run_nothing(project):
    text = ":dif\n:read\n:read 'a\n:read a b\n:patch missing\n:write\necho body\n.\necho \0\ncat <<END\nhalf\n"
    code, _, errors, out = piped(project, text)
    for told in ("':diff'?", ":read PATH", "closing quotation", "whole number", "missing", "NUL", "middle of a"):
        assert told in errors
    assert "Traceback" not in errors
    assert (code, steps(out), load(out)["proofs"]) == (1, [], [])


def test_input_that_is_not_text_proves_nothing(project):
    commit(project, {"ledger.yaml": "write: src\nprove: 'true'\n"})
    code, _, errors, out = piped(project, ("false\n" * 100).encode("utf-16-le"))
    assert (code, out.exists(), "is not text" in errors) == (2, False, True)


def test_only_an_open_command_waits_for_more_and_the_check_runs_nothing(tmp_path):
    for command in ("echo 'a", 'echo "a', "a &&", "a |", "if a; then", "f() {", "echo $(a", "cat <<E\nx", "a \\"):
        assert is_unfinished(command), command
    for command in (
        "a # it's",
        "a \\\\",
        "fi",
        "cat <<E\n'\nE",
        "a &",
        f"set +n\ntouch {tmp_path}/x $(> {tmp_path}/y)",
    ):
        assert not is_unfinished(command), command
    assert not list(tmp_path.iterdir())
