"""A Codex rollout. Every release logs the model's calls; newer ones also log an item for what each call did."""

import re
from collections.abc import Iterator
from dataclasses import replace

from runner.review.logs import apply_patch, codex_exec
from runner.review.logs.model import Event, Facts, LoggedCall, Message, full_sha, mapping, string, text_of
from runner.review.logs.pending import Pending
from runner.review.logs.source import Row, Source, parse
from runner.review.logs.vocabulary import checked, is_outside, place, translate

_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_CONTEXT = re.compile(r"\s*(?:<(?:environment_context|user_instructions|turn_aborted|skill)\b|# AGENTS\.md)")
_REFUSAL = re.compile(r"(?i).{0,200}?\b(?:rejected|blocked by policy)\b")
_ACTING = re.compile(r"\btools\.(?:exec_command|shell|apply_patch|mcp__)")


def recognises(row: Row) -> bool:
    wrapped = row.get("type") in ("session_meta", "response_item", "event_msg") and "payload" in row
    return wrapped or row.get("record_type") == "state" or (row.get("type") in _CALLS and "call_id" in row)


def read(source: Source, facts: Facts) -> Iterator[Event]:
    facts.agent = "codex"
    reading = _Reading(facts)
    for row in source.rows():
        reading.take(row)
        yield from reading.pending.ready()
    yield from reading.pending.ready(everything=True)


def ending(call: LoggedCall, output: object) -> LoggedCall:
    """A call's result, from the text that the model was given."""
    text = text_of(output.get("content") if isinstance(output, dict) else output)
    if text.startswith("{") and "metadata" in (value := mapping(parse(text))):
        return call.ended(None, mapping(value["metadata"]).get("exit_code"), text_of(value.get("output")))
    head, found, body = text.partition("Output:\n")
    if found and body.startswith("Exit code: ") and call.name != "Bash":
        head, found, body = body.partition("Output:\n")
    if code := re.search(r"(?m)^(?:Exit code:|Process exited with code) (-?\d{1,9})$", head):
        return call.ended(None, int(code[1]), body)
    if not found and _REFUSAL.match(text):
        return call.ended("denied", None, text)
    if text.startswith(("apply_patch verification failed", "unsupported ", "failed to parse function arguments")):
        return call.ended("failed", None, text).lacking(None)
    return call.ended(None, None, body if found else text)


class _Reading:
    def __init__(self, facts: Facts) -> None:
        self.pending, self._facts = Pending(), facts
        self._directory = ""
        self._running: dict[str, str] = {}  # the call that started each command which outlived its first answer
        self._items = 0  # since the last call
        self._marks_turns = False

    def take(self, row: Row) -> None:
        facts, outer = self._facts, row.get("type")
        body = mapping(row.get("payload")) or row  # the first releases had no envelope
        kind = body.get("type")
        if outer == "session_meta" or (outer is None and "git" in row):
            facts.pin = facts.pin or full_sha(mapping(body.get("git")).get("commit_hash"))
            facts.root, facts.version = facts.root or string(body.get("cwd")), string(body.get("cli_version"))
        elif outer == "turn_context":
            facts.model = facts.model or string(body.get("model"))
            self._directory = place(text_of(body.get("cwd")), facts.root) if facts.root else ""
        elif kind in ("task_started", "task_complete", "turn_aborted"):
            self._marks_turns, facts.ended = True, kind == "task_complete"
        elif kind == "message":
            self._message(body)
        elif kind in _CALLS:
            self._call(body)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._output(str(body.get("call_id")), body.get("output"))
        elif kind == "item_completed" and (calls := self._item(body["item"])):
            self._items += 1
            self.pending.settle(str(body["item"].get("id")), calls)

    def _message(self, body: Row) -> None:
        facts, role, text = self._facts, body.get("role"), text_of(body.get("content"))
        if _CONTEXT.match(text):
            found = re.search(r"(?:<cwd>|Current working directory: )([^<\n]+)", text)
            facts.root = facts.root or (found[1] if found else None)
        elif role in ("user", "assistant"):
            self.pending.add(Message(role, text))
            facts.ended = role == "assistant" and not self._marks_turns

    def _call(self, body: Row) -> None:
        name = string(body.get("name")) or "local_shell"
        if (namespace := text_of(body.get("namespace"))).startswith("mcp__"):
            name = f"{namespace.rstrip('_')}__{name}"
        given = body.get("arguments", body.get("input", body.get("action")))
        if isinstance(given, str) and "arguments" in body:
            given = parse(given) or given
        self._items, self._facts.ended = 0, False
        self.pending.add(*translate(name, given, self._facts.root, self._directory), waits_as=str(body.get("call_id")))

    def _output(self, key: str, output: object) -> None:
        if not (calls := self.pending.waiting(key)):
            return  # its item has told more
        first = calls[0]
        if first.name == "exec" and len(_ACTING.findall(str(first.args.get("input")))) <= self._items:
            self.pending.settle(key, [])  # JavaScript, each of whose calls has an item of its own
            return
        running = re.search(r"(?m)^Process running with session ID (\d+)$", text_of(output).partition("Output:\n")[0])
        if first.name == "Bash" and running:
            self._running[running[1]] = key
            calls = [first.lacking("the end of a command that was left running")]
        elif first.name == "write_stdin" and not running:
            started = self._running.pop(str(first.args.get("session_id")), None)
            if waiting := self.pending.waiting(started):
                self.pending.settle(started, [ending(checked("Bash", waiting[0].args), output)])
        self.pending.settle(key, [ending(call, output) for call in calls], final=not (first.name == "Bash" and running))

    def _item(self, item: Row) -> list[LoggedCall]:
        root, status = self._facts.root, codex_exec.STATUSES.get(str(item.get("status")))
        if item.get("type") == "CommandExecution":
            calls = translate("shell", {"command": item["command"], "workdir": item.get("cwd")}, root)
            output = text_of(item.get("aggregated_output"))
            return [call.ended(status, item.get("exit_code"), output) for call in calls]
        if item.get("type") == "McpToolCall":
            return codex_exec.served(item, root)
        if item.get("type") != "FileChange":
            return []
        moves = [
            (place(path, root), place(change.get("move_path") or path, root), change)
            for path, change in sorted(item["changes"].items())
        ]
        paths = list(dict.fromkeys(path for move in moves for path in move[:2]))
        diffs = [apply_patch.diff(*move) for move in moves]
        call = checked("Patch", {"patch": "".join(filter(None, diffs))})
        if None in diffs or any(map(is_outside, paths)):
            call = LoggedCall(0, "apply_patch", {"paths": paths}, gap="a patch that can be placed in the repository")
        call = replace(call, changed=tuple(paths) if status == "ok" else ())
        return [call.ended(status, None, text_of(item.get("stdout")) + text_of(item.get("stderr")))]
