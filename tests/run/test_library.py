import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner import InputError, Rehearsal
from runner.run.edits import EditError, replace
from runner.run.proof import touched
from tests.support import REHEARSE


def test_bad_steps_are_answers_and_the_proof_decides(project):
    handler = signal.getsignal(signal.SIGTERM)
    with Rehearsal(repo=project, sha="HEAD", ledger=project / "ledger.yaml", host="local") as r:
        assert r.bash("python -m pytest").exit_code == 1
        assert r.write("tests/test_calc.py", "").status == "denied"
        assert r.bash("rm tests/test_calc.py").violations
        assert r.edit("src/calc.py", old="a - b", new="a + b").ok
    assert (r.receipt.exit_code, r.receipt.verdict, r.receipt.residue.status) == (0, "proven", "clean")
    assert signal.getsignal(signal.SIGTERM) == handler
    with pytest.raises(InputError, match="not open"):
        r.bash("true")


def test_the_callers_exception_tears_down_and_skips_the_proof(project):
    r = Rehearsal(project)
    with pytest.raises(ZeroDivisionError), r:
        r.write("src/new.py", "")
        raise ZeroDivisionError
    assert (r.receipt.exit_code, r.receipt.verdict, r.receipt.patch.files) == (1, "skipped", ["src/new.py"])


def test_calls_from_several_threads_take_turns(project):
    with Rehearsal(project) as r, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda number: r.bash(f"echo {number}").stdout, range(20)))
    assert outputs == [f"{number}\n" for number in range(20)]


@pytest.mark.parametrize(
    ("data", "old", "new", "expected"),
    [
        (b"a\r\nb\r\n", b"a", b"x\ny", b"x\r\ny\r\nb\r\n"),
        (b"a\r\nb\nc\n", b"b\nc", b"x\ny", b"a\r\nx\ny\n"),
        (b"a\r\nb", b"b", b"x\ny", b"a\r\nx\r\ny"),
        (b"a\r\nb", b"a\r\n", b"a\n", b"a\nb"),
        (b"a.c", b".", rb"\1", rb"a\1c"),
    ],
)
def test_an_edit_takes_the_endings_of_its_place(data, old, new, expected):
    assert replace(data, old, new, False) == expected


@pytest.mark.parametrize("old", [b"", b"z", b"a"])
def test_an_edit_must_match_once(old):
    with pytest.raises(EditError):
        replace(b"a a", old, b"b", False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pytest ./tests/a.py::test_x", ["tests/a.py"]),
        ("pytest tests", ["tests/a.py"]),
        ("cd tests && pytest a.py", ["tests/a.py"]),
        ("bash -c 'pytest tests/*.py'", ["tests/a.py"]),
        ("pytest .", []),
    ],
)
def test_which_files_a_proof_names(command, expected):
    assert touched(command, ["src/b.py", "tests/a.py"]) == expected


def test_a_write_that_will_not_be_in_the_patch_says_so(project):
    (project / "ledger.yaml").write_text("write: src\nsetup: touch src/made.py")
    with Rehearsal(project) as r:
        assert r.bash("echo 1 > src/made.py").strays == ("src/made.py",)
        assert r.write("src/.cache/x.py", "1").strays == ("src/.cache/x.py",)
        assert r.patch("--- /dev/null\n+++ b/src/.cache/y.py\n@@ -0,0 +1 @@\n+1\n").status == "failed"
        assert r.grep("(?a)(?u)a").status == "failed"
    assert r.receipt.patch.files == []


def test_a_program_that_ignores_sigchld_is_refused(project):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(InputError, match="ignores SIGCHLD"), Rehearsal(project):
            pass
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_the_command_sees_a_childs_failure_though_its_parent_ignores_sigchld(tmp_path):
    command = ["env", "--ignore-signal=CHLD", REHEARSE, "run", "--read", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "not in a git repository" in done.stderr
