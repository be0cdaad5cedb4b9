import os

from tests.support import patched, snapshot, transcript, wait_for

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\xff"


def test_edits_keep_endings_bytes_and_modes(rehearsal, tmp_path):
    files = {
        "crlf.txt": b"one\r\ntwo\r\nthree\r\n",
        "latin.txt": b"first\n" + b"\n" * 7 + b"caf\xe9\n",
        "script.sh": "#!/bin/sh\necho old\n",
        "bare.txt": "a\nlast",
        "closed.txt": "a\nlast\n",
    }
    with rehearsal(files) as r:
        assert r.edit("crlf.txt", "one\ntwo", "1\n2").ok
        assert r.edit("latin.txt", "first", "1st").ok
        assert r.edit("script.sh", "old", "new").ok
        assert r.edit("bare.txt", "last", "end").ok
        assert r.edit("closed.txt", "last", "end").ok
    clone = patched(rehearsal.repo, r.directory, tmp_path / "clone")
    assert {name: (clone / name).read_bytes() for name in files} == {
        "crlf.txt": b"1\r\n2\r\nthree\r\n",
        "latin.txt": b"1st\n" + b"\n" * 7 + b"caf\xe9\n",
        "script.sh": b"#!/bin/sh\necho new\n",
        "bare.txt": b"a\nend",
        "closed.txt": b"a\nend\n",
    }
    assert os.access(clone / "script.sh", os.X_OK)


def test_every_kind_of_change_is_in_the_patch(rehearsal, tmp_path):
    with rehearsal({"a.py": "a = 1\n", "old.py": "gone\n", "dir/x": "x\n", "file": "f\n"}) as r:
        r.bash(r"sed -i s/1/2/ a.py; rm old.py; printf '\x89PNG\r\n\x1a\n\x00\x00\xff' > 'é l.png'; ln -s a.py link")
        r.bash(r"mv dir moved; echo d > dir; rm file; mkdir file; echo y > file/y; echo odd > $'\xff\n'")
        r.write("pkg/new.py", "#!/bin/sh\n")
        assert r.bash("chmod +x pkg/new.py && pkg/new.py && chmod 000 pkg moved/x").ok
    tree = snapshot(patched(rehearsal.repo, r.directory, tmp_path / "clone"))
    assert {path: data for path, (_, data) in tree.items() if data and not path.startswith(".git/")} == {
        "a.py": b"a = 2\n",
        "é l.png": PNG,
        "link": "a.py",
        "moved/x": b"x\n",
        "dir": b"d\n",
        "file/y": b"y\n",
        "\udcff\n": b"odd\n",
        "pkg/new.py": b"#!/bin/sh\n",
    }
    assert tree["pkg/new.py"][0] & 0o100
    assert r.receipt.residue.status == "clean"


def test_large_files_go_in_and_come_out_whole(rehearsal, tmp_path):
    large = os.urandom(3 << 20)
    with rehearsal({"large.bin": large, "twin.bin": large, "empty": ""}) as r:
        assert r.bash("git fsck --strict && git status --porcelain && cp large.bin copy.bin").stdout == ""
    assert (patched(rehearsal.repo, r.directory, tmp_path / "clone") / "copy.bin").read_bytes() == large


def test_git_inside_the_host_works_and_does_not_affect_the_patch(rehearsal):
    with rehearsal() as r:
        assert "+b" in r.bash("echo b >> a.txt; git diff").stdout
        assert r.bash("git commit -qam draft && git init -q scratch && git log --oneline | wc -l").stdout == "2\n"
        r.bash("rm -rf .git")
    assert (r.receipt.patch.files, r.receipt.violations) == (["a.txt"], [])


def test_a_same_size_edit_is_not_hidden_by_bytecode(rehearsal):
    with rehearsal({"m.py": "x = 1\n"}) as r:
        show = "python -c 'import m; print(m.x)'"
        assert r.bash(f"{show}; sed -i s/1/2/ m.py; {show}").stdout == "1\n2\n"


def test_changes_outside_the_write_scope_are_undone(rehearsal):
    files = {"src/a.py": "a\n", "tests/t.py": "t\n", "docs/d.md": "d\n", "mode.sh": "m\n"}
    with rehearsal(files, write=["src"], scratch=["build"]) as r:
        assert r.bash("touch tests/t.py; cp mode.sh /tmp/m; cp /tmp/m mode.sh").violations == ()
        result = r.bash("echo x > tests/t.py; rm -r docs; ln -s /tmp docs; chmod +x mode.sh; echo b > src/a.py")
        assert [violation.path for violation in result.violations] == ["docs/d.md", "mode.sh", "tests/t.py"]
        assert r.bash("git status --porcelain").stdout == " M src/a.py\n"
        assert r.bash("mkdir build src/__pycache__; touch build/o src/__pycache__/a.pyc note").strays == ("note",)
        assert r.edit("tests/t.py", "t", "x").status == "denied"
    assert r.receipt.patch.files == ["src/a.py"]


def test_a_write_through_a_hard_link_is_seen(rehearsal):
    with rehearsal({"src/a.py": "a\n", "t.py": "t\n"}, write=["src/a.py"]) as r:
        r.bash("ln t.py x; ln src/a.py y; echo 1 > x; echo 2 > y; rm x y")
    assert [violation.path for violation in r.receipt.violations] == ["t.py"]
    assert r.receipt.patch.files == ["src/a.py"]


def test_the_last_sweep_catches_a_background_write(rehearsal):
    with rehearsal() as r:
        # Reading a file is no step that looks for changes, and its access time tells the writer to go.
        r.bash("(until [ $(stat -c %X a.txt) -gt $(stat -c %Y a.txt) ]; do sleep 0.02; done; echo late > late.txt) &")
        r.read("a.txt")
        wait_for(lambda: r.read("late.txt").stdout)
    assert [change["path"] for change in transcript(r.directory, "sweep")[0]["changed"]] == ["late.txt"]
    assert r.receipt.patch.files == ["late.txt"]


def test_more_changes_than_the_kernel_queues(rehearsal):
    with rehearsal(scratch=["*.o"]) as r:
        result = r.bash("seq -f %g.o 20000 | xargs touch; echo b > a.txt")
    assert [change.path for change in result.changed] == ["a.txt"]


def test_reading_and_searching(rehearsal):
    with rehearsal({"src/a.py": "one\ntwo\nthree\n", "src/b.txt": "two\n", "app/[id]/p.py": "", ".env": "two"}) as r:
        assert r.read("/workspace/src/a.py", offset=2, limit=1).stdout == "two\n"
        assert r.glob("**/*.py").stdout == "app/[id]/p.py\nsrc/a.py\n"
        assert r.grep("^tw").stdout == "src/a.py:2:two\nsrc/b.txt:1:two\n"
        assert r.grep("two", path="**/*.txt").stdout == "src/b.txt:1:two\n"
        assert [r.grep("(").status, r.read("src").status, r.read("none").status] == ["failed"] * 3
        assert [r.read(".env").status, r.read("../x").status, r.read("/etc/passwd").status] == ["denied"] * 3


def test_tools_do_not_follow_a_link_past_the_rules(rehearsal):
    with rehearsal({"src/a.py": "a\n", "t.py": "t\n"}, write=["src"]) as r:
        r.bash("ln -s /etc/passwd src/out; ln -s ../t.py src/test; ln -s a.py src/alias")
        assert [r.read("src/out").status, r.write("src/test", "x").status] == ["failed", "failed"]
        assert [change.path for change in r.write("src/alias", "b\n").changed] == ["src/a.py"]
        assert r.read("t.py").stdout == "t\n"
