"""What `codex exec --json` prints. It has no prompt, no directories and no diffs."""

import shlex
from collections.abc import Iterator

from runner.review.logs.model import Event, Facts, LoggedCall, Message, mapping, text_of
from runner.review.logs.pending import Pending
from runner.review.logs.source import Row, Source
from runner.review.logs.vocabulary import SERVED, place, served_ending, translate

STATUSES = {"completed": "ok", "failed": "failed", "declined": "denied"}


def recognises(row: Row) -> bool:
    return row.get("type") in ("thread.started", "turn.started", "item.started", "item.completed")


def read(source: Source, facts: Facts) -> Iterator[Event]:
    facts.agent = "codex"
    facts.notes.append("This format omits each command's directory and some refused calls; the rollout has both.")
    pending = Pending()
    for row in source.rows():
        kind, item = str(row.get("type")), mapping(row.get("item"))
        if kind.startswith("turn."):
            facts.ended = kind in ("turn.completed", "turn.failed")
        elif kind == "item.started" and (calls := _calls(item, facts.root, done=False)):
            pending.add(*calls, waits_as=str(item.get("id")))
        elif kind == "item.completed" and item.get("type") == "agent_message":
            pending.add(Message("assistant", text_of(item.get("text"))))
        elif kind == "item.completed":
            pending.settle(str(item.get("id")), _calls(item, facts.root, done=True))
        yield from pending.ready()
    yield from pending.ready(everything=True)


def served(item: Row, root: str | None, *, done: bool = True) -> list[LoggedCall]:
    """A call to an MCP server."""
    name = f"mcp__{item.get('server')}__{item.get('tool')}"
    calls = translate(name, item.get("arguments"), root)
    text = text_of(mapping(item.get("result")).get("content")) or text_of(mapping(item.get("error")).get("message"))
    if not done:
        return calls
    if name.startswith(SERVED) and (told := served_ending(calls[0], text)).status:
        return [told]
    status = STATUSES.get(str(item.get("status")))
    return [call.ended(status, 0 if status == "ok" else None, text) for call in calls]


def _calls(item: Row, root: str | None, *, done: bool) -> list[LoggedCall]:
    match item.get("type"):
        case "command_execution":
            calls = translate("shell", {"command": _unwrapped(item["command"])}, root)
        case "file_change":
            paths = [place(change["path"], root) for change in item["changes"]]
            args = {"paths" if root else "unplaced_paths": paths}
            calls = [LoggedCall(0, "apply_patch", args, gap="the diff of an edit, which Codex's rollout has")]
        case "mcp_tool_call":
            return served(item, root, done=done)
        case "web_search":
            calls = translate("web_search", {"query": item.get("query")}, root)
        case "collab_tool_call":
            calls = translate(str(item.get("tool")), {"prompt": item.get("prompt")}, root)
        case _:
            return []
    status, output = STATUSES.get(str(item.get("status"))), text_of(item.get("aggregated_output"))
    return [call.ended(status, item.get("exit_code"), output) for call in calls] if done else calls


def _unwrapped(command: str) -> list[str] | str:
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    return words if len(words) == 3 and words[1] in ("-c", "-lc") else command
