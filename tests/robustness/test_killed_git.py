"""A git that is killed, as for want of memory, has not said no."""

import pytest

from tests.support import FIX, git_that, load, rehearse, transcript

KILLED = "kill -KILL $$"


@pytest.fixture
def drafted(project, tmp_path):
    assert rehearse("run", "-c", FIX, "--out", tmp_path / "first", cwd=project).returncode == 0
    return tmp_path / "first"


@pytest.mark.parametrize("words", ["rev-parse --verify", "apply --numstat", "cat-file --batch"])
def test_the_input_is_not_blamed(project, drafted, tmp_path, words):
    done = rehearse("run", "--patch", drafted / "patch.diff", cwd=project, env=git_that(tmp_path, words, KILLED))
    assert done.returncode == 5
    assert "git was killed by SIGKILL" in done.stderr


def test_a_step_is_lost_and_has_not_failed(project, drafted, tmp_path):
    out = tmp_path / "second"
    env = git_that(tmp_path, "apply --cached", f"grep -qs intent {out}/transcript.jsonl && {KILLED}")
    assert rehearse("run", "--patch", drafted / "patch.diff", "--out", out, cwd=project, env=env).returncode == 5
    assert [step["result"]["status"] for step in transcript(out, "tool")] == ["lost"]
    assert (load(out)["outcomes"], load(out)["residue"]["status"]) == (["host_failed"], "clean")


@pytest.mark.parametrize("words", ["rev-parse --verify", "cat-file --batch", "read-tree"])
def test_a_sound_record_is_not_called_damaged(project, drafted, tmp_path, words):
    done = rehearse("verify", drafted, cwd=project, env=git_that(tmp_path, words, KILLED))
    assert done.returncode == 5
    assert "git was killed by SIGKILL" in done.stderr
