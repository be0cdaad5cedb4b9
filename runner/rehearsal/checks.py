"""Checks on the finished patch. Each one that fails is a violation."""

from runner.record.recorder import Recorder
from runner.record.summary import file_of


def check_patch(recorder: Recorder) -> None:
    for change in recorder.tally.changes:
        before, after = (file_of(recorder.directory, version) for version in (change.before, change.after))
        if after and recorder.redactor.adds_secret(before.data if before else b"", after.data):
            detail = "the patch adds a secret to it; revoke that secret, and do not share this run directory"
            recorder.record("check", rule="secrets", status="failed", path=change.path, detail=detail)
