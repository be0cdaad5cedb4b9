import json

from tests.support import make_repo, rehearse, write


def test_outside_a_repository_the_shipped_policies_apply(tmp_path):
    allowed = rehearse("policy", "check", "rm x", cwd=tmp_path)
    assert (allowed.returncode, allowed.stdout) == (0, "allowed by Bash\npolicy: default.json (shipped)\n")
    denied = rehearse("policy", "check", "rm \x1b[2J", "--policy", "read-only", cwd=tmp_path)
    assert denied.returncode == 3 and "Bash(rm)" in denied.stdout and "\x1b" not in denied.stdout


def test_the_root_has_the_policy_and_the_ledger(tmp_path):
    files = {"policy.json": '{"allow": ["Edit", "Bash(a)"]}', "ledger.yaml": "write: src\nenv: {MODE: x}", "src/a": ""}
    repo = make_repo(tmp_path, {**files, "lib/scope.yaml": "write: lib"})

    def check(*args):
        done = rehearse("policy", "check", "--json", *args, cwd=repo / "src")
        return done.returncode, json.loads(done.stdout)["rule"]

    assert check("MODE=y a > src/a") == (0, "Bash(a), Edit")
    assert check("a > lib/a") == (3, None)
    assert check("a > lib/a", "--ledger", "../lib/scope.yaml") == (0, "Bash(a), Edit")
    assert check("a > lib/scope.yaml", "--ledger", "../lib/scope.yaml") == (3, None)


def test_a_bad_policy_exits_2(tmp_path):
    write(tmp_path, {"p.json": '{\n"allow": ["Bsh"]}'})
    done = rehearse("policy", "check", "a", "--policy", "p.json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "p.json:2" in done.stderr and "Did you mean 'Bash'?" in done.stderr
