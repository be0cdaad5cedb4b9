"""Whatever a draft does, its patch rebuilds the host's tree under real git, and its run verifies."""

import ast
import os
import random
import shlex

import pytest

from runner import Rehearsal
from runner.review.leaves import A
from runner.review.verify import verify
from tests.support import commit, make_repo, patched, snapshot

NAMES = ["a", "b", "d", "A", "café menu", "-n", 'q"\\x', "new\nline", "*", "tab\there ", "cafe\u0301", "caf\udce9"]
CONTENTS = [
    "",
    "one\n",
    "two\n",
    "no newline",
    "crlf\r\nline\r\n",
    "\0\x01binary\udcff",
    "--- a/x\n+++ b/x\n",
    "é\n" * 900,
]
BASE = {
    **{f"{top}/{name}": f"{top} {name}\n" for top in ("src", "fixed") for name in ("a", "d/a", "d/b/a", "café menu")},
    "src/b": "#!/bin/sh\n",
    "ledger.yaml": "read: fixed\nwrite: src\n",
}
COMMANDS = [
    "mkdir -p {dir}; printf {text} > {path}",
    "printf {text} >> {path}",
    "cp -p {path} /tmp/was; tr a-z b-za < /tmp/was 1<> {path}; touch -r /tmp/was {path}",
    "mv -T {path} {other}",
    "mkdir -p {dir}; mv -T {other} {path}",
    "mv {path} /tmp/held && mv -T {other} {path}; mv -T /tmp/held {other}; rm -rf /tmp/held",
    "cp -aT {path} {other}",
    "rm -rf {path}",
    "chmod +x {path}",
    "test -f {path} && chmod -x {path}",
    "ln -sfT {name} {path}",
    "rm -rf {path}; ln -s ../fixed {path}",
    "ln -fT {path} {other}",
    "rm -rf {path}; mkdir -p {path}; printf {text} > {path}/{name}",
    "rm -rf {path}; printf {text} > {path}",
]
LIST = """python -c '
import os, stat
paths = [f"{at}/{name}" for top in ("src", "fixed") for at, dirs, files in os.walk(top) for name in dirs + files]
modes = {path: os.lstat(path).st_mode for path in paths}
print(ascii({
    path: (mode, os.readlink(path) if stat.S_ISLNK(mode) else open(path, "rb").read())
    for path, mode in modes.items() if not stat.S_ISDIR(mode)
}))'"""


def as_git_sees(tree):
    return {path: (bool(mode & 0o100), contents) for path, (mode, contents) in tree.items() if contents is not None}


def under(top, tree):
    return {path: file for path, file in tree.items() if path.startswith(f"{top}/")}


def edit(r, chance):
    def somewhere():
        names = NAMES[:3] if chance.random() < 0.6 else NAMES
        return "/".join([chance.choice(["src"] * 4 + ["fixed"]), *chance.choices(names, k=chance.choice([1, 1, 2, 3]))])

    path, text, kind = somewhere(), chance.choice(CONTENTS), chance.random()
    if kind < 0.15:
        return r.write(path, text)
    if kind < 0.25:
        return r.edit(path, old=chance.choice(["src", "fixed", "one"]), new=text)
    commands = []
    for command in chance.choices(COMMANDS, k=chance.choice([1, 1, 3])):
        path, escaped = somewhere(), "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
        words = {"path": path, "dir": os.path.dirname(path), "other": somewhere(), "name": chance.choice(NAMES[:5])}
        commands.append(command.format(text=f"'{escaped}'", **{key: shlex.quote(word) for key, word in words.items()}))
    return r.bash("; ".join(commands))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "4"))))
def test_the_patch_rebuilds_the_hosts_tree(seed, tmp_path):
    repo = make_repo(tmp_path / "repo", BASE)
    (repo / "src/A").symlink_to("a")
    commit(repo)
    chance = random.Random(seed)
    with Rehearsal(repo, host="local") as r:
        for _ in range(60):
            edit(r, chance)
        host = as_git_sees(ast.literal_eval(r.bash(LIST).stdout))
    base, rebuilt = (as_git_sees(snapshot(tree)) for tree in (repo, patched(repo, r.directory, tmp_path / "rebuilt")))
    assert under("src", rebuilt) == under("src", host) != under("src", base)
    assert under("fixed", rebuilt) == under("fixed", base)
    assert under("fixed", base).items() <= host.items()
    found = verify(r.directory, str(repo))
    assert found.leaf == A, found.why
