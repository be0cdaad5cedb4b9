"""The receipt gate: the change is exactly what verified, proven and clean runs made."""

import re
from collections.abc import Iterator, Sequence

from runner.bundle.ledger import LEDGER_NAMES, Ledger, load_ledger
from runner.bundle.patches import apply_patch
from runner.gates.change import Change, Finding, is_record
from runner.gates.packet import CONTENTS
from runner.gates.settings import APPLIED, CITED, FOLDER
from runner.model.files import File, sha256
from runner.model.patterns import PatternSet
from runner.record import directory as names
from runner.record.directory import RunDirectory
from runner.record.receipt import Receipt, read_receipt
from runner.record.summary import file_of, read_tally
from runner.rehearsal.lifecycle import Run
from runner.review.evidence import Evidence
from runner.review.own import verify_own
from runner.review.replay import plan_replay
from runner.review.stored import StoredBundle


def check(change: Change, named: Sequence[RunDirectory], *, replay: bool) -> Iterator[Finding]:
    """`named` are runs that the reviewer supplies; otherwise they are those that the change adds."""
    added = sorted(set(change.paths_after(FOLDER)).intersection(change.all_paths))
    for path in added:
        if path.startswith((f"{APPLIED}/", f"{CITED}/")) and not _is_of_a_run(path.split("/", 2)[2]):
            yield Finding("failed", "packet", "this is no part of a run", path)
    folders = dict.fromkeys("/".join(path.split("/")[:3]) for path in added if path.startswith(f"{APPLIED}/"))
    directories = list(named) or [directory for folder in folders if (directory := change.unpack(folder))]
    exempt = PatternSet.parse(change.settings.exempt)
    if not directories:
        if not change.files or not all(map(exempt.matches, change.files)):
            yield Finding("failed", "evidence", "no run comes with this change; `rehearse apply` adds one")
        else:
            yield Finding("passed", "evidence", "only exempt files change")
        return
    runs = []
    for directory in directories:
        findings = list(_verified(change, directory))
        yield from findings
        if findings[0].status == "passed":
            runs.append((read_receipt(directory), directory))
    runs.sort(key=lambda run: run[0].started)
    for receipt, directory in runs:
        yield from _outcome(change, receipt)
        yield from _held_to_the_base(change, receipt, directory)
        if replay or change.settings.replay:
            yield _replayed(change, receipt, directory)
    if len(runs) == len(directories):
        yield from _is_exactly(change, runs, exempt)


def _is_of_a_run(path: str) -> bool:
    run, _, name = path.partition("/")
    return bool(re.fullmatch("[0-9a-f]{12}", run) and CONTENTS.fullmatch(name))


def _verified(change: Change, directory: RunDirectory) -> Iterator[Finding]:
    signed = change.settings.signed_receipts
    if signed and change.allowed_signers is None:
        yield Finding(
            "failed", "signers", "signatures are required, and the base lacks this", change.settings.allowed_signers
        )
        return
    found = verify_own(directory, str(change.repo), change.allowed_signers if signed else None)
    yield Finding("passed" if found.passed else "failed", "leaf", f"{found.leaf}: {found.why}")
    if found.signer:
        yield Finding("passed", "signature", f"signed by {found.signer}")
    yield from (
        Finding("note", each.name, each.detail) for each in found.checks if each.status in ("warning", "unchecked")
    )


def _outcome(change: Change, receipt: Receipt) -> Iterator[Finding]:
    run = f"run {receipt.id}"
    yield Finding(
        "passed" if receipt.verdict == "proven" else "failed", "proof", f"{run}'s verdict is {receipt.verdict}"
    )
    status = receipt.residue.status
    yield Finding("passed" if status == "clean" else "failed", "residue", f"{run}'s residue is {status}")
    if others := [
        name for name in receipt.outcomes if name != "residue" and (name, receipt.verdict) != ("failed", "failed")
    ]:
        yield Finding("failed", "outcome", f"{run} did not pass: {', '.join(others)}")
    waived = {name for host in receipt.hosts for name in host.waived}
    for name in sorted(waived):
        yield Finding("note" if name in change.settings.allow_waived else "failed", "waived", f"{run} waived {name}")
    for path in dict.fromkeys(path for proof in receipt.proofs for path in (*proof.touched, *proof.rewritten)):
        yield Finding("note", "touched", "the draft changed this, and the proof depends on it", path)


