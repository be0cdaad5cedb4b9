"""Running every gate that applies to a change. A gate that cannot finish has failed."""

import functools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.common.checks import WORKFLOWS, Check, Finding
from runner.common.errors import RehearseError
from runner.gate import proof, receipts, rules
from runner.gate.change import Change
from runner.records.packet import is_packet


@dataclass(frozen=True)
class Verdict:
    gate: str
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)


def judge(change: Change, only: Sequence[str], *, replay: bool) -> list[Verdict]:
    wanted = set(only or change.settings.required)
    if not only and (change.named or change.packets):
        wanted.add("receipt")
    replay = "receipt" in wanted and (replay or change.settings.replay)
    if replay and any(map(is_packet, change.runs)):  # a packet has no steps, so the proof is all that can be repeated
        wanted.add("proof")
    gates: dict[str, Sequence[Check[Change]]] = {
        "receipt": [Check(Change, functools.partial(receipts.check, proving="proof" in wanted, replay=replay), _never)],
        "proof": [Check(Change, proof.check, _never)],
    }
    for workflow in WORKFLOWS:
        if workflow.name in wanted or not only:
            gates[workflow.name] = [check for check in workflow.checks() if check.subject is Change]
    verdicts = [_verdict(change, name, checks, name in wanted) for name, checks in gates.items()]
    if not any(verdicts):
        verdicts = [Verdict("receipt", [Finding("failed", "evidence", "no gate has any evidence to check")])]
    settings = _verdict(change, "settings", [Check(Change, rules.check)], True)
    altered = settings and (rules.altered_rules(change) or not settings.passed)
    return list(filter(None, [settings, *verdicts] if altered else verdicts))


def _never(change: Change) -> bool:
    return False


def _verdict(change: Change, name: str, checks: Sequence[Check[Change]], wanted: bool) -> Verdict | None:
    """None if the gate is not wanted, and does not apply."""
    findings: list[Finding] = []
    try:
        due = [check for check in checks if wanted or check.applies(change)]
        if not due:
            return None
        for check in due:
            findings += map(_as_reported, check.look(change))
    except RehearseError as error:
        findings.append(Finding("failed", "error", _described(error, change)))
    return Verdict(name, findings or [Finding("passed", name, "no rule is broken")])


def _as_reported(finding: Finding) -> Finding:
    if finding.status == "unchecked":
        return replace(finding, status="note", message=f"unchecked: {finding.message}")
    return finding


def _described(error: RehearseError, change: Change) -> str:
    said = f"{error.shareable}. {error.hint or ''}".strip().replace(f"git -C {shlex.quote(str(change.repo))} ", "git ")
    return re.sub(f"(git -C '?){re.escape(str(change.repo))}/", r"\1", said)  # a submodule
