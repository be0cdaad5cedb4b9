import json

import pytest

from tests.support import load, make_repo, rehearse, start


class Batch:
    """A batch file beside a small repository. Commands run from another directory."""

    def __init__(self, root):
        self.root = root / "my bätch"
        self.repo = make_repo(self.root / "repo", {"answer": "none\n", "ledger.yaml": "write: answer\nprove: ls\n"})
        self.file, self.out = self.root / "batch.jsonl", root / "out"

    def write(self, *entries, **defaults):
        lines = [{"defaults": {"repo": "repo", "host": "local", **defaults}}, *entries]
        self.file.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run(self, *flags):
        return rehearse("batch", self.file, "--out", self.out, *flags, cwd=self.root.parent)

    def start(self, *flags):
        return start("batch", self.file, "--out", self.out, *flags, cwd=self.root.parent)

    @property
    def results(self):
        return {entry["name"]: entry for entry in load(self.out, "summary.json")["entries"]}

    def column(self, key):
        return [entry[key] for entry in self.results.values()]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)