def _held_to_the_base(change: Change, receipt: Receipt, directory: RunDirectory) -> Iterator[Finding]:
    """A run names its own ledger and policy, so its author could have chosen lax ones."""
    required = list(change.settings.prove)
    if change.settings.ledger == "base":
        if document := change.trusted(LEDGER_NAMES[0]):
            trusted, used = load_ledger([document]), _ledger(directory)
            required += trusted.prove
            for path in receipt.patch.files:
                if reason := trusted.scope.why_unwritable(path):
                    yield Finding("failed", "ledger", f"by the base's ledger it is {reason}", path)
            if (used.setup, used.env) != (trusted.setup, trusted.env):
                yield Finding(
                    "failed", "ledger", f"run {receipt.id}'s set-up or variables are not the base's", document.name
                )
        if (policy := change.trusted(names.POLICY)) and policy.parse() != StoredBundle(directory).documents()[
            "policy"
        ].parse():
            yield Finding("failed", "policy", f"run {receipt.id} did not use the base's policy", policy.name)
    for command in required:
        if command not in _ledger(directory).prove:
            yield Finding("failed", "proof", f"the base requires a proof that run {receipt.id} lacks: {command}")


def _replayed(change: Change, receipt: Receipt, directory: RunDirectory) -> Finding:
    options, replay = plan_replay(Evidence(own=directory), change.options, str(change.repo))
    with Run(options, replay) as run:
        replay.draft(run)
    replay.conclude(run.directory)
    assert run.receipt
    if replay.divergence or run.receipt.exit_code:
        fault = replay.divergence.detail if replay.divergence else ", ".join(run.receipt.outcomes)
        return Finding("failed", "replay", f"the replay of run {receipt.id}: {fault}")
    contaminated = "; the network was open, so it is contaminated" * replay.contaminated
    return Finding("passed", "replay", f"run {receipt.id} replays the same{contaminated}")


def _is_exactly(change: Change, runs: list[tuple[Receipt, RunDirectory]], exempt: PatternSet) -> Iterator[Finding]:
    """Each run must have started from what the merge base and the runs before it give, as far as it could see."""
    rehearsed: dict[str, File | None] = {}
    documents = {source["sha256"] for receipt, _ in runs for source in receipt.bundle.sources}
    failures = []

    def expected(path: str) -> File | None:
        return rehearsed[path] if path in rehearsed else change.before(path)

    def is_governing(path: str, file: File | None) -> bool:
        governing = path in (*LEDGER_NAMES, names.POLICY, names.PROMPT)
        return is_record(path) or bool(governing and file and sha256(file.data) in documents)

    for receipt, directory in runs:
        scope, moved = _ledger(directory).scope, change.between(change.merge_base, str(receipt.bundle.git_sha))
        seen = [path for path in {**moved, **rehearsed} if not scope.why_unreadable(path) and not exempt.matches(path)]
        pinned = {path: next(change.load([moved[path][1]])) if path in moved else change.before(path) for path in seen}
        for path in seen:
            if pinned[path] != expected(path) and not is_governing(path, pinned[path]):
                message = f"run {receipt.id} started from another version of it. Pin the merge base, and use --given"
                failures.append(Finding("failed", "pin", message, path))
        if given := StoredBundle(directory).documents().get("given"):
            by_hand = apply_patch(given, lambda path: pinned[path] if path in pinned else expected(path))  # noqa: B023
            rehearsed.update(by_hand)
            yield from (
                Finding("note", "given", "this is the author's own change, given to the run", path) for path in by_hand
            )
        rehearsed.update((each.path, file_of(directory, each.after)) for each in read_tally(directory)[0].changes)
    for path in sorted(rehearsed.keys() | change.files.keys()):
        actual = change.files[path][1] if path in change.files else change.after(path)
        if actual == expected(path) or (exempt.matches(path) and path not in rehearsed):
            continue
        if is_governing(path, actual):
            yield Finding("note", "documents", "this governed the run, and comes with the change: read it", path)
        else:
            what = (
                "it is not as the rehearsal left it" if path in rehearsed else "it changes, but no rehearsal changed it"
            )
            failures.append(Finding("failed", "exact", what, path, _first_difference(expected(path), actual)))
    yield from failures or [Finding("passed", "exact", "the change is exactly the rehearsed one")]


def _first_difference(one: File | None, other: File | None) -> int | None:
    if not (one and other) or one.data == other.data:
        return None
    pairs = zip([*one.data.splitlines(True), None], [*other.data.splitlines(True), None], strict=False)
    return next(number for number, pair in enumerate(pairs, 1) if pair[0] != pair[1])


def _ledger(directory: RunDirectory) -> Ledger:
    return load_ledger([StoredBundle(directory).documents()["ledger"]])
