"""Helpers that tests in every folder share."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
REHEARSE = str(Path(sys.executable).with_name("rehearse"))


def git(repo, *args, stdin=None):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", "-C", repo, *identity, *args], input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return os.fsdecode(done.stdout).strip()


def write(root, files):
    """Write text or bytes at each relative path. A script that starts with #! is made executable."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content.encode() if isinstance(content, str) else content
        path.write_bytes(data)
        if data.startswith(b"#!"):
            path.chmod(0o755)


def commit(repo, files=None):
    """Write `files`, commit everything, and return the SHA."""
    write(repo, files or {})
    git(repo, "add", "--all", "--force")
    git(repo, "commit", "--quiet", "--allow-empty", "--message", "Change")
    return git(repo, "rev-parse", "HEAD")


def make_repo(path, files):
    Path(path).mkdir(parents=True, exist_ok=True)
    git(path, "init", "--quiet", "--initial-branch", "main")
    commit(path, files)
    return Path(path)


def rehearse(*args, cwd=None, env=None):
    """Run the installed command."""
    command = [REHEARSE, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
